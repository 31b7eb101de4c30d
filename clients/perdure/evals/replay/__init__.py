"""A real session as an eval that replays it."""
