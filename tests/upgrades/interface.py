"""What programs are written against, besides the RPCs: Python names, commands, flags and config keys."""

import importlib
import inspect
import re
import typing

from pydantic import BaseModel

from perdure.cli.app import COMMANDS, build_app
from perdure.kernel import BackgroundTask, BackgroundTasks, Context, State
from perdure.server.config import Config

PUBLIC_PACKAGES = (
    "kernel",
    "client",
    "client.transcript",
    "evals",
    "storage",
    "providers",
    "providers.local",
    "tools",
    "telemetry",
    "wire",
    "embed",
)
# Their types are private, so they are too.
_PRIVATE_MEMBERS = {"effect", "plan", "attach"}


def public_names():
    packages = [importlib.import_module(f"perdure.{name}") for name in PUBLIC_PACKAGES]
    names = {f"{each.__name__}.{name}": getattr(each, name) for each in packages for name in each.__all__}
    return names | {"perdure.machine.SetupError": importlib.import_module("perdure.machine").SetupError}


def interface():
    """Each name, with its arguments if it takes any, written as in `a b= * c=`."""
    found = {}
    for name, value in public_names().items():
        found[name] = _arguments(value)
        if inspect.isclass(value) and name.endswith(f".{value.__name__}"):
            found |= {f"{name}.{member}": arguments for member, arguments in _members(value)}
    for path, command in commands():
        arguments = command.assemble_argument_collection()
        in_order = [f"_{'=' * (not each.required)}" for each in arguments if each.is_positional_only()]
        flags = [each.name + "=" * (not each.required) for each in arguments if not each.is_positional_only()]
        found[f"perdure {path}"] = " ".join([*in_order, "*", *flags])
    return found | {f"perdure.toml {key}": "" for key in _keys(Config)}


def breaks(released, current):
    """What a program written against `released` may do that would fail now."""
    for name, old in released.items():
        if name not in current:
            yield f"{name} is gone"
        elif not _accepts_all(current[name], old):
            yield f"{name} took ({old}), and now takes ({current[name]})"


def commands():
    def below(app, path):
        if app.default_command:
            yield path, app
        for name in app:
            if not name.startswith("-"):
                yield from below(app[name], f"{path} {name}")

    app = build_app()
    return [found for group in COMMANDS.values() for name, _, _ in group for found in below(app[name], name)]


def _accepts_all(new, old):
    (new_in_order, new_all), (old_in_order, old_all) = _parsed(new), _parsed(old)
    kept = all(word in new_all or f"{word}=" in new_all for word in old_all)
    none_newly_required = all(word.endswith("=") or word[0] == "*" or word in old_all for word in new_all)
    return kept and none_newly_required and new_in_order[: len(old_in_order)] == old_in_order


def _parsed(arguments):
    in_order = arguments.partition("*")[0].split()
    return [word.rstrip("=") for word in in_order], set(arguments.split()) - {"*"}


def _members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("perdure.")]
    names = {name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]}
    if cls is State:
        names &= set(re.findall(r"`(\w+)", State.__doc__))
    for name in sorted(names - _PRIVATE_MEMBERS):
        if not name.startswith("_"):
            yield name, _arguments(getattr(cls, name, None))


def _arguments(value):
    is_class = inspect.isclass(value) and not getattr(value, "_is_protocol", False)
    if not inspect.isfunction(value.__init__ if is_class else getattr(value, "__func__", value)):
        return ""
    if is_class and issubclass(value, Context | State | BackgroundTask | BackgroundTasks):
        return ""  # Only perdure makes one.
    words = []
    for each in inspect.signature(value).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        words.append(stars + each.name + "=" * (each.default is not each.empty))
    return " ".join(word for word in words if word != "self")


def _keys(hint):
    if inspect.isclass(hint) and issubclass(hint, BaseModel):
        for name, field in hint.model_fields.items():
            yield field.alias or name
            yield from (f"{field.alias or name}.{key}" for key in _keys(field.annotation))
    for part in typing.get_args(hint):
        yield from _keys(part)
