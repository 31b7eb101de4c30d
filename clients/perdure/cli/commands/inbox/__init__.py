"""The commands that list and answer requests."""
