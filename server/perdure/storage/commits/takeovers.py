"""How many takeovers, with no progress between, suggest that a session is crashing its daemons."""

TAKEOVERS_TRUSTED = 2
"""A session with more waits for its turn to be tried, and no command claims it."""

TAKEOVERS_ISOLATED = 5
"""A session with this many is run alone, and its `lone_deaths` are kept from one claim to the next."""
