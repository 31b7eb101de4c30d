"""What perdure needs from the machine it runs on: folders, locks, child processes and programs.

This package imports nothing else of perdure's, and nothing slow: every command loads it.
Only `SetupError` is meant for users. The other names are for perdure's own packages.
"""

from perdure.machine.children import Child
from perdure.machine.conda import conda_prefix, installed_prefix
from perdure.machine.errors import SetupError
from perdure.machine.folders import cache_dir, data_dir, make_folder
from perdure.machine.locks import DataFolderLock, file_lock

__all__ = [
    "Child",
    "DataFolderLock",
    "SetupError",
    "cache_dir",
    "conda_prefix",
    "data_dir",
    "file_lock",
    "installed_prefix",
    "make_folder",
]
