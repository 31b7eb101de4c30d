"""Keeping callback URLs, which are credentials, out of what a step logs."""

from urllib.parse import quote

_SECRET_CHARS_MIN = 16  # A shorter last segment is a word such as "shipped", which other text may have too.


class CallbackMasks:
    def __init__(self) -> None:
        self._masks: list[tuple[str, str]] = []  # Applied in order: a whole URL before its part.

    def add(self, id: str, url: str) -> None:
        """An HTTP library may escape a URL in any way, but it leaves the secret in its last segment alone."""
        self._masks.append((url, f"perdure-callback:{id}"))
        self._masks.append((quote(url, safe=""), f"perdure-callback-quoted:{id}"))
        if len(secret := url.rpartition("/")[2]) >= _SECRET_CHARS_MIN and secret != id:
            self._masks.append((secret, f"perdure-callback-secret:{id}"))

    def hide(self, text: str) -> str:
        for form, mask in self._masks:
            text = text.replace(form, mask)
        return text

    def restore(self, text: str) -> str:
        for form, mask in self._masks:
            text = text.replace(mask, form)
        return text
