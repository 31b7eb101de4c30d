"""Imports the user's Python modules from beside the config file."""

import contextlib
import functools
import importlib
import operator
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

from perdure.kernel.internal import describe
from perdure.server.agents.application import GIVEN_IN_CODE
from perdure.server.agents.resources import closer_of
from perdure.server.config import Config, did_you_mean

Binding = Callable[[], object]
"""An attribute of a module. Calling it gives the value as it stands now."""


class UserModules:
    """The modules beside the config, which come before installed ones, as a script's neighbours do.

    A config that names no module leaves the import path alone, so nothing in its folder can be run.
    Modules that are `shared` with an application are imported as usual, once, and are never closed.
    """

    def __init__(self, config: Config, *, shared: bool = False) -> None:
        self._shared = shared
        self._folder = config.folder
        self._loaded: list[ModuleType] = []
        self._are_named = any(
            agent.agent not in (None, GIVEN_IN_CODE)
            or agent.middleware
            or agent.lifespan
            or any(":" in tool for tool in agent.tools)
            for agent in config.agents.values()
        )

    @contextlib.contextmanager
    def afresh(self) -> Iterator[None]:
        """Within the block, the folder's modules are read again. If it fails, the old ones come back."""
        if not self._are_named:
            yield
            return
        if str(self._folder) not in sys.path:
            sys.path.insert(0, str(self._folder))
        if self._shared:
            yield
            return
        old, wrote_no_bytecode = self._evict(), sys.dont_write_bytecode
        # Bytecode is matched to its source by size and whole seconds, so it can hide a quick edit.
        sys.dont_write_bytecode = True
        importlib.invalidate_caches()
        try:
            yield
            self._loaded = [sys.modules[name] for name in self._names()]
        except BaseException:
            self._loaded = list(self._evict().values())
            sys.modules.update(old)
            raise
        finally:
            sys.dont_write_bytecode = wrote_no_bytecode

    def files(self) -> list[Path]:
        """Those of the folder's modules that are loaded, with any that a tool has imported since."""
        modules = [sys.modules.get(name) for name in self._names()] if self._are_named else []
        return [Path(file) for module in modules if (file := getattr(module, "__file__", None))]

    def closable(self) -> list[object]:
        """The pools, clients and files that the modules last read here hold at their top level."""
        held = (value for module in self._loaded for value in vars(module).values())
        found = {id(value): value for value in held if closer_of(value, type(value))}
        # What they only imported is another module's, which stays loaded.
        for module in list(sys.modules.values()) if found else ():
            if isinstance(module, ModuleType) and module not in self._loaded:
                for value in list(vars(module).values()):
                    found.pop(id(value), None)
        return list(found.values())

    def forget(self) -> None:
        if self._are_named and not self._shared and str(self._folder) in sys.path:
            self._evict()
            sys.path.remove(str(self._folder))

    def find(self, reference: str) -> Binding:
        """Import `module:attribute`, or raise a `ValueError` of one line."""
        name, _, attribute = reference.partition(":")
        module = self._import(name)
        owner: object = module
        for step in attribute.split("."):
            if not hasattr(owner, step):
                hint = did_you_mean(step, (other for other in dir(owner) if not other.startswith("_")))
                raise ValueError(f"{getattr(module, '__file__', None) or name} has no {attribute!r}.{hint}")
            owner = getattr(owner, step)
        return functools.partial(operator.attrgetter(attribute), module)

    def _import(self, name: str) -> ModuleType:
        try:
            return importlib.import_module(name)
        except (Exception, SystemExit) as error:
            if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
                beside = (module.name for module in pkgutil.iter_modules([str(self._folder)]))
                hint = did_you_mean(name, beside)
                raise ValueError(
                    f"there is no module {name!r} in {self._folder}, or installed.{hint}"
                ) from None
            raise ValueError(f"importing {name} failed{self._place_of(error)}: {describe(error)}") from error

    def _place_of(self, error: BaseException) -> str:
        for frame in reversed(traceback.extract_tb(error.__traceback__)):
            if self._holds(frame.filename) and "site-packages" not in frame.filename:
                return f" at {frame.filename}, line {frame.lineno}"
        return ""

    def _holds(self, file: str) -> bool:
        return Path(file).is_relative_to(self._folder)

    def _evict(self) -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in self._names()}

    def _names(self) -> list[str]:
        # Only what was found directly in the folder: a virtual environment inside it must stay loaded.
        tops = {
            name for name, module in sys.modules.copy().items() if "." not in name and self._is_ours(module)
        }
        tops -= {"__main__", "perdure"}
        return [name for name in list(sys.modules) if name.partition(".")[0] in tops]

    def _is_ours(self, module: object) -> bool:
        spec = getattr(module, "__spec__", None)
        places = spec and (spec.submodule_search_locations or [spec.origin])
        return any(place and Path(place).parent == self._folder for place in places or ())
