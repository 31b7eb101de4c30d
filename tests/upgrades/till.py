"""The agent with which release 0.1.0 wrote `waiting_in_0.1.0.json`. Its tool has defaults and validators."""

from decimal import Decimal
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from perdure.kernel import Agent, fake_provider, policy


def refund(
    order: int,
    amount: Decimal = Decimal(9000),
    fee: Annotated[int, AfterValidator(lambda euros: euros * 100)] = 0,
    stage: Annotated[str, AfterValidator(str.lower)] = "test",
    receipt: Path | None = None,
    urgent: bool = False,
    token: str = "",
    tags: list[str] = Field(default_factory=list),  # noqa: B008
) -> str:
    return f"{order} {amount} {fee} {stage} {receipt} {urgent} {token}".strip()


def new_agent(*replies, **parts):
    return Agent(fake_provider(replies), tools=[refund], policy=policy(ask="refund"), session_id="s", **parts)
