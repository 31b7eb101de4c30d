"""What perdure needs from the machine it runs on: folders, locks, child processes and programs.

This package imports nothing else of perdure's, and nothing slow: every command loads it.
Only `SetupError` is meant for users. The other names are for perdure's own packages.
"""

from perdure.machine.children import Child as Child
from perdure.machine.conda import conda_prefix as conda_prefix, installed_prefix as installed_prefix
from perdure.machine.errors import SetupError as SetupError
from perdure.machine.folders import cache_dir as cache_dir, data_dir as data_dir, make_folder as make_folder
from perdure.machine.hosts import is_loopback as is_loopback
from perdure.machine.locks import DataFolderLock as DataFolderLock, file_lock as file_lock
