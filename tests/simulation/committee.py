"""A workload whose payouts need a quorum, and the checker that none runs short of it.

The checker goes by who sent each command and by the table below. It reads no count that the kernel made.
"""

import json
from dataclasses import replace
from typing import NamedTuple

from perdure.kernel import ApprovalRequest, Escalated, InputRequest, Rule, Vote, policy
from perdure.kernel.core.commands import Answer
from tests.simulation.workload import FORBIDDEN, NEEDS_APPROVAL, NEEDS_QUORUM, Workload


class Demand(NamedTuple):
    from_n: int
    groups: list | None
    quorum: int
    after_s: float
    to: str


CONFIGS = {
    "lenient": [Demand(3, ["finance"], 2, 0.02, "managers")],
    "usual": [Demand(2, ["finance"], 2, 0.02, "managers"), Demand(3, ["legal"], 1, 0.1, "managers")],
    "strict": [Demand(1, None, 2, 0.05, "managers"), Demand(2, ["finance"], 3, 0.02, "managers")],
}
PEOPLE = [
    ("ann", ("finance",)),
    ("ANN", ("finance", "legal")),  # The same person, with another token.
    ("bo", ("finance",)),
    ("cy", ("finance", "managers")),
    ("di", ("legal",)),
    ("ed", ("managers",)),
    ("flo", ()),
]


class Committee(Workload):
    def __init__(self, cluster):
        super().__init__(cluster, always=NEEDS_QUORUM)
        self._configure()

    def _configure(self):
        name = self.random.choice(sorted(CONFIGS))
        rules = [
            Rule(
                NEEDS_QUORUM,
                "ask",
                when={"n": {"gte": it.from_n}},
                approvers=it.groups,
                quorum=it.quorum,
                escalate=[{"after_s": it.after_s, "to": it.to}],
            )
            for it in CONFIGS[name]
        ]
        self.cluster.agent = replace(
            self.cluster.agent,
            name=name,
            policy=policy(ask=[NEEDS_APPROVAL, NEEDS_QUORUM], deny=FORBIDDEN, rules=rules),
            approval_deadline_s=self.random.choice((None, None, 0.15)),
        )

    def _react(self, session, events):
        for event in events:
            if isinstance(event, Vote | Escalated):
                self._vote(session, event.id)
                if self.random.random() < 0.1:
                    self._configure()
        super()._react(session, events)

    def _answer(self, session, request):
        if request.tool != NEEDS_QUORUM:
            return super()._answer(session, request)
        if not request.requirements and self.random.random() < 0.5:
            return self._send(session, Answer, request.id, True, always="tool", by="flo")
        for _ in range(self.random.randint(1, 4)):
            self._vote(session, request.id, may_edit=isinstance(request, ApprovalRequest))
        if isinstance(request, InputRequest) and self.random.random() < 0.2:
            self._send(
                session, Answer, request.id, True, text="it went through", by="bo", groups=("finance",)
            )

    def _vote(self, session, request_id, may_edit=False):
        (name, groups), luck, fields = self.random.choice(PEOPLE), self.random.random(), {}
        if may_edit and luck < 0.15:
            fields = {"arguments": json.dumps({"n": self.random.randint(1, 4)})}
        elif luck < 0.25:
            fields = {"always": self.random.choice(("call", "tool"))}
        self._send(session, Answer, request_id, luck < 0.96, by=name, groups=groups, **fields)


def no_call_runs_short_of_its_quorum(history):
    for run in (*history.tool_runs, *history.remote_runs):
        if run.tool == NEEDS_QUORUM:
            input, approvals = _approvals_of(history, run)
            assert run.input == input, f"{run} is not what people last saw, {input}"
            for demand in CONFIGS[run.agent]:
                people = {
                    name.lower() for name, groups, waited_s in approvals if _admits(demand, groups, waited_s)
                }
                assert input["n"] < demand.from_n or len(people) >= demand.quorum, (
                    f"{run} is short of {demand}: it had {approvals}"
                )


def _approvals_of(history, run):
    """The call's arguments, and who approved just those for this run, and after how long a wait."""
    input, approvals, asked_at, before_doubt = None, [], None, None
    log = history.logs[run.session][: run.head]
    # A frozen owner may run a call long after its start, when the log has already called it unknown.
    starts = [it.seq for it in log if it.type == "tool_call_start" and it.call_id == run.call_id]
    start = max(starts or [it.seq for it in log if it.type == "call_offered" and it.id == run.offer])
    for event in log[:start]:
        if event.type == "background_started" and event.id == run.call_id:
            input = event.input
        elif getattr(event, "call_id", "") != run.call_id:
            continue
        elif event.type == "tool_use":
            input = event.input
        elif event.type == "approval_request":
            asked_at = asked_at or event.time
        elif event.type == "input_request":  # It may have run, so what was approved is spent.
            before_doubt, approvals, asked_at = (approvals, asked_at), [], event.time
        elif event.type == "offer_closed" and event.late:  # Its result has come, as if it had been on time.
            approvals, asked_at = before_doubt
        elif answer := history.commands.get(getattr(event, "command_id", "")):
            assert answer.allow, f"{run} was denied by {answer.by}"
            if answer.arguments and json.loads(answer.arguments) != input:
                input, approvals = json.loads(answer.arguments), []
            approvals.append((answer.by, answer.groups, event.time - asked_at))
    return input, approvals


def _admits(demand, groups, waited_s):
    is_escalated = demand.to in groups and waited_s >= demand.after_s - 1e-6
    return demand.groups is None or is_escalated or bool(set(groups) & set(demand.groups))
