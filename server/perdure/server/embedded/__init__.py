"""A PostgreSQL in the data folder, for when no other is named. It needs nothing else of the daemon."""
