"""Reaching Postgres, and knowing whether it is well."""
