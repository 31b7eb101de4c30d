"""Making attempts at evals, several at a time."""

import asyncio
import copy
import itertools
import linecache
import os
import time
from collections.abc import Callable, Sequence

from perdure.client import Client
from perdure.client.racing import first_of
from perdure.evals.definitions import Experiment
from perdure.evals.discovery import where_in
from perdure.evals.driver import Driver
from perdure.evals.errors import EvalError
from perdure.evals.eval import Eval, Stop, fail_if_left_waiting, judge_again, require_awaited
from perdure.evals.replay.divergence import divergence
from perdure.evals.replay.recording import steps_of
from perdure.evals.results import INTERRUPTED, Assertion, Attempt
from perdure.evals.trials import Definition, Trial
from perdure.evals.workspace import how_it_ended, put_tests
from perdure.kernel import AgentError
from perdure.kernel.internal import describe

DEFAULT_TIMEOUT_S = 600.0
ATTEMPTS_MAX = 100_000
_CLOSING_TIMEOUT_S = 15.0


async def plan_trials(
    client: Client,
    evals: Sequence[Definition],
    experiment: Experiment,
    *,
    judge: str = "",
    live: bool = False,
    timeout_s: float | None = None,
) -> list[Trial]:
    """Cross the evals with the experiment. Raise `EvalError` for a name that the daemon does not know."""
    catalog = await client.catalog()
    own_models = {agent.name: agent.model for agent in catalog.agents}
    # One judge for all agents and models, or their scores could not be compared.
    usual_judge = "" if catalog.default_agent else next(iter(catalog.models), "")
    tools = [tool for agent in catalog.agents for tool in agent.tools]
    trials: list[Trial] = []
    for it in evals:
        agents, models = (
            experiment.agents or [it.agent or catalog.default_agent],
            experiment.models or [it.model],
        )
        _require_known(it, "agent", agents, [*own_models])
        _require_known(it, "model", [*filter(None, [*models, judge or it.judge])], catalog.models)
        if len(trials) + len(agents) * len(models) * experiment.runs > ATTEMPTS_MAX:
            raise EvalError(f"That is over {ATTEMPTS_MAX} attempts. Lower --runs, or choose fewer evals.")
        trials += [
            Trial(
                it,
                agent,
                model,
                label=model or own_models[agent],
                number=number,
                experiment=experiment.id,
                judge=judge or it.judge or usual_judge,
                live=live,
                timeout_s=timeout_s or it.timeout_s or DEFAULT_TIMEOUT_S,
                tools=tools,
            )
            for agent, model, number in itertools.product(agents, models, range(experiment.runs))
        ]
    return trials


async def run_trials(
    client: Client,
    trials: Sequence[Trial],
    *,
    jobs: int = 4,
    stop: asyncio.Event | None = None,
    on_start: Callable[[Attempt], object] = lambda attempt: None,
    on_end: Callable[[Attempt], object] = lambda attempt: None,
) -> list[Attempt]:
    """The attempts, in the trials' order. `stop` skips those under way, and lets no more begin."""
    attempts: list[Attempt] = []
    waiting, stop = iter(trials), stop or asyncio.Event()

    async def work() -> None:
        while not stop.is_set() and (trial := next(waiting, None)):
            attempts.append(attempt := _new_attempt(trial))
            on_start(attempt)
            await _make_attempt(Driver(client, trial), attempt, stop)
            on_end(attempt)

    await asyncio.gather(*(work() for _ in range(min(jobs, len(trials)))))
    return attempts


def _new_attempt(trial: Trial) -> Attempt:
    definition = trial.definition
    return Attempt(
        definition.id,
        trial.agent,
        trial.label,
        number=trial.number,
        started_at=time.time(),
        description=definition.description,
        experiment=trial.experiment,
        has_workspace=bool(definition.workspace),
        file=definition.file,
        source=definition.source,
        tools=trial.tools,
        row=definition.case.cells if definition.case else None,
        row_key=definition.case.key if definition.case else "",
    )


async def _make_attempt(driver: Driver, attempt: Attempt, stop: asyncio.Event) -> None:
    endings = _play(driver, attempt), stop.wait(), driver.time_out()
    try:
        ending = await first_of(*endings, grace_s=_CLOSING_TIMEOUT_S)
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        ending = "something that the eval was waiting for was cancelled"
    attempt.startup_s, attempt.duration_s = driver.startup_s, driver.elapsed_s
    if isinstance(ending, str):
        attempt.error = ending
    elif ending:
        attempt.skip_reason = INTERRUPTED
    elif attempt.duration_s > driver.trial.timeout_s and not (attempt.error or attempt.skip_reason):
        attempt.error = driver.timeout_message  # It ended between two looks at the clock.
    if driver.is_open:
        await _close(driver, attempt)
    attempt.file = os.path.relpath(attempt.file)


async def _play(driver: Driver, attempt: Attempt) -> None:
    t, definition = Eval(driver, attempt), driver.trial.definition
    try:
        ran_to_its_end = await _call(t, definition, attempt)
        if attempt.skip_reason:
            return
        if driver.is_open and (recording := driver.recording):
            played = steps_of(driver.history)
            report = divergence(
                recording["steps"], played, live=recording["live"], ignore=recording["ignore"]
            )
            attempt.assertions.insert(0, Assertion("follows_recording", float(not report), report))
        if ran_to_its_end:
            fail_if_left_waiting(t)
        await judge_again(t)
        if ran_to_its_end and (definition.tests or definition.test_command):
            await _validate(driver, attempt)
        await t.judge.deliberate()
    except (Exception, SystemExit) as error:
        line = 0 if isinstance(error, AgentError) else where_in(definition.file, error)
        attempt.error = describe(error) + (f" (line {line})" if line else "")


async def _call(t: Eval, definition: Definition, attempt: Attempt) -> bool:
    try:
        await definition.function(t, *([copy.deepcopy(definition.case.value)] if definition.case else []))
    except Stop:
        return False
    except AssertionError as error:
        line = where_in(definition.file, error)
        name = linecache.getline(definition.file, line).strip() or "assert"
        attempt.assertions.append(Assertion(name, 0.0, str(error), line=line))
        return False
    finally:
        require_awaited(t)
    return True


async def _validate(driver: Driver, attempt: Attempt) -> None:
    """The log is read first, so that the tests are no part of the agent's diff or transcript."""
    await driver.open()
    attempt.log, attempt.duration_s = await driver.whole_log(), driver.elapsed_s
    await driver.stop()
    command = await put_tests(driver.client, driver.trial.definition, attempt)
    result = await driver.run_command(command)
    passed, attempt.test_output = result.exit_code == 0 and not result.timed_out, result.output
    detail = "" if passed else how_it_ended(command, result)
    attempt.assertions.append(Assertion("validation_tests", float(passed), detail))
    if result.timed_out:
        raise EvalError(f"{driver.timeout_message}, while its tests ran")


async def _close(driver: Driver, attempt: Attempt) -> None:
    """Keep the log, and leave nothing running or in anyone's inbox."""
    try:
        async with asyncio.timeout(_CLOSING_TIMEOUT_S):
            if not attempt.log.session:
                attempt.log = driver.log  # All that there is, if the daemon is gone.
                attempt.log = await driver.whole_log()
            await driver.client.cancel(driver.session, "its eval has ended")
    except (AgentError, TimeoutError) as error:
        attempt.error = attempt.error or f"session {driver.session} could not be closed: {describe(error)}"


def _require_known(definition: Definition, what: str, names: Sequence[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            problem = (
                f"the daemon has no {what} {name!r}" if name else f"name an {what}, in it or with --{what}"
            )
            raise EvalError(f"{definition.id}: {problem}. The {what}s are: {', '.join(known)}.")
