"""A PostgreSQL in the data folder, for when no other is named."""
