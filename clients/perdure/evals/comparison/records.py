"""The shapes of a run's files. They ask for no more than their readers need, and ignore the rest."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from perdure.evals.results import INTERRUPTED, NOT_JUDGED

Verdict: TypeAlias = Literal["errored", "failed", "scored", "passed", "skipped"]
_Amount: TypeAlias = Annotated[float, Field(ge=0, le=1e15)]
_Moment: TypeAlias = Annotated[
    datetime, AfterValidator(lambda at: at if at.tzinfo else at.replace(tzinfo=UTC))
]


class _Record(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, allow_inf_nan=False, frozen=True, protected_namespaces=()
    )


class Usage(_Record):
    input_tokens: _Amount = 0
    output_tokens: _Amount = 0


class Place(_Record):
    file: str
    line: int


class Assertion(_Record):
    name: str
    passed: bool
    severity: str = "gate"
    score: float | None = None
    threshold: float | None = None
    detail: str | None = None
    loc: Place | None = None

    @property
    def standing(self) -> Literal["held", "missed", "not judged", "recorded"]:
        """A soft score with no threshold cannot miss, so short of full marks it is only `recorded`."""
        if self.detail == NOT_JUDGED:
            return "not judged"
        if self.passed and self.severity == "soft" and self.threshold is None and self.score != 1:
            return "recorded"
        return "held" if self.passed else "missed"


class Result(_Record):
    """One attempt at one eval."""

    id: str
    outcome: Verdict
    fine_outcome: Verdict | None = Field(None, alias="verdict")
    agent: str = ""
    model: str | None = None
    model_id: str | None = None
    description: str | None = None
    row: dict[str, Any] | None = None
    row_key: str | None = None
    recorded: bool = False
    attempt: int = 0
    duration_ms: _Amount = 0
    startup_ms: _Amount = 0
    usage: Usage = Usage()
    usage_incomplete: bool = False
    unpriced_models: list[str] = []
    cost_usd: _Amount | None = Field(None, alias="estimatedCostUSD")
    assertions: list[Assertion] = []
    error: str | None = None
    skip_reason: str | None = None
    session: str | None = None
    artifacts_dir: str | None = None

    @property
    def verdict(self) -> Verdict:
        """Only `outcome` knows of errors, and only the file's `verdict` of soft misses."""
        return "scored" if self.fine_outcome == "scored" else self.outcome

    @property
    def tokens(self) -> float:
        return self.usage.input_tokens + self.usage.output_tokens

    @property
    def unpriced(self) -> list[str]:
        """The models whose tokens its cost leaves out."""
        has_no_price = self.cost_usd is None and self.tokens > 0
        return self.unpriced_models or [self.model or "its model"] * has_no_price

    @property
    def is_unfinished(self) -> bool:
        return self.outcome == "skipped" and self.skip_reason == INTERRUPTED

    @property
    def is_unchecked(self) -> bool:
        """It passed, but with no assertion, or with a low score that had no threshold to miss."""
        return self.verdict == "passed" and (not self.assertions or bool(self.names("recorded")))

    def names(self, standing: str) -> list[str]:
        """Those of its assertions that have this standing."""
        return [assertion.name for assertion in self.assertions if assertion.standing == standing]

    def passes(self, *, strict: bool) -> bool:
        return self.verdict == "passed" or (self.verdict == "scored" and not strict)

    @property
    def reason(self) -> str:
        """Why it did not pass, or why its pass says little."""
        if self.error or (missed := self.names("missed")):
            return self.error or f"Missed: {'; '.join(missed)}"
        if self.skip_reason or (recorded := self.names("recorded")):
            return self.skip_reason or f"Short of full marks, with no threshold: {'; '.join(recorded)}"
        return "" if self.assertions else "No assertion was recorded."


class Summary(_Record):
    results: list[Result]
    started_at: _Moment
    duration_ms: _Amount = 0
    strict: bool = False
    not_started: int = Field(0, ge=0)

    @property
    def is_strict(self) -> bool:
        """Not every file says so, but only a strict run fails a soft miss."""
        return self.strict or any((it.verdict, it.outcome) == ("scored", "failed") for it in self.results)

    @property
    def unfinished(self) -> int:
        """How many attempts an interrupt cut short or kept from starting."""
        return self.not_started + sum(result.is_unfinished for result in self.results)


class TraceSpan(_Record):
    span_id: str
    name: str
    start_ms: _Amount
    end_ms: _Amount
    parent_span_id: str | None = None
    kind: str = "other"
    status: str = "unset"


class LineCounts(_Record):
    added: int
    removed: int


class Changes(_Record):
    """`diff.json`. Only perdure writes `originalFiles`, and `lineCounts`, which come from unmasked text."""

    generated_files: dict[str, str]
    deleted_files: list[str] = []
    original_files: dict[str, str] | None = None
    line_counts: dict[str, LineCounts] = {}
