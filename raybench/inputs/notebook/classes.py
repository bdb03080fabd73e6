"""A live class as source text, from the members that it has now."""

import collections
import dataclasses
import enum
import functools
import inspect
import textwrap
from collections.abc import Iterator, Mapping
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any, Generic, Protocol

MADE_BY_PYTHON = frozenset(
    {
        *("__module__", "__qualname__", "__doc__", "__annotations__", "__firstlineno__"),
        *("__static_attributes__", "__slots__", "__hash__", "__replace__"),
        *("__orig_bases__", "__parameters__", "__abstractmethods__", "_abc_impl", "__slotnames__"),
        *("__dataclass_fields__", "__dataclass_params__", "__match_args__"),
        *("__annotate_func__", "__annotations_cache__", "__classdictcell__"),
    }
)
WRITTEN_LAST = ("space", "grid", "tags", "predictions", "self_check")
"""These do not decide a run, so what only they need must not shift the rest of the module."""
DATACLASS_SETTINGS = ("init", "repr", "eq", "order", "unsafe_hash", "frozen")


class Writer(Protocol):
    def expression(self, value: Any) -> str: ...
    def function_text(self, function: Any, name: str, owner: type | None) -> str: ...
    def is_own_function(self, value: Any) -> bool: ...


def class_text(cls: type[Any], name: str, members: Mapping[str, Any], writer: Writer) -> str:
    bases = [writer.expression(base) for base in cls.__bases__ if base not in (object, Generic)]
    decorator, lines = "", [repr(cls.__doc__)] if vars(cls).get("__doc__") else []
    own_functions = {key: member for key, member in members.items() if _was_written_in(cls, member)}
    if issubclass(cls, enum.Enum):
        lines += [f"{key} = {writer.expression(item.value)}" for key, item in cls.__members__.items()]
        members = own_functions
    elif cls.__bases__ == (tuple,) and "_fields" in members:
        fields, defaults = members["_fields"], writer.expression(list(members["_field_defaults"].values()))
        bases = [f"{writer.expression(collections.namedtuple)}({name!r}, {fields!r}, defaults={defaults})"]
        members = own_functions
    elif "__dataclass_fields__" in members:
        settings = (f"{key}={getattr(members['__dataclass_params__'], key)}" for key in DATACLASS_SETTINGS)
        decorator = f"@{writer.expression(dataclasses.dataclass)}({', '.join(settings)})\n"
        fields = {field.name: field for field in dataclasses.fields(cls)}
        lines += [_field(field, writer) for field in fields.values()]
        members = {
            key: member
            for key, member in members.items()
            if key not in fields and (key in own_functions or not key.endswith("__"))
        }
    if all(type(cls) is not type(base) for base in cls.__bases__):
        bases.append(f"metaclass={writer.expression(type(cls))}")
    for key in sorted(members, key=lambda key: key in WRITTEN_LAST):
        if key in own_functions or not (key in MADE_BY_PYTHON or _is_slot(members[key])):
            lines += _member(cls, key, members[key], writer)
    body = "\n".join(lines or ["pass"])
    return f"{decorator}class {name}({', '.join(bases)}):\n{textwrap.indent(body, '    ')}"


def _is_slot(member: Any) -> bool:
    return isinstance(member, GetSetDescriptorType | MemberDescriptorType)


def _was_written_in(cls: type, member: Any) -> bool:
    """Generated methods, such as a dataclass's, have another module or no source."""
    function = getattr(member, "fget", None) or getattr(member, "__func__", member)
    inner = inspect.unwrap(function) if isinstance(function, FunctionType) else None
    if not isinstance(inner, FunctionType):
        return False
    return inner.__module__ == cls.__module__ and inner.__code__.co_filename != "<string>"


def _field(field: dataclasses.Field[Any], writer: Writer) -> str:
    keys = ("default", "default_factory", "init", "repr", "compare", "kw_only")
    given = {key: value for key in keys if (value := getattr(field, key)) is not dataclasses.MISSING}
    settings = ", ".join(f"{key}={writer.expression(value)}" for key, value in given.items())
    return f"{field.name}: object = {writer.expression(dataclasses.field)}({settings})"


def _member(cls: type, key: str, member: Any, writer: Writer) -> Iterator[str]:
    if isinstance(member, staticmethod | classmethod) and writer.is_own_function(member.__func__):
        yield f"@{type(member).__name__}\n{writer.function_text(member.__func__, key, cls)}"
    elif isinstance(member, staticmethod | classmethod):
        yield f"{key} = {type(member).__name__}({writer.expression(member.__func__)})"
    elif isinstance(member, property):
        parts = (writer.expression(part) for part in (member.fget, member.fset, member.fdel))
        yield f"{key} = property({', '.join(parts)})"
    elif isinstance(member, functools.cached_property):
        yield f"{key} = {writer.expression(type(member))}({writer.expression(member.func)})"
    elif writer.is_own_function(member):
        yield writer.function_text(member, key, cls)
    else:
        yield f"{key} = {writer.expression(member)}"
