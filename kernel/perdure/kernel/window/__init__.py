"""Keeping a conversation within what a model accepts, without ever rewriting its log.

It may import `tools`, `codecs` and the layers below them.
"""
