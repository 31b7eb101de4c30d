"""Evals: any session as niceeval result files, a runner with pass@k, and a session as a regression test."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
