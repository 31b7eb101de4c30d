"""What a session accepts as a signal or a callback, and what one that starts a run tells the model."""

from perdure.kernel import events as e
from perdure.kernel.core import limits
from perdure.kernel.core.commands import CallBack, SendSignal
from perdure.kernel.core.state import State
from perdure.kernel.types.errors import RefusedError
from perdure.kernel.types.messages import Message
from perdure.kernel.types.text import clean_text, dump_json, parse_json


def receive(state: State, command: SendSignal) -> list[e.StoredEvent]:
    if problem := problem_with_name("topic", command.topic):
        raise RefusedError("invalid", problem)
    if not (state.seq or command.creates):
        raise RefusedError("not_found", "there is no such session to signal")
    data, queued = _checked_data(command.data), [signal.event for signal in state.signals.values()]
    remedy = "which is the limit; wait until some are taken, or withdraw them"
    if sum(each.topic == command.topic for each in queued) >= limits.SIGNALS_PER_TOPIC_MAX:
        raise RefusedError(
            "limit", f"{limits.SIGNALS_PER_TOPIC_MAX} signals on {command.topic!r} are queued, {remedy}"
        )
    if not any(getattr(wait.payload, "topic", "") == command.topic for wait in state.waits.values()):
        size = sum(len(each.data) for each in queued) + len(data)
        if len(queued) >= limits.SIGNALS_MAX or size > limits.SIGNALS_CHARS_MAX:
            raise RefusedError("limit", f"{len(queued)} signals of {size} characters are queued, {remedy}")
    return [e.SignalReceived(command.topic, data, command.wakes)]


def receive_callback(state: State, command: CallBack) -> list[e.StoredEvent]:
    for id, call in state.calls.items():
        if command.callback_id in call.callbacks and not (call.result or state.is_giving_up(id)):
            if call.callbacks[command.callback_id]:  # It has been called already.
                return []
            return [e.SignalReceived(command.callback_id, _checked_data(command.data), call_id=id)]
    raise RefusedError(
        "not_found", "nothing waits for this callback: its call has ended, or it never existed"
    )


def run_for_signal(state: State) -> list[e.StoredEvent]:
    """Start a run for the oldest signal whose sender asked for one. No data can forge the message's tag."""
    seq, signal = next(((seq, it.event) for seq, it in state.signals.items() if it.wakes), (0, None))
    if signal is None:
        return []
    body = f'{{"topic":{dump_json(signal.topic)},"data":{signal.data}}}'.replace("<", "\\u003c")
    notice = e.MessageEvent(Message.user(f"<signal>\n{body}\n</signal>"), "notice")
    return [e.RunStart(state.runs + 1, by=signal.by), e.SignalDelivered(seq), notice]


def problem_with_name(what: str, name: object) -> str:
    """What is wrong with a topic, or with the name of a step or a wait."""
    if (
        isinstance(name, str)
        and 0 < len(name) <= limits.NAME_CHARS_MAX
        and name.isprintable()
        and name == name.strip()
    ):
        return ""
    return (
        f"a {what} is 1 to {limits.NAME_CHARS_MAX} printable characters with no space at either end, "
        f"not {name!r:.300}"
    )


def _checked_data(data: str) -> str:
    if (size := len(data.encode(errors="replace"))) > limits.SIGNAL_BYTES_MAX:
        raise RefusedError("limit", f"the data has {size} bytes, and the limit is {limits.SIGNAL_BYTES_MAX}")
    try:
        parse_json(data or "null")
    except ValueError as error:
        raise RefusedError("invalid", f"the data must be JSON: {error}") from None
    return clean_text(data.strip()) or "null"
