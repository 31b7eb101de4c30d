"""The kernel's types as protobuf, the wire and storage format, and as JSON for people and scripts."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
