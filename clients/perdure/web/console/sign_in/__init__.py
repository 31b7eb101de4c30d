"""Signing in to the console: with a token, or through an issuer."""
