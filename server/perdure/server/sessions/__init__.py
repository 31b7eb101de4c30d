"""The sessions that run on this replica. It may import `agents` and what is below that.

`runtime` opens a session for a command or a claim, and `hosted` is the kernel's host for it. `claims` finds
due sessions, as many as `slots` allows, and `driver` runs each until it is released.
"""
