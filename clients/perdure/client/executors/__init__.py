"""Running tools for a daemon: as a worker of a pool, or as a session's frontend."""
