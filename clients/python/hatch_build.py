"""The small install's metadata, as far as it follows from the full one's."""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class FromTheFullInstall(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        full = tomllib.loads((Path(self.root) / "../../pyproject.toml").read_text())["project"]
        # With the very same version, pip would not replace one install by the other.
        metadata["version"] = f"{full['version']}+small"
        metadata["optional-dependencies"] = {"full": full["dependencies"]}
        metadata["entry-points"] = full.get("entry-points", {})
        metadata |= {key: full[key] for key in ("license", "requires-python")}
