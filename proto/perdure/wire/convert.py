"""The one converter between dataclasses and protobuf messages.

Fields pair up by name, and one that either side lacks is left out. Beyond that:

- `None` is an absent field; tuples and lists are repeated fields; dicts are maps of scalars.
- A union of dataclasses is a message with a oneof, or a oneof that is named like the field. A class
  takes the member named by its `type` tag, or else the member whose message has the class's name.
  Fields beside the oneof, such as an event's `seq`, pair up with the fields of that class too.
- A union's member tagged "unknown" stands for whatever this version cannot read, kept in its `body`.
- `bytes` in the place of a message are that message, already encoded.

Each pair of types is compiled to straight-line Python on first use, as `dataclasses` compiles `__init__`.
"""

import dataclasses
import functools
import keyword
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar, cast, overload

from google.protobuf.message import Message

from perdure.kernel.internal import clean_text
from perdure.wire.hints import allows_none, choices, field_hints, tag_of

_M = TypeVar("_M", bound=Message)
_T = TypeVar("_T")
_Descriptor: TypeAlias = Any  # Of a message, a field or a oneof. Each protobuf back end has its own classes.
_Writer: TypeAlias = Callable[[Any, Any], object]
_Reader: TypeAlias = Callable[[Any], Any]


class UnknownKindError(ValueError):
    """A message's oneof is empty, or holds a member from a newer version."""


def to_proto(value: object, message_class: type[_M]) -> _M:
    """Make a message from a dataclass. Lone surrogates in its text become U+FFFD."""
    message: _M = writer(cast(Any, message_class))(value)
    return message


@functools.cache
def writer(message_class: Any) -> Callable[[object], Any]:
    """The function behind `to_proto`, for a caller that makes many messages of one type."""
    writers = _writers(message_class.DESCRIPTOR)

    def write(value: object) -> Any:
        fill = writers[type(value)]
        try:
            fill(message := message_class(), value)
        except ValueError:  # Surrogates are looked for only once protobuf has refused one.
            fill(message := message_class(), _cleaned(value))
        return message

    return write


@overload
def from_proto(message: Message, cls: type[_T]) -> _T: ...
@overload
def from_proto(message: Message, cls: object) -> Any: ...
def from_proto(message: Message, cls: Any) -> Any:
    """Make a dataclass, or the right member of a union of them, from a message."""
    return reader(message.DESCRIPTOR, cls)(message)


class _Lazy(dict[Any, Any]):
    """A table that compiles an entry when it is first asked for. A hit costs only the lookup."""

    def __init__(self, build: Callable[[Any], Any]) -> None:
        self._build = build

    def __missing__(self, key: Any) -> Any:
        entry = self[key] = self._build(key)
        return entry


@functools.cache
def _writers(descriptor: _Descriptor) -> _Lazy:
    """For each class, the function that fills a message of this type from an instance."""
    return _Lazy(lambda cls: _compile_writer(descriptor, cls))


def _compile_writer(descriptor: _Descriptor, cls: type) -> _Writer:
    if issubclass(cls, bytes):
        return lambda message, value: message.MergeFromString(value)
    if issubclass(cls, Message):
        return lambda message, value: message.MergeFrom(value)
    if not dataclasses.is_dataclass(cls):
        raise TypeError(f"{descriptor.full_name} is made from a dataclass, not from {cls.__name__}")
    scope: dict[str, Any] = {}
    return _compile(f"{cls.__name__} to {descriptor.name}", "m, v", _writing(descriptor, cls, scope), scope)


def _writing(descriptor: _Descriptor, cls: type, scope: dict[str, Any]) -> list[str]:
    """The lines that fill the message `m` from the instance `v`."""
    names = {field.name for field in dataclasses.fields(cls)} | set(dir(cls))
    lines, last_lines, fields = ["m.SetInParent()"], [], descriptor.fields
    if member := _member(descriptor.oneofs, cls):
        fields = [field for field in fields if field.containing_oneof != member.containing_oneof]
        lines = []
        last_lines = [f"m = {_attribute('m', member.name)}", *_writing(member.message_type, cls, scope)]
    elif tag_of(cls) == "unknown":
        fields = [field for field in fields if not field.containing_oneof]
        lines.append("m.MergeFromString(v.body)")
    else:
        for oneof in descriptor.oneofs:
            if oneof.name in names:
                scope[f"write_{oneof.name}"] = _Lazy(functools.partial(_oneof_writer, oneof))
                lines.append(f"if (x := v.{oneof.name}) is not None: write_{oneof.name}[type(x)](m, x)")
    return [*lines, *(_write_field(field, scope) for field in fields if field.name in names), *last_lines]


def _write_field(field: _Descriptor, scope: dict[str, Any]) -> str:
    name = field.name
    if _is_map(field):
        return f"m.{name}.update(v.{name} or ())"
    if field.message_type:
        write = "write_" + field.message_type.full_name.replace(".", "_")
        scope[write] = _writers(field.message_type)
        if _is_repeated(field):
            return f"for x in v.{name} or (): {write}[type(x)](m.{name}.add(), x)"
        return f"if (x := v.{name}) is not None: {write}[type(x)](m.{name}, x)"
    if _is_repeated(field):
        return f"if x := v.{name}: m.{name}.extend(x)"
    return f"if (x := v.{name}){' is not None' if field.has_presence else ''}: m.{name} = x"


def _oneof_writer(oneof: _Descriptor, cls: type) -> _Writer:
    member = _member([oneof], cls)
    if member is None:
        raise TypeError(f"{oneof.full_name} has no member for {cls.__name__}")
    write = _writers(member.message_type)[cls]
    return lambda message, value: write(getattr(message, member.name), value)


@functools.cache
def reader(descriptor: _Descriptor, hint: Any) -> _Reader:
    """The function behind `from_proto`, for a caller that converts many messages of one type."""
    classes = choices(hint)
    if classes == (bytes,):
        return lambda message: message.SerializeToString()
    if isinstance(classes[0], type) and issubclass(classes[0], Message):
        return lambda message: message
    for cls in classes:
        if member := _member(descriptor.oneofs, cls):
            return _union_reader(member.containing_oneof, classes, shares_fields=True)
    if len(classes) > 1:
        raise TypeError(f"{descriptor.full_name} has no oneof for {hint}")
    return _compile_reader(classes[0], descriptor)


def _union_reader(oneof: _Descriptor, classes: tuple[type, ...], *, shares_fields: bool) -> _Reader:
    by_member = {member.name: cls for cls in classes if (member := _member([oneof], cls))}
    unknown = next((cls for cls in classes if tag_of(cls) == "unknown"), None)
    outer, oneof_name = oneof.containing_type, oneof.name

    def build(name: str | None) -> _Reader:
        if name not in by_member:
            raise UnknownKindError(f"{oneof.full_name} holds nothing that this version of perdure expects")
        return _compile_reader(by_member[name], outer, outer.fields_by_name[name], shares_fields)

    readers = _Lazy(build)

    def read(message: Any) -> Any:
        try:
            return readers[message.WhichOneof(oneof_name)](message)
        except UnknownKindError:
            if unknown is None:
                raise
            return _read_unknown(message, unknown)

    return read


def _read_unknown(message: Any, cls: type) -> Any:
    rest = type(message)()
    rest.CopyFrom(message)
    known = field_hints(cls).keys() & message.DESCRIPTOR.fields_by_name.keys()
    for name in known:
        rest.ClearField(name)
    return cls(body=rest.SerializeToString(), **{name: getattr(message, name) for name in known})


def _compile_reader(
    cls: type, outer: _Descriptor, member: _Descriptor = None, shares_fields: bool = True
) -> _Reader:
    """Read `cls` from the message `outer`, or from its `member` and then from the fields beside that."""
    scope: dict[str, Any] = {"cls": cls}
    inner = member.message_type if member else outer
    defaults = {field.name: field.default for field in dataclasses.fields(cls)}
    arguments = []
    for name, hint in field_hints(cls).items():
        if name in inner.fields_by_name:
            value = _read_field("i", inner.fields_by_name[name], hint, defaults[name], scope)
        elif name in inner.oneofs_by_name:
            oneof = inner.oneofs_by_name[name]
            scope[f"read_{name}"] = _union_reader(oneof, choices(hint), shares_fields=False)
            value = f"read_{name}(i)" + (f" if i.WhichOneof({name!r}) else None" if allows_none(hint) else "")
        elif shares_fields and (field := outer.fields_by_name.get(name)) and not field.containing_oneof:
            value = _read_field("m", field, hint, defaults[name], scope)
        else:
            continue
        arguments.append(f"{name}={value}")
    lines = [f"i = {_attribute('m', member.name) if member else 'm'}", f"return cls({', '.join(arguments)})"]
    return _compile(f"{inner.name} to {cls.__name__}", "m", lines, scope)


def _read_field(source: str, field: _Descriptor, hint: Any, default: Any, scope: dict[str, Any]) -> str:
    name = field.name
    value = f"{source}.{name}"
    if _is_map(field):
        return f"dict({value})"
    if _is_repeated(field):
        container = choices(hint)[0]
        collect = "list" if typing.get_origin(container) is list else "tuple"
        if not field.message_type:
            return f"({collect}(x[:]) if (x := {value}) else {collect}())"
        scope[f"read_{name}"] = _deferred_reader(
            field.message_type, typing.get_args(container)[0], scope, name
        )
        return f"({collect}(map(read_{name}, x[:])) if (x := {value}) else {collect}())"
    if field.message_type:
        scope[f"read_{name}"] = _deferred_reader(field.message_type, hint, scope, name)
        value = f"read_{name}({value})"
    elif typing.get_origin(hint) is typing.Literal and "" not in typing.get_args(hint):
        # A sender that leaves out a field with fixed values means its default.
        value += f" or {default!r}" if isinstance(default, str) else ""
    if allows_none(hint):
        present = f"{source}.HasField({name!r})" if field.has_presence else f"{source}.{name}"
        return f"({value} if {present} else None)"
    return value


def _deferred_reader(descriptor: _Descriptor, hint: Any, scope: dict[str, Any], name: str) -> _Reader:
    """Stands in for a field's reader until its first use, which lets a type contain itself."""

    def read(message: Any) -> Any:
        real = scope[f"read_{name}"] = reader(descriptor, hint)
        return real(message)

    return read


def _member(oneofs: Iterable[_Descriptor], cls: type) -> _Descriptor | None:
    # An `optional` field is a oneof of one, whose name starts with an underscore.
    real = [oneof for oneof in oneofs if not oneof.name.startswith("_")]
    members = [field for oneof in real for field in oneof.fields if field.message_type]
    tagged = [field for field in members if field.name == tag_of(cls)]
    named = [field for field in members if field.message_type.name == cls.__name__]
    return next(iter(tagged or named), None)


def _is_repeated(field: _Descriptor) -> bool:
    """An older protobuf has only `label`, and a newer one only `is_repeated`."""
    return bool(field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED)


def _is_map(field: _Descriptor) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def _attribute(owner: str, name: str) -> str:
    return f"getattr({owner}, {name!r})" if keyword.iskeyword(name) else f"{owner}.{name}"


def _compile(title: str, parameters: str, lines: list[str], scope: dict[str, Any]) -> Callable[..., Any]:
    source = "\n    ".join([f"def convert({parameters}):", *lines])
    exec(compile(source, f"<{title}>", "exec"), scope)
    function: Callable[..., Any] = scope["convert"]
    return function


def _cleaned(value: Any) -> Any:
    if isinstance(value, str):
        return clean_text(value)
    if isinstance(value, tuple | list):
        return tuple([_cleaned(item) for item in value])
    if isinstance(value, Mapping):
        return {_cleaned(key): _cleaned(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(value, **{name: _cleaned(getattr(value, name)) for name in names})
    return value
