"""Where logs are kept: Postgres, with the leases and projections that daemons need, or one SQLite file.

From the bottom up: `errors`; `connection`; `commits` and `schema`; `database`; `usage`; `reads` and
`erasure`; `postgres`, `sqlite` and `search`; `replicas`, `queries` and `rebuild`. Imports only point down.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
