"""Reaching Postgres, and knowing whether it is well. Of storage, it imports only `errors`."""
