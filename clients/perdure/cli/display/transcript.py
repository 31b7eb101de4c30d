"""A session's events as a conversation that a person can follow."""

import sys
from typing import Protocol

from perdure.cli.display.output import note, say
from perdure.cli.display.wording import gist, verdict
from perdure.client import reveal
from perdure.kernel import ImageBlock, Message, events as e
from perdure.kernel.internal import credit_parent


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


class Transcript:
    """Shows events in turn. `own_command` is an input that the user has no need to see again."""

    def __init__(self, screen: Screen, *, own_command: str | None = None) -> None:
        self._screen = screen
        self._own_command = own_command
        self._streams = sys.stdout.isatty()  # A pipe could not take back the text of a failed attempt.
        self._streamed: list[str] = []
        self._model_error = ""
        self._created: e.SessionCreated | None = None

    def show(self, event: e.AgentEvent) -> None:
        event = credit_parent(event, self._created) if isinstance(event, e.MessageEvent) else event
        match event:
            case e.SessionCreated():
                self._created = event
            case e.TextDelta() if self._streams:
                self._streamed.append(event.text)
                self._screen.write(event.text)
            case e.ModelCallStart():
                if self._model_error or self._streamed:
                    cause = gist(self._model_error) or "its reply was cut off"
                    self._screen.line(f"↻ Calling the model again: {cause}", "yellow")
                self._streamed, self._model_error = [], ""
            case e.ModelCallEnd():
                self._model_error = event.error
            case e.MessageEvent(origin="model"):
                self._finish_reply(event.message.text)
            case e.MessageEvent(origin="agent"):
                self._screen.line(_said(f"{event.by} (parent agent)".lstrip(), event.message))
            case e.MessageEvent(origin="user") | e.Steer():
                if event.command_id != self._own_command:
                    queued = f" (queued as #{event.seq})" if isinstance(event, e.Steer) else ""
                    self._screen.line(_said((event.by or "user") + queued, event.message), "cyan")
            case e.Done():
                self._screen.end_reply()
                self._streamed, self._model_error = [], ""
            case e.Event() if activity := _activity(event):
                self._screen.line(*activity)

    def _finish_reply(self, text: str) -> None:
        streamed, self._streamed = "".join(self._streamed).lstrip(), []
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


def _said(by: str, message: Message) -> str:
    images = [" [image]" for block in message.content if isinstance(block, ImageBlock)]
    return f"{by} › " + reveal(message.text, prose=True).replace("\n", "\n  ") + "".join(images)


def _activity(event: e.Event) -> tuple[str, str] | None:
    match event:
        case e.ToolUse():
            return f"→ {gist(f'{event.name} {event.arguments}')}", "dim"
        case e.ToolResult() if event.is_error:
            return f"← {gist(f'{event.name} {event.status}: {event.content}')}", "red"
        case e.ToolResult():
            return f"← {gist(event.content) or '(no output)'}", "dim"
        case e.ApprovalResolved() | e.InputResolved():
            return f"{event.id} was {verdict(event)}.", "green" if event.decision == "allow" else "yellow"
        case e.BackgroundStarted():
            return gist(f"Task {event.id} started: {event.label}"), "dim"
        case e.BackgroundCompleted():
            return gist(f"Task {event.id} {event.status}: {event.content}"), "dim"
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
