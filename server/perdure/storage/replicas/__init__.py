"""Many daemons on one database: heartbeats, leases and hints. It may import `postgres` and below."""
