"""The sessions that run on this replica: ownership, fair shares, crash loops and erasure."""
