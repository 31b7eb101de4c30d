"""The driver of a session, and one file for each job that it runs.

It may import every layer but `library`.
"""
