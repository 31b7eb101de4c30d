"""A session's transcript as AG-UI's events."""

from ag_ui import core as ag

from perdure.client import transcript as t
from perdure.kernel import events as e, still_needed
from perdure.kernel.internal import without_app_context
from perdure.web.agui.inputs import command_id_of, made_up_results
from perdure.web.agui.messages import Events, Messages

_ENTRIES_KEPT = 100_000


class Translation:
    """One AG-UI run's rendering of the transcript. `done` is as of the last event translated."""

    def __init__(self, given: ag.RunAgentInput) -> None:
        self.transcript = t.Transcript(keep=_ENTRIES_KEPT)
        self.messages = Messages(given.messages)
        self.done: e.Done | None = None
        self._session = given.thread_id
        self._made_up = made_up_results(given)
        self._client_tools = {tool.name for tool in given.tools or ()}
        self._own_inputs = {
            command_id_of(it): it.id for it in given.messages if isinstance(it, ag.UserMessage)
        }

    def begin(self) -> Events:
        """CopilotKit shows its answer to an approval as the call's result, which it is not."""
        yield from self.messages.retract(*self._made_up)

    def translate(self, event: e.AgentEvent) -> Events:
        gone: list[str] = []
        for entry in self.transcript.add(event):
            id = self._id(entry)
            if entry.standing in ("current", "queued") and getattr(entry, "status", "") != "dropped":
                yield from self._show(id, entry)
            elif not isinstance(entry, t.Call):  # It goes with its reply.
                gone += id, f"{id}-reasoning"
        if gone:
            yield from self.messages.retract(*gone)

    def _show(self, id: str, entry: t.Entry) -> Events:
        match entry:
            case t.ModelCall(status="open"):
                yield from self.messages.write(f"{id}-reasoning", "reasoning", entry.thinking)
                yield from self.messages.write(id, "assistant", entry.text)
            case t.Said(origin="model"):
                if (thinking := "".join(entry.thinking)).startswith(self.messages.text_of(f"{id}-reasoning")):
                    yield from self.messages.write(f"{id}-reasoning", "reasoning", thinking)
                if not entry.message.text.startswith(self.messages.text_of(id)):
                    yield from self.messages.retract(id)  # A codec or a middleware rewrote it.
                yield from self.messages.write(id, "assistant", entry.message.text)
                yield from self.messages.close()
            case t.Said(origin="agent"):
                yield from self.messages.write(id, "assistant", entry.message.text, name=entry.by)
                yield from self.messages.close()
            case t.Said(origin="user"):
                if id not in self._own_inputs.values():
                    yield from self.messages.write(id, "user", without_app_context(entry.message.text))
                    yield from self.messages.close()
                if entry.mode and entry.standing == "current":
                    yield from self.messages.move_to_end(id)
            case t.Note(e.ClientToolsDeclared(tools=tools)):
                self._client_tools |= {tool.name for tool in tools}
            case t.Call(name=name) if name in self._client_tools:
                pass  # A UI runs any call of its tools that it is shown without a result.
            case t.Result(call=call) if self._was_held_back(call):
                if call.reply:  # Otherwise it began before this stream, so the UI has no message for it.
                    yield from self.messages.ended_call(self._id(call.reply), id, entry)
            case t.Call(reply=t.Said() as reply):
                yield from self.messages.call(self._id(reply), entry)
            case t.Result(call=call) if not isinstance(call, t.Task):
                yield from self.messages.result(id, entry)
            case t.Progress(step):
                about: dict[str, object] = (
                    {"by": step.by} if isinstance(step, e.Vote) else {"to": list(step.to)}
                )
                about |= {"requestId": step.id, "needs": still_needed(step.requirements)}
                yield ag.CustomEvent(name=f"perdure.{step.type}", value=about)
            case t.Answer(answer):
                value = {"requestId": answer.id, "decision": answer.decision, "by": answer.by}
                yield ag.CustomEvent(name="perdure.resolved", value=value)
                if entry.edit:
                    yield from self.messages.edit(answer.call_id, entry.edit)
            case t.Note(e.Hidden(withdrawn=True, target_seq=seq)):  # It may be from before this run's stream.
                yield from self.messages.retract(f"{self._session}#{seq}")
            case t.Note(e.Diagnostic(code="waiting" | "answered" as code, message=message)):
                yield ag.CustomEvent(name=f"perdure.{code}", value={"message": message})  # To a customer.
            case t.Note(e.Done() as done):
                self.done = done
                for unread in self.transcript.queued:
                    yield from self.messages.move_to_end(self._id(unread))

    def _was_held_back(self, call: t.Call) -> bool:
        return call.name in self._client_tools and not self.messages.has_call(call.id)

    def _id(self, entry: t.Entry) -> str:
        """A reply has the id of its model call, which its deltas already know."""
        event = ((isinstance(entry, t.Said) and entry.model_call) or entry).event
        if isinstance(entry, t.Result) and isinstance(event, e.Forked):  # One event closes several calls.
            return f"{self._session}#{event.seq}-{entry.call.id}"
        # The command that replaces a message has that message's id, then a dot and the old `seq`.
        sent_as = getattr(event, "command_id", "").partition(".")[0] if isinstance(entry, t.Said) else ""
        return self._own_inputs.get(sent_as, f"{self._session}#{event.seq}")
