"""Finding the two files that a local model needs, its weights and llama-server, in the cache or elsewhere."""

import hashlib
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from perdure.machine import Child, SetupError, cache_dir, conda_prefix, file_lock, make_folder

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?:(?<!\.gguf)|(?:/\w[^/]*)+\.gguf)")
_FETCH_TIMEOUT_S = 6 * 3600


async def fetch(model: str | None = None) -> Path:
    """Make sure that `model` can be served without the network, and return its GGUF file.

    `model` is the path of a GGUF file, or `owner/repo` or `owner/repo/file.gguf` on huggingface.co; None is
    `DEFAULT_MODEL`. What is missing is fetched once, with its size and progress on stderr. An interrupted
    fetch leaves nothing that a later one would trust. Raises `SetupError`.
    """
    with naming_other_models():
        model = model or DEFAULT_MODEL
        own_file = _own_file(model)
        await llama_server()  # Before the far larger download, which is useless without it.
        return own_file or await _cached_weights(model)


def weights_at_hand(model: str | None = None) -> Path | None:
    """The GGUF file that `fetch` would return, if that needs no download. Raises `SetupError`."""
    with naming_other_models():
        weights = _own_file(model or DEFAULT_MODEL) or _place_in_cache(model or DEFAULT_MODEL)
        return weights if weights.exists() else None


async def llama_server() -> Path:
    """The machine's llama-server, else conda-forge's."""
    if on_path := shutil.which("llama-server"):
        return Path(on_path).absolute()
    try:
        return await conda_prefix("llama.cpp") / "bin" / "llama-server"
    except SetupError as error:
        raise SetupError(f"{error} Or put llama-server on the PATH.") from error


@contextmanager
def naming_other_models() -> Iterator[None]:
    """Turn a failure to get or run the model into a `SetupError` that says what else there is."""
    try:
        yield
    except (SetupError, OSError) as error:
        raise SetupError(
            f"The local model is not available: {str(error).rstrip('.')}. "
            "Other choices of model: openai:NAME, anthropic:NAME, ollama:NAME, local:FILE.gguf."
        ) from error


def _own_file(model: str) -> Path | None:
    """The file that `model` names, or None if it names something on the hub."""
    path = Path(os.path.expanduser(model)).absolute()
    if path.is_file():
        _require_gguf(path, model)
        return path
    if _HUB_NAME.fullmatch(model):
        return None
    raise SetupError(f"there is no file {path}, and {model!r} is not of the form owner/repo[/file.gguf]")


def _require_gguf(path: Path, model: str) -> None:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise SetupError(f"{model} is not a GGUF file")


def _place_in_cache(model: str) -> Path:
    name = f"{model.split('/')[1]}-{hashlib.sha256(model.encode()).hexdigest()[:8]}"
    return cache_dir() / "models" / f"{name}.gguf"


async def _cached_weights(model: str) -> Path:
    weights = _place_in_cache(model)
    if weights.exists():
        return weights
    async with file_lock(
        weights.with_suffix(".lock"),
        timeout_s=_FETCH_TIMEOUT_S,
        refusal=f"another process is still fetching {model}; wait for it, or stop it",
    ):
        if not weights.exists():
            await _download(model, weights)
    return weights


async def _download(model: str, weights: Path) -> None:
    scratch = weights.with_suffix(".partial")
    shutil.rmtree(scratch, ignore_errors=True)
    result, reason = make_folder(scratch) / "result", scratch / "reason"
    # Unlike a thread, a process can be cancelled, and takes its libraries and memory with it when it ends.
    child = Child(
        [sys.executable, "-m", "perdure.providers.local.download", model, scratch / "files", result, reason],
        log=None,
    )
    try:
        if (status := await child.wait(_FETCH_TIMEOUT_S)) != 0:
            why = "it took too long" if status is None else f"the download ended with status {status}"
            raise SetupError(f"cannot fetch {model}: {reason.read_text() if reason.exists() else why}")
        _require_gguf(result, model)
        result.rename(weights)
    finally:
        await child.stop()
        shutil.rmtree(scratch, ignore_errors=True)
