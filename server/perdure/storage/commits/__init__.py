"""The write path: the events of many sessions, and their projections, in one statement."""
