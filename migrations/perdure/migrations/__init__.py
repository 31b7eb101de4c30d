"""The database schema, as alembic revisions numbered from 0001."""

REVISION = "0013"
"""The newest revision. It is stated here so that a current schema can be told without importing alembic."""
