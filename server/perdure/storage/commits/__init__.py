"""The write path: many sessions' events and projections in one statement. It may import `connection`."""
