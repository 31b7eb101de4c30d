"""The values that everything else speaks in: messages, model requests, errors and text.

It imports nothing else of perdure.
"""
