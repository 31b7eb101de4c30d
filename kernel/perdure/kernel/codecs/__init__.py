"""The ways in which tool calls are put to a model and read from its replies.

It may import `tools` and the layers below it.
"""
