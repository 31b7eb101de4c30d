"""What users implement, and what they are given: the nine strategies, middleware and contexts.

It may import `core` and the layers below it.
"""
