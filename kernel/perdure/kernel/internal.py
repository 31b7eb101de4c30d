"""The private names that perdure's other packages share with the kernel. `internal.pyi` lists them."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub("perdure.kernel", __file__)
