"""The program that fetches a model from huggingface.co. `files.py` runs it and owns the cache.

Its arguments are the model's name, a scratch folder, the GGUF file to write, and a file for why it failed.
"""

import logging
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars, tqdm

from perdure.machine import SetupError
from perdure.providers.local import convert

_CONVERTIBLE = re.compile(r"HuggingFaceTB/SmolLM2-[\w.]+-Instruct", re.IGNORECASE)
_NOT_A_WHOLE_MODEL = re.compile(r"mmproj|-\d{5}-of-\d{5}\.gguf$")
_PREFERRED_QUANTIZATIONS = ("q4_k_m", "q8_0")


class _Progress(tqdm):
    """A bar that also shows when stderr is a log, though seldom."""

    def __init__(self, *args: Any, title: str = "Downloading", **options: Any) -> None:
        interval_s = 0.1 if sys.stderr.isatty() else 10
        options |= {"desc": title, "disable": False, "mininterval": interval_s}
        super().__init__(*args, **options)  # type: ignore[no-untyped-call]


def download(model: str, scratch: Path, result: Path) -> None:
    """Write `model` to the GGUF file `result`, converting it if it is published in another format."""
    owner, name, *file_parts = model.split("/")
    repo = f"{owner}/{name}"
    info = hub.model_info(repo, timeout=30)
    converting = not file_parts and _CONVERTIBLE.fullmatch(repo)
    if converting:
        *small_files, weights = convert.SOURCE_FILES
    else:
        listed = [file.rfilename for file in info.siblings or ()]
        small_files, weights = [], _choose_gguf(repo, listed, "/".join(file_parts))

    size = hub.get_hf_file_metadata(hub.hf_hub_url(repo, weights, revision=info.sha)).size or 0
    _require_space(result.parent, size * (1 + convert.SIZE_RATIO) if converting else size)
    kept = f", {_readable(size * convert.SIZE_RATIO)} once converted" if converting else ""
    print(f"Fetching {model} from huggingface.co ({_readable(size)}{kept}). This happens once.", flush=True)

    disable_progress_bars()
    for file in small_files:
        hub.hf_hub_download(repo, file, revision=info.sha, local_dir=scratch)
    enable_progress_bars()
    hub.hf_hub_download(repo, weights, revision=info.sha, local_dir=scratch, tqdm_class=_Progress)

    if converting:
        convert.to_gguf(scratch, result, progress=lambda names: _Progress(names, title="Converting", unit=""))
    else:
        (scratch / weights).rename(result)
    with result.open("rb") as written:
        os.fsync(written.fileno())


def _choose_gguf(repo: str, files: list[str], named: str) -> str:
    whole = sorted(file for file in files if file.endswith(".gguf") and not _NOT_A_WHOLE_MODEL.search(file))
    if not whole:
        raise SetupError("the repository holds no model as a single GGUF file")
    if named:
        fitting = [file for file in whole if file == named]
    elif len(whole) == 1:
        fitting = whole
    else:
        fitting = [file for kind in _PREFERRED_QUANTIZATIONS for file in whole if kind in file.lower()]
    if not fitting:
        raise SetupError(f"name one of its files, as in local:{repo}/FILE ({', '.join(whole[:10])})")
    return fitting[0]


def _require_space(folder: Path, needed_bytes: float) -> None:
    if (free_bytes := shutil.disk_usage(folder).free) < needed_bytes:
        raise SetupError(
            f"it needs {_readable(needed_bytes)} in the cache, where {_readable(free_bytes)} is free; "
            "make room, or set PERDURE_CACHE_DIR"
        )


def _readable(size_bytes: float) -> str:
    return f"{size_bytes / 1e9:.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.0f} MB"


def _explain(error: Exception) -> str:
    if isinstance(error, SetupError):
        return str(error)
    if isinstance(error, HfHubHTTPError) and (status := error.response.status_code) in (401, 403, 404):
        return f"huggingface.co answered {status}; check the name, or set HF_TOKEN if the model is gated"
    return f"{type(error).__name__}: {str(error)[:300]}; check the network and try again"


def _main(model: str, scratch: str, result: str, reason: str) -> None:
    hub.logging.set_verbosity(logging.ERROR)
    try:
        download(model, Path(scratch), Path(result))
    except Exception as error:
        Path(reason).write_text(_explain(error))
        sys.exit(1)


if __name__ == "__main__":
    _main(*sys.argv[1:])
