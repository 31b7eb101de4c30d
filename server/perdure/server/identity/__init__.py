"""People whom an OpenID Connect issuer vouches for, and the limit on callers whom nobody does."""
