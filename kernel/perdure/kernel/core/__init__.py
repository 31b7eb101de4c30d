"""The rules, as pure functions: `commands.handle`, `fold.apply` and `decide`.

Nothing here reads a clock, draws a number or does I/O. It may import `events` and `types`.
"""
