"""A session's transcript on a terminal."""

import json
import sys
from typing import Protocol

from perdure.cli.display.output import note, say
from perdure.cli.display.wording import awaited, gist, verdict
from perdure.client import reveal, transcript as t
from perdure.client.invisible import TERMINAL_CODE
from perdure.kernel import events as e

_ENTRIES_KEPT = 1000
_OUTPUT_CHARS_READ = 4000


class Screen(Protocol):
    """Where a transcript goes. It makes the text safe."""

    def write(self, text: str) -> None:
        """Show more of the model's reply."""

    def end_reply(self) -> None:
        """No more of that reply is coming."""

    def line(self, text: str, style: str = "") -> None:
        """Show something that happened."""


class PlainScreen:
    """Replies go to standard output. So does the rest, unless `replies_only` sends it to standard error."""

    def __init__(self, *, replies_only: bool) -> None:
        self._tell = note if replies_only else say
        self._mid_line = False

    def write(self, text: str) -> None:
        if text:
            print(reveal(text, prose=True), end="", flush=True)
            self._mid_line = not text.endswith("\n")

    def end_reply(self) -> None:
        if self._mid_line:
            self._mid_line = False
            print(flush=True)

    def line(self, text: str, style: str = "") -> None:
        self.end_reply()
        self._tell(text, style)


class Narrator:
    """Shows events in turn. `own_command` is an input that the user has no need to see again.

    If the run is `typed`, the only reply that is written is its checked answer, for a program to read.
    """

    def __init__(self, screen: Screen, *, own_command: str | None = None, typed: bool = False) -> None:
        self._screen = screen
        self._own_command = own_command
        self._transcript = t.Transcript(keep=_ENTRIES_KEPT)
        self._typed = typed
        # A pipe could not take back the text of a failed attempt.
        self._streams = sys.stdout.isatty() and not typed
        self._streamed = ""

    def show(self, event: e.AgentEvent) -> None:
        if self._typed and isinstance(event, e.Done) and event.typed:
            self._finish_reply(json.dumps(json.loads(event.text), separators=(",", ":")))  # All in ASCII.
        for entry in self._transcript.add(event):
            match entry:
                case t.ModelCall(status="open") if self._streams:
                    self._screen.write(entry.text[len(self._streamed) :])
                    self._streamed = entry.text
                case t.ModelCall(status="dropped"):
                    error = entry.end.error if entry.end else ""
                    if self._transcript.model_call and (error or self._streamed):
                        cause = gist(error) or "its reply was cut off"
                        self._screen.line(f"↻ Calling the model again: {cause}", "yellow")
                    self._screen.end_reply()
                    self._streamed = ""
                case t.Said(standing="current") if entry.mode:
                    self._screen.line(f"The model is given message #{entry.event.seq}.", "dim")
                case _ if entry.event is not event:
                    pass
                case t.Said(origin="model") if self._typed:
                    if entry.message.tool_calls and entry.message.text:
                        self._screen.line(entry.message.text, "dim")
                case t.Said(origin="model"):
                    self._finish_reply(entry.message.text)
                case t.Said(origin="agent"):
                    self._screen.line(_said(f"{entry.by} (parent agent)".lstrip(), entry))
                case t.Said(e.CommandEvent(command_id=id), origin="user") if id != self._own_command:
                    queued = f" (queued as #{entry.event.seq})" if entry.mode else ""
                    self._screen.line(_said((entry.by or "user") + queued, entry), "cyan")
                case t.Said(origin="user") if entry.mode:
                    self._screen.line(
                        f"A run is open, so your message is queued as #{entry.event.seq}.", "dim"
                    )
                case _ if activity := _activity(entry):
                    self._screen.line(*activity)

    def _finish_reply(self, text: str) -> None:
        streamed, self._streamed = self._streamed.lstrip(), ""
        if text.lstrip().startswith(streamed):
            self._screen.write(text.lstrip()[len(streamed) :] if streamed else text)
        elif text.strip() != streamed.rstrip():  # A middleware or a codec changed what was streamed.
            self._screen.end_reply()
            self._screen.write(text)
        self._screen.end_reply()


def failure(done: e.Done) -> str:
    """Why a run gave no answer, or "" if it gave one."""
    reasons = {
        "stop": "",
        "aborted": "was cancelled",
        "max_turns": "used all its turns. Send more input to go on, or raise the agent's max_turns",
    }
    return reasons.get(done.reason, f"failed: {done.error.rstrip('.')}")


def _said(by: str, said: t.Said) -> str:
    text = reveal(said.message.text, prose=True).replace("\n", "\n  ")
    documents = "".join(f" [{reveal(document.name)}]" for document in said.message.documents)
    return f"{by} › {text}" + " [image]" * len(said.images) + documents


def _activity(entry: t.Entry) -> tuple[str, str] | None:
    output = TERMINAL_CODE.sub("", entry.content[:_OUTPUT_CHARS_READ]) if isinstance(entry, t.Result) else ""
    match entry:
        case t.Task():
            return gist(f"Task {entry.id} started: {entry.label}"), "dim"
        case t.Call():
            return f"→ {gist(f'{entry.name} {entry.asked}')}", "dim"
        case t.Attempt() if entry.number > 1:
            return gist(f"↻ Running {entry.call.name} again, attempt {entry.number}."), "yellow"
        case t.Wait(started):
            return (
                f"  Waiting {awaited(started.kind, started.name, started.topic, entry.deadline)}.",
                "yellow",
            )
        case t.Result(call=t.Task() as task):
            return gist(f"Task {task.id} {entry.status}: {output}"), "dim"
        case t.Result(status="completed"):
            return f"← {gist(output) or '(no output)'}", "dim"
        case t.Result():
            return f"← {gist(f'{entry.call.name} {entry.status}: {output}')}", "red"
        case t.Progress():
            return gist(f"{entry.event.id}: {entry.text}."), "yellow"
        case t.Answer(answer):
            fate = "It runs with" if answer.decision == "allow" else "Others must now approve"
            edit = f" {fate} {gist(entry.edit)}" if entry.edit else ""
            return (
                f"{answer.id} was {verdict(answer)}.{edit}",
                "green" if answer.decision == "allow" else "yellow",
            )
    match event := entry.event:
        case e.StepEnded() if event.error_kind:
            return "  " + gist(f"Step {event.name} failed: {event.error}"), "red"
        case e.StepEnded():
            step = f"Step {event.name}{event.by and f', as {event.by} recorded it'}"
            has_result = event.result != "null" or event.by
            return "  " + gist(f"{step}: {event.result}" if has_result else f"{step} is done."), "dim"
        case e.SignalReceived():
            what = "A callback came" if event.call_id else f"Signal on {event.topic}"
            return "  " + gist(f"{what}: {event.data}"), "dim"
        case e.WaitEnded() if event.outcome != "signalled":
            return (
                f"  {'The time is up' if event.outcome == 'expired' else 'The wait was ended early'}.",
                "dim",
            )
        case e.SubagentStarted():
            return f"Subagent {event.agent} started in {event.session}.", "dim"
        case e.CancelRequested() if not event.task_id:
            return gist(f"Stopping, as {event.by or 'the daemon'} asked. {event.reason}"), "yellow"
        case e.Compaction():
            return (
                f"Compacted the context from {event.tokens_before:,} to {event.tokens_after:,} tokens.",
                "dim",
            )
        case e.Repair():
            return gist(f"The model's reply was unusable: {event.problem}"), "yellow"
        case e.Hidden(withdrawn=True):
            return f"Message #{event.target_seq} was withdrawn{event.by and f' by {event.by}'}.", "yellow"
        case e.Rewound():
            return f"Rewound to event {event.to_seq}.", "yellow"
        case e.Forked():
            return f"Forked from {event.source} at event {event.at_seq}.", "dim"
        case e.Diagnostic():
            return gist(event.message), "dim" if event.level == "info" else "yellow"
    return None
