"""The commands, a few to a file. `app.py` lists them."""
