"""Many daemons on one database: heartbeats, leases and hints."""
