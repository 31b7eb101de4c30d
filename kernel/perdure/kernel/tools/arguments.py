"""Comparing and merging two forms of one call's arguments, as JSON values."""

import posixpath
from collections.abc import Iterator
from decimal import Decimal, InvalidOperation
from typing import Any

from perdure.kernel.types.errors import ToolError
from perdure.kernel.types.redaction import MASK
from perdure.kernel.types.text import dump_json, same_json

_TRUE = frozenset({"true", "t", "yes", "y", "on", "1"})
_FALSE = frozenset({"false", "f", "no", "n", "off", "0"})


def normal_path(path: str) -> str:
    """One spelling for a path, so that a rule on `secrets/*` also matches `./a/../secrets/b`."""
    return posixpath.normpath("/" + path.lstrip("/") if path.startswith("/") else path)


def relative_paths(value: Any) -> Any:
    """The normal form of an argument that a tool declares to be a path, or a list of paths."""
    if isinstance(value, list):
        return list(map(relative_paths, value))
    if not isinstance(value, str):
        return value
    path = normal_path(value)
    if "\0" in path:
        raise ToolError("A path cannot hold a NUL character.")
    if path.partition("/")[0] in ("", ".."):  # It could name a file that a rule knows by another name.
        raise ToolError(f"{value} is outside the workspace, or not relative to it.")
    return path


def as_sent(changed: Any, shown: Any, sent: Any) -> Any:
    """Carry over to `sent` the changes that someone made to `shown`, which is what became of it.

    What they left alone is taken as it was sent, so that it is neither masked nor validated twice.
    """
    if same_json(changed, shown):
        return sent
    if _are(dict, changed, shown, sent):
        renamed = not sent.keys() <= shown.keys()  # By an alias. Then a key that was not sent may be needed.
        return {
            key: as_sent(item, shown[key], sent[key]) if key in shown and key in sent else item
            for key, item in changed.items()
            if key in sent or key not in shown or renamed or not same_json(item, shown[key])
        }
    if _are(list, changed, shown, sent) and len(shown) == len(sent):
        kept = [as_sent(*items) for items in zip(changed, shown, sent, strict=False)]
        return changed if _was_reordered(shown, sent) else kept + changed[len(kept) :]
    return changed


def before_validators(parsed: Any, sent: Any) -> Any:
    """`parsed`, with what was `sent` in place of each value that a validator has changed or moved.

    A value that was read as another type stays so, or `"100"` could not be compared with a limit.
    """
    if _are(dict, parsed, sent):
        return parsed | {key: before_validators(parsed.get(key, item), item) for key, item in sent.items()}
    if _are(list, parsed, sent) and len(parsed) == len(sent):
        return list(map(before_validators, parsed, sent))
    if _are(list, parsed, sent):  # Items were dropped or added, so none has a counterpart.
        return parsed + [item for item in sent if not parsed or type(item) is type(parsed[0])]
    is_same_type = type(sent) is type(parsed) or {type(sent), type(parsed)} == {int, float}
    return sent if is_same_type or isinstance(sent, dict) else parsed


def as_shown(actual: Any, masked: Any, shown: Any) -> Any:
    """`actual` with the values in `shown`, except for secrets. `masked` is `actual` after redaction."""
    if _are(dict, actual, masked, shown):
        return {
            key: as_shown(item, masked[key], shown[key]) if key in masked and key in shown else item
            for key, item in actual.items()
        }
    if _are(list, actual, masked, shown) and len(actual) == len(masked) == len(shown):
        return list(map(as_shown, actual, masked, shown))
    return shown if same_json(actual, masked) and MASK not in dump_json(shown) else actual


def left_out(edit: Any, sent: Any, result: Any) -> Iterator[tuple[str, ...]]:
    """The paths of the fields that were sent, that an edit omits, and that `result` has all the same."""
    if _are(list, edit, sent, result):
        for index, items in enumerate(zip(edit, sent, result, strict=False)):
            yield from ((str(index), *path) for path in left_out(*items))
    elif _are(dict, edit, sent, result):
        for key, value in sent.items():
            if key in edit:
                yield from ((key, *path) for path in left_out(edit[key], value, result.get(key)))
            elif key in result and not same_json(result[key], value):
                yield (key,)


def completed(edit: Any, shown: Any, result: Any) -> Any:
    """An edit, with what was shown for each field that it omits and that `result` has all the same."""
    if _are(list, edit, shown, result):
        items = list(map(completed, edit, shown, result))
        return items + edit[len(items) :]
    if _are(dict, edit, shown, result):
        kept = {key: item for key, item in shown.items() if key in result}
        return kept | {key: completed(item, shown.get(key), result.get(key)) for key, item in edit.items()}
    return edit


def same_but_for_spelling(written: Any, actual: Any, earlier: Any = None) -> bool:
    """Whether `actual` is what a person wrote: `"40"` for 40, `./a` for `a`, ` Prod` for `prod`.

    Wherever `written` equals `earlier` the person wrote nothing, so there it must be exactly the same.
    """
    if same_json(written, earlier):
        return same_json(written, actual)
    if _are(dict, written, actual):
        before = earlier if isinstance(earlier, dict) else {}
        return written.keys() == actual.keys() and all(
            same_but_for_spelling(item, actual[key], before.get(key)) for key, item in written.items()
        )
    if _are(list, written, actual):
        return len(written) == len(actual) and all(map(same_but_for_spelling, written, actual))
    if _are(str, written, actual):
        return normal_path(written.strip().casefold()) == normal_path(actual.strip().casefold())
    words = {str(written).lower(), str(actual).lower()}
    if isinstance(written, bool) or isinstance(actual, bool):
        return words <= _TRUE or words <= _FALSE
    try:
        return Decimal(str(written)) == Decimal(str(actual))
    except InvalidOperation:
        return same_json(written, actual)


def _was_reordered(shown: list[Any], sent: list[Any]) -> bool:
    """As a set is. Then an item's place does not say which of those sent it came from."""
    if all(map(same_but_for_spelling, shown, sent)):
        return False
    return all(item in sent or any(same_but_for_spelling(item, it) for it in sent) for item in shown)


def _are(kind: type, *values: object) -> bool:
    return all(isinstance(value, kind) for value in values)
