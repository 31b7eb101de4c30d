"""Reading runs back from their folders, and telling what changed between them."""
