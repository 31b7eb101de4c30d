"""`perdure demo`: a tour of the real parts, which checks each thing that it says."""

import asyncio
import json
import signal
import textwrap
from typing import Annotated, Literal

from cyclopts import Parameter

from perdure.cli.commands.demo_daemon import DemoDaemon, demo_daemon
from perdure.cli.display.output import is_interactive, one_line, paint, say, terminal_width
from perdure.cli.display.transcript import Narrator, PlainScreen, failure
from perdure.cli.display.wording import request_card, summary
from perdure.cli.failures import CommandError
from perdure.client import Client, EventStream
from perdure.client.racing import first_of
from perdure.evals import record_sessions
from perdure.kernel import events as e
from perdure.kernel.internal import shorten

_SESSION = "tour"
_PROMPT = "Write a file named hello.txt with the content: Still here."
_WIDTH_MAX = 100


async def demo(
    *,
    model: Annotated[str, Parameter(show_default=True)] = "local",
    base_url: str | None = None,
    codec: Literal["native", "json", "react"] | None = None,
) -> None:
    """Watch an agent survive kill -9, with a real model.

    Args:
        model: Any model, such as `openai:NAME`, `anthropic:NAME` or `ollama:NAME`.
        base_url: Where that model is served, if not in the usual place.
        codec: How it calls tools, if not in its provider's usual way.
    """
    if (task := asyncio.current_task()) is not None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    try:
        async with demo_daemon(model, base_url, codec) as daemon:
            await _tour(daemon, model)
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None


async def _tour(daemon: DemoDaemon, model: str) -> None:
    say("An agent's whole state is a log in Postgres, so it should survive kill -9.")
    _step(1, "Start the daemon", "It runs a real Postgres of its own, in a temporary folder.")
    pid = await daemon.start()
    _passed(f"`perdure serve` is process {pid}, listening on {daemon.address}.")
    async with daemon.client() as first, first.run(_PROMPT, session=_SESSION, whole=True) as stream:
        viewer = _Viewer(stream)
        request = await _ask_for_a_file(viewer, daemon, model)
        await _kill_and_restart(daemon, pid)
        async with daemon.client() as second:
            await _answer(second, request)
            await _finish(viewer, second)
            _step(6, "See what is left", "The file, the log, and the same run as an eval result.")
            log = await second.log(_SESSION)
            _show_file(daemon, log)
            _show_log(log, viewer.seen, killed_after=request.seq)
            await _show_eval(second, daemon)
    say("\nThe agent outlived its daemon. Next: `perdure init`, then `perdure serve`.", "bold")


class _Viewer:
    """The first client. It knows nothing of the kill: its stream carries on from its cursor."""

    def __init__(self, stream: EventStream) -> None:
        self.seen: list[e.StoredEvent] = []
        self._stream = stream
        self._narrator = Narrator(PlainScreen(replies_only=False))

    async def until_it_waits_or_ends(self) -> e.ApprovalRequest | e.Done:
        async for event in self._stream:
            self._narrator.show(event)
            if not isinstance(event, e.Delta):
                self.seen.append(event)
            if isinstance(event, e.Done) and (why := failure(event)):
                raise CommandError(f"The tour's run {why}.")
            if isinstance(event, e.ApprovalRequest | e.Done):
                return event
        raise _missed("the stream ended before the run did")


async def _ask_for_a_file(viewer: _Viewer, daemon: DemoDaemon, model: str) -> e.ApprovalRequest:
    about = f"The model is {model}, and a rule says that each write needs approval."
    if model.partition(":")[0] == "local":
        about += " It runs on this machine. The first time, it takes several minutes to fetch."
    _step(2, "Ask the agent to write a file", about)
    request = await viewer.until_it_waits_or_ends()
    if isinstance(request, e.Done):
        raise CommandError(f"{model} answered without calling write_file. Try another --model or --codec.")
    _require(not any(daemon.workspace.iterdir()), "the file was written before it was approved")
    _passed(f"The call waits for a person, as request {request.id}. Nothing is written yet.")
    return request


async def _kill_and_restart(daemon: DemoDaemon, pid: int) -> None:
    _step(3, "Kill the daemon, and start it again", "It gets no warning, and no chance to save anything.")
    say(f"$ kill -9 {pid}", "cyan")
    _require(await daemon.kill(), "the daemon did not die of SIGKILL")
    _passed(f"Process {pid} is dead. Process {await daemon.start()} has only the log to go on.")


async def _answer(client: Client, request: e.ApprovalRequest) -> None:
    _step(4, "Answer from a second client", "It has never seen this session. It asks the daemon what waits.")
    pending = await client.approvals()
    _require(bool(pending) and pending[0].event == request, "the request was lost in the restart")
    if is_interactive():
        await _ask_the_user(client)
    else:
        for line, style in request_card(pending[0], await client.inputs(_SESSION, request.seq)):
            say(line, style)
        say("There is no terminal to ask at, so the tour approves it.", "dim")
        await client.approve(request.id)
    _passed("The request was still pending, and now has its answer.")


async def _ask_the_user(client: Client) -> None:
    from perdure.cli.display.asking import Asker
    from perdure.cli.display.keyboard import InterruptError
    from perdure.cli.display.terminal import tell_above_prompt

    asker = Asker(client, tell_above_prompt, transcribed=_SESSION)

    async def ask() -> None:
        asker.shown((await client.session(_SESSION)).head)
        await asker.ask(await asker.next_request())

    try:
        await first_of(ask(), asker.follow())
    except (InterruptError, EOFError):
        raise KeyboardInterrupt from None


async def _finish(viewer: _Viewer, approver: Client) -> None:
    _step(5, "Let the run finish", "The first client reconnects, and reads on from where it was.")
    while isinstance(further := await viewer.until_it_waits_or_ends(), e.ApprovalRequest):
        await approver.deny(further.id, "One call is enough. Give your final answer.")
    _passed("The run ended, though nobody told it to resume.")


def _show_file(daemon: DemoDaemon, log: list[e.StoredEvent]) -> None:
    request = next(event for event in log if isinstance(event, e.ApprovalRequest))
    answer = next(event for event in log if isinstance(event, e.ApprovalResolved) and event.id == request.id)
    starts = sum(isinstance(event, e.ToolCallStart) and event.call_id == request.call_id for event in log)
    files = [path for path in daemon.workspace.rglob("*") if path.is_file()]
    if answer.decision != "allow":
        _require(not files and not starts, "the tool ran although it was denied")
        return _passed("You said no, so the tool never ran and there is no file.")
    approved = json.loads(answer.arguments or request.arguments)["content"]
    files = [path for path in files if path.read_bytes() == approved.encode()]
    _require(bool(files), "the approved file is not there")
    _require(starts == 1, f"the tool ran {starts} times")
    say(f"$ cat {files[0]}", "cyan")
    say(approved.rstrip("\n"))
    _passed("The file holds what was approved, and the tool ran once.")


def _show_log(log: list[e.StoredEvent], seen: list[e.StoredEvent], killed_after: int) -> None:
    say(f"\n$ perdure log {_SESSION}", "cyan")
    for event in log:
        say(shorten(f"{event.seq:>4}  {event.type:<20} {one_line(summary(event))}".rstrip(), _width()))
        if event.seq == killed_after:
            say("      ──── kill -9 ────", "red")
    _require(seen == log[seen[0].seq - 1 :], "the first client's events differ from the log")
    _passed("The first client got each event of the run once, in order.")


async def _show_eval(client: Client, daemon: DemoDaemon) -> None:
    out = daemon.folder / ".niceeval"
    say(f"\n$ perdure eval record {_SESSION} --out {out}", "cyan")
    folder = await record_sessions(client, [_SESSION], out)
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    for path in files:
        say(f"  {path.relative_to(out)}")
    wanted = {"summary.json", "result.json", "events.jsonl", "transcript.jsonl"}
    _require(wanted <= {path.name for path in files if path.stat().st_size}, "the eval's files are missing")
    _passed(f"That is a niceeval folder. To look at it: `perdure eval view {out}`")


def _step(number: int, title: str, about: str) -> None:
    say("")
    say(f"{number}. {title}", "bold")
    say(textwrap.fill(about, _width()), "dim")


def _passed(fact: str) -> None:
    print(paint("✓", "green"), one_line(fact), flush=True)


def _require(happened: bool, otherwise: str) -> None:
    if not happened:
        raise _missed(otherwise)


def _missed(what: str) -> CommandError:
    return CommandError(f"The tour failed: {what}.")


def _width() -> int:
    return min(terminal_width(), _WIDTH_MAX)
