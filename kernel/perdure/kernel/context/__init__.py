"""Keeping a conversation within a model's window, without ever rewriting its log."""
