"""The daemon. `daemon.py` puts its parts together, and is the place to start reading.

From the bottom up: `config`, `hints`, `failures` and `callbacks`; `identity`; `access`; `agents`,
`embedded` and `data_folder`; `sessions`; `streaming` and `schedules`; `api`; `observability`; `daemon`,
`doctor` and `migrate`.
"""

import os

# gRPC reads these as it is imported. With fork support on, children that tools start can crash.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
