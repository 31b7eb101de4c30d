"""Between a session and its `Checkpointer`: commits, snapshots, forks and rewinds.

It may import `interfaces` and the layers below it.
"""
