"""The projections that follow the log from behind: the words of each session, and the history of requests."""
