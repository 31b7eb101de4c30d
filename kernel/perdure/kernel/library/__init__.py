"""`Agent`, which runs sessions in the calling process.

It may import every other layer.
"""
