"""Policies, and the gate that enforces their verdicts on the call that will run.

It may import `tools` and the layers below it.
"""
