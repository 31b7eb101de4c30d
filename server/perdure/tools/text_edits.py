"""A file's new bytes after a change to its text. What might corrupt the file raises `ToolError`."""

from perdure.kernel import ToolError
from perdure.tools import text_files

_EDITED_CHARS_MAX = 32_000_000


def edited(data: bytes, old: str, new: str, replace_all: bool, named: str | None) -> tuple[bytes, int]:
    """`data` with `old` replaced by `new`, and how often it was. All other bytes stay as they are."""
    if not old:
        raise ToolError("`old` is empty. To write a whole file, use write_file.")
    encoding = text_files.encoding_of(data)
    is_unicode = not (encoding.is_guess or data.isascii()) and encoding.is_lossless(data)
    if named and not is_unicode:  # A wrong name must not put a second encoding into a Unicode file.
        encoding = text_files.named_encoding(named)
    if text_files.is_binary(text := encoding.decode(data)):
        raise ToolError("The file is binary, so it cannot be edited.")
    if not (is_unicode or encoding.is_lossless(data)):
        raise ToolError(
            f"Some of the file's bytes would change if it were saved as {encoding.name}, so it was not "
            "edited. Name its real encoding, or use a command."
        )
    old, new = _as_in(text, old, new)
    if (count := text.count(old)) > 1 and not replace_all:
        raise ToolError(f"`old` occurs {count} times. Include more text around it, or set replace_all.")
    if len(text) + count * len(new) > _EDITED_CHARS_MAX:
        raise ToolError("The edit would make the file too large.")
    kept = text.split(old)
    # If the guess is wrong, a match just after such a character may begin in the middle of one.
    _check_guess(encoding, old, new + "".join(before[-1:] for before in kept[:-1]))
    return encoding.rewrite(data, new.join(kept)), count


def overwritten(data: bytes, content: str, named: str | None) -> bytes:
    """`content` in the form of the file that holds `data`, unless another encoding is `named`."""
    encoding = text_files.encoding_of(data)
    if text_files.is_binary(text := encoding.decode(data)):
        encoding, data, text = text_files.Encoding(), b"", ""
    if "\n" in text or "\r" in text:
        content = text_files.with_line_ends(content, text_files.line_end_of(text))
    if not named:
        _check_guess(encoding, text, content)
    elif (chosen := text_files.named_encoding(named)).name != encoding.name.removesuffix("-sig"):
        encoding, data = chosen, "".encode(chosen.name)  # Which is its byte-order mark, if it needs one.
    has_mark = encoding.layout(data)[0]
    return encoding.rewrite(data, content.removeprefix("\ufeff") if has_mark else content)


def _as_in(text: str, old: str, new: str) -> tuple[str, str]:
    """`old` and `new` with the line ends of the place where `old` is. A file may mix them."""
    for line_end in (text_files.line_end_of(text), "\n", "\r\n"):
        if (found := text_files.with_line_ends(old, line_end)) in text:
            return found, text_files.with_line_ends(new, line_end)
    raise ToolError("`old` is not in the file. Read the file, and copy the text exactly.")


def _check_guess(encoding: text_files.Encoding, old: str, new: str) -> None:
    """ASCII, and characters that are only put back, are written rightly even if the guess is wrong."""
    if encoding.is_guess and not "".join(set(new) - set(old)).isascii():
        raise ToolError(
            f"Nothing was written: the file is not UTF-8, and {encoding.name} is only a guess. If its text "
            f'reads rightly that way, repeat the call with encoding="{encoding.name}".'
        )
