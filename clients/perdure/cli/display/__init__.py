"""Printing and prompting in a terminal."""
