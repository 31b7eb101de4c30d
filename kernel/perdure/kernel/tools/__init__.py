"""Tools made from typed functions, and the one place where a call is parsed.

It may import `interfaces` and the layers below it.
"""
