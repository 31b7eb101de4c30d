"""Telling what an image is from its bytes, since labels are often wrong."""

import re

_SIGNATURE = re.compile(
    rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8)|(?P<webp>RIFF....WEBP)", re.DOTALL
)


def image_type_of(data: bytes) -> str | None:
    """The one of `IMAGE_TYPES` that `data` is, if any."""
    found = _SIGNATURE.match(data)
    return f"image/{found.lastgroup}" if found else None
