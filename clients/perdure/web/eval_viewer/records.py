"""The shapes of a run's files. They ask for no more than the pages need, and ignore the rest."""

from datetime import UTC, datetime
from typing import Annotated, Literal, TypeAlias

from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

Verdict: TypeAlias = Literal["errored", "failed", "scored", "passed", "skipped"]
_Amount: TypeAlias = Annotated[float, Field(ge=0, le=1e15)]
_Moment: TypeAlias = Annotated[
    datetime, AfterValidator(lambda at: at if at.tzinfo else at.replace(tzinfo=UTC))
]


class _Record(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, allow_inf_nan=False, frozen=True)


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


class Result(_Record):
    """One attempt at one eval."""

    id: str
    outcome: Verdict
    fine_outcome: Verdict | None = Field(None, alias="verdict")
    agent: str = ""
    model: str | None = None
    description: str | None = None
    attempt: int = 0
    duration_ms: _Amount = 0
    usage: Usage = Usage()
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
    def reason(self) -> str:
        """Why it did not pass."""
        missed = [assertion.name for assertion in self.assertions if not assertion.passed]
        return self.error or (f"Missed: {'; '.join(missed)}" if missed else self.skip_reason or "")


class Summary(_Record):
    results: list[Result]
    started_at: _Moment
    duration_ms: _Amount = 0


class TraceSpan(_Record):
    span_id: str
    name: str
    start_ms: _Amount
    end_ms: _Amount
    parent_span_id: str | None = None
    kind: str = "other"
    status: str = "unset"


class Changes(_Record):
    """`diff.json`. Only perdure writes `originalFiles`."""

    generated_files: dict[str, str]
    deleted_files: list[str] = []
    original_files: dict[str, str] | None = None
