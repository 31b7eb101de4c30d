"""What differs from one vendor, gateway or model to the next, as data."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

CodecName: TypeAlias = Literal["native", "json", "react"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Vendor:
    """Where a prefix's models are served, and how a request is authorised there."""

    base_url: str = ""
    base_url_variable: str = ""
    region_variables: tuple[str, ...] = ()  # The first that is set fills `{region}` in `base_url`.
    default_path: str = ""  # Where the API lives, for an address that is given as a bare host.
    key_variable: str = ""
    key_header: str = ""  # Without one, the key is a bearer token.
    price_list: str = ""  # A server of the user's own has none, and needs no key.
    codec: CodecName = "native"
    idle_timeout_s: float = 300.0
    unreachable_remedy: str = "Check base_url, and that the server is running."
    unknown_model_remedy: str = "Check the model's name and base_url."


def _self_hosted(**fields: Any) -> Vendor:
    # Loading a model, or reading a long prompt on a CPU, is silent.
    return Vendor(**{"default_path": "/v1", "idle_timeout_s": 900.0, **fields})


def _bedrock(path: str) -> Vendor:
    return Vendor(
        base_url=f"https://bedrock-mantle.{{region}}.api.aws{path}",
        region_variables=("AWS_REGION", "AWS_DEFAULT_REGION"),
        default_path=path,
        key_variable="AWS_BEARER_TOKEN_BEDROCK",
        price_list="aws",
    )


OPENAI = Vendor(
    base_url="https://api.openai.com/v1",
    base_url_variable="OPENAI_BASE_URL",
    key_variable="OPENAI_API_KEY",
    price_list="openai",
)
ANTHROPIC = Vendor(
    base_url="https://api.anthropic.com",
    base_url_variable="ANTHROPIC_BASE_URL",
    key_variable="ANTHROPIC_API_KEY",
    price_list="anthropic",
)
AZURE = Vendor(
    base_url_variable="AZURE_OPENAI_ENDPOINT",
    default_path="/openai/v1",
    key_variable="AZURE_OPENAI_API_KEY",
    key_header="api-key",
    price_list="azure",
    unknown_model_remedy="Name your deployment, not its model, and check base_url.",
)
OPENROUTER = Vendor(
    base_url="https://openrouter.ai/api/v1",
    default_path="/api/v1",
    key_variable="OPENROUTER_API_KEY",
    price_list="openrouter",
)
GEMINI = Vendor(
    base_url="https://generativelanguage.googleapis.com/v1beta/openai",
    default_path="/v1beta/openai",
    key_variable="GEMINI_API_KEY",
    price_list="google",
)
BEDROCK = _bedrock("/openai/v1")
BEDROCK_CLAUDE = _bedrock("/anthropic")
OLLAMA = _self_hosted(
    base_url="http://127.0.0.1:11434/v1",
    key_variable="OLLAMA_API_KEY",
    unreachable_remedy="Start it with `ollama serve`, or set base_url.",
    unknown_model_remedy="Fetch the model with `ollama pull {model}`.",
)
LM_STUDIO = _self_hosted(
    base_url="http://127.0.0.1:1234/v1",
    key_variable="LM_API_TOKEN",
    unreachable_remedy="Start it with `lms server start`, or set base_url.",
    unknown_model_remedy="Load the model with `lms load {model}`.",
)
# On these two, native calls need flags or a template that knows tools. Constrained JSON always works.
VLLM = _self_hosted(
    base_url="http://127.0.0.1:8000/v1",
    key_variable="VLLM_API_KEY",
    codec="json",
    unreachable_remedy="Start it with `vllm serve`, or set base_url.",
)
LLAMA_CPP = _self_hosted(
    base_url="http://127.0.0.1:8080/v1",
    key_variable="LLAMA_API_KEY",
    codec="json",
    unreachable_remedy="Start `llama-server`, or set base_url.",
)
LOCAL = _self_hosted(
    codec="json", idle_timeout_s=1800.0, unreachable_remedy="It is started again at the next call."
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Quirks:
    """How one model, on one server, departs from the API that it speaks."""

    needs_responses_api: bool = False
    max_tokens_field: str = "max_tokens"
    seed_field: str = "seed"
    constrains_objects_only: bool = False
    reasons_silently: bool = False
    has_encrypted_reasoning: bool = True
    reply_defaults: Mapping[str, Any] | None = None  # What each earlier reply must hold.
    first_call_defaults: Mapping[str, Any] | None = None  # What the first call of each must hold.
    thinking_budgets: Mapping[str, int] | None = None  # By effort, for a model that takes no effort.
    drops_stale_thinking: bool = False
    takes_pdfs: bool = False  # Only where that is known, since a server may drop one without a word.


_ANY = ""
_HOSTED_OPENAI = r"@api\.openai\.com$|^azure@|\.azure\.com$"
_OPENAI_PREFIX = r"^(openai|openai-responses|azure)@"
_BUDGETS = {
    "none": 0,
    "minimal": 1024,
    "low": 2048,
    "medium": 8192,
    "high": 16_384,
    "xhigh": 24_576,
    "max": 31_000,
}
_UNSIGNED = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}

# Each row has a pattern for `PREFIX@HOST`, one for the model's name, and what holds where both match.
_QUIRKS: list[tuple[str, str, dict[str, Any]]] = [
    # From GPT-5.4 on, Chat Completions refuses tools along with reasoning.
    (
        _HOSTED_OPENAI,
        r"^gpt-(5\.([4-9]|\d\d)|[6-9]|[1-9]\d(?!-turbo))|-pro\b|codex",
        {"needs_responses_api": True},
    ),
    (_HOSTED_OPENAI, _ANY, {"max_tokens_field": "max_completion_tokens", "constrains_objects_only": True}),
    (_OPENAI_PREFIX, r"^(gpt-|o)\d", {"max_tokens_field": "max_completion_tokens"}),
    (_ANY, r"(^|[/.])(gpt-[5-9]|o\d)|gemini", {"reasons_silently": True}),
    (_ANY, r"gpt-[34]|-chat\b", {"has_encrypted_reasoning": False}),
    (r"@api\.mistral\.ai$", _ANY, {"seed_field": "random_seed"}),
    # These refuse a reply without its reasoning, also one that another model made.
    (r"@api\.(deepseek\.com|moonshot\.(ai|cn))$", _ANY, {"reply_defaults": {"reasoning_content": " "}}),
    (r"^gemini@|@generativelanguage\.googleapis\.com$", _ANY, {"first_call_defaults": _UNSIGNED}),
    (_ANY, r"claude-(3-|[a-z]+-4(-[0-5]\b|-20|$))", {"thinking_budgets": _BUDGETS}),
    # From Claude 5.1 on, thinking is bound to the prompt before it. Gateways may refuse the setting for that.
    (r"@api\.anthropic\.com$", r"claude-[a-z]+-(5-[1-9]\d?\b|[6-9])", {"drops_stale_thinking": True}),
    (r"^(anthropic|bedrock)@", r"claude", {"takes_pdfs": True}),
    (_OPENAI_PREFIX, r"^(gpt-(4o|4\.|[5-9]|[1-9]\d(?!-turbo))|o\d)", {"takes_pdfs": True}),
    (r"^openrouter@|@openrouter\.ai$", _ANY, {"takes_pdfs": True}),
]


def quirks_of(prefix: str, host: str, model: str) -> Quirks:
    found: dict[str, Any] = {}
    for server_pattern, model_pattern, quirks in _QUIRKS:
        if re.search(server_pattern, f"{prefix}@{host}") and re.search(model_pattern, model.lower()):
            found |= quirks
    return Quirks(**found)
