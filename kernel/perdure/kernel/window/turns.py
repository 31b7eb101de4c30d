"""The shape of a conversation: where it may be cut, and which parts of it must stay."""

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise

from perdure.kernel.types.messages import Message
from perdure.kernel.types.tokens import estimate_tokens
from perdure.kernel.types.view import INPUT_ORIGINS, Entry

_CONSTRAINT = re.compile(r"\b(must|never|always|only|avoid|remember|do not|don['’]t)\b", re.IGNORECASE)


def split_turns(messages: Sequence[Message]) -> list[list[Message]]:
    """Cut a conversation into turns: any input, the model's reply to it, and that reply's results.

    No cut parts a call from its result, and a long tool loop under one user message is many turns.
    Joined again, the turns are the conversation.
    """
    return [list(messages[turn.start : turn.stop]) for turn in turn_ranges(messages)]


def turn_ranges(messages: Sequence[Message]) -> list[range]:
    starts = [
        index
        for index, message in enumerate(messages)
        if index == 0 or (message.role != "tool" and messages[index - 1].role != "user")
    ]
    return [range(start, stop) for start, stop in pairwise([*starts, len(messages)])]


def old_turns(entries: Sequence[Entry], keep_turns: int = 0) -> list[range]:
    """The turns that may be taken away: all before the last `keep_turns` and before what is unread."""
    messages = messages_of(entries)
    end = unread_start(entries)
    if keep_turns and (recent := turn_ranges(messages)[-keep_turns:]):
        end = min(end, recent[0].start)
    return turn_ranges(messages[:end])


def unread_start(entries: Sequence[Entry]) -> int:
    """Where the latest turn begins: what the model has yet to read, with the calls that led to it."""
    for index in reversed(range(len(entries))):
        message = entries[index].message
        if message.role == "assistant":
            return index if message.tool_calls or index == len(entries) - 1 else index + 1
    return 0


def inputs(entries: Sequence[Entry]) -> list[int]:
    """The indexes of what the user said."""
    return [index for index, entry in enumerate(entries) if entry.origin in INPUT_ORIGINS]


def pinned_facts(entries: Sequence[Entry], spare_tokens: float = 0) -> set[int]:
    """The user's first and latest messages, and as many others as fit in `spare_tokens`.

    Those that read like a constraint go first, and then the newest.
    """
    said = inputs(entries)
    pinned = {*said[:1], *said[-1:]}
    for index in sorted(said[1:-1], key=lambda i: (not _CONSTRAINT.search(entries[i].message.text), -i)):
        if (tokens := estimate_tokens(entries[index].message)) <= spare_tokens:
            spare_tokens -= tokens
            pinned.add(index)
    return pinned


def oldest(entries: Sequence[Entry], tokens: float, pinned: Collection[int]) -> list[int]:
    """The indexes of the fewest oldest turns that free `tokens`, or of all old ones, less the `pinned`."""
    chosen: list[int] = []
    for turn in old_turns(entries):
        if tokens <= 0:
            break
        loose = [index for index in turn if index not in pinned]
        chosen += loose
        tokens -= size(entries[index] for index in loose)
    return chosen


def broken_pair(messages: Iterable[Message]) -> str:
    """Describe the first call without its result, or result without its call. Empty if there is none."""
    waiting: list[str] = []
    for message in messages:
        if waiting and message.role != "tool":
            break
        for result in message.tool_results:
            if result.call_id not in waiting:
                return f"the result of {result.call_id} without its call"
            waiting.remove(result.call_id)
        waiting += [call.id for call in message.tool_calls]
    return f"call {waiting[0]} without its result" if waiting else ""


def messages_of(entries: Iterable[Entry]) -> list[Message]:
    return [entry.message for entry in entries]


def size(entries: Iterable[Entry]) -> int:
    return estimate_tokens(messages_of(entries))
