def slugify(title):
    """A title as lower-case words with hyphens between them."""
    return "-".join(title.lower().split())
