"""Alembic's entry point. `perdure.storage.schema` supplies the connection, its transaction and the lock."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table_schema="perdure")
context.run_migrations()
