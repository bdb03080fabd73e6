"""The base class and the field types of the JSON documents.

They differ from pydantic's own in three ways. A number keeps its type, so 100 never becomes 100.0. A number
that is not finite becomes null. Text is never read as a number.
"""

import math
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    GetPydanticSchema,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic_core import core_schema

Json = dict[str, Any]
"""A JSON object as plain Python values. The public functions return these."""

_LARGEST_INT = 2**63 - 1


class JsonModel(BaseModel):
    """An object in a document. A null or missing key takes its default, and an unknown key is kept."""

    model_config = ConfigDict(
        extra="allow", protected_namespaces=(), json_schema_serialization_defaults_required=True
    )

    @model_validator(mode="before")
    @classmethod
    def _null_is_missing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return {} if given is None else given
        known = cls.model_fields
        return {key: value for key, value in given.items() if value is not None or key not in known}

    def as_json(self) -> Json:
        """Return plain dicts and lists, with the keys in the order of the fields."""
        return self.model_dump()

    def update(self, *parts: "JsonModel") -> None:
        """Take over every field of each part, such as the statistics that make up a comparison."""
        for part in parts:
            for name, value in part:
                setattr(self, name, value)


def json_value(value: Any) -> Any:
    """Return `value` as strict JSON would give it back: plain types, and None for what is not finite."""
    if isinstance(value, float):
        return float(value) + 0.0 if math.isfinite(value) else None  # Adding zero turns -0.0 into 0.0.
    if type(value) in (str, int, bool):
        return value
    if isinstance(value, dict):
        return {key: json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [json_value(item) for item in value]
    return json_value(value.tolist()) if isinstance(value, np.ndarray | np.generic) else value


def first_problem(error: ValidationError) -> str:
    """Describe the first invalid value, as in "idea.per_seed[2] is 'oops', not a number"."""
    problem = error.errors()[0]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"])
    usual = "a list" if problem["type"] == "list_type" else "an object"
    expected = problem.get("ctx", {}).get("error", usual)
    return f"{path.lstrip('.')} is {str(problem['input'])[:40]!r}, not {expected}"


def _float(given: Any) -> float | None:
    value = json_value(given)
    if value is None or type(value) is float or (type(value) is int and abs(value) <= _LARGEST_INT):
        return value
    raise ValueError("a number")


def _whole(kind: type, words: str) -> Callable[[Any], Any]:
    def convert(given: Any) -> Any:
        value = 0 if given is None else json_value(given)
        if isinstance(value, int | float) and abs(value) <= _LARGEST_INT and kind(value) == value:
            return kind(value)
        raise ValueError(words)

    return convert


def _instance(kind: type, words: str) -> Callable[[Any], Any]:
    def convert(given: Any) -> Any:
        if given is None or isinstance(given, kind):
            return kind() if given is None else json_value(given)
        raise ValueError(words)

    return convert


def _two_ends(ends: list[float | None]) -> list[float | None]:
    if len(ends) not in (0, 2):
        raise ValueError("the two ends of an interval")
    return ends or [None, None]


def _read_by(convert: Callable[[Any], Any]) -> GetPydanticSchema:
    # PlainValidator would also add a serializer, which is slow and would write an int as a float.
    def validator(declared: Any, handler: GetCoreSchemaHandler) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(convert, metadata={"declared": declared})

    def described(schema: Any, _: GetJsonSchemaHandler) -> Json:
        return TypeAdapter(schema["metadata"]["declared"]).json_schema()

    return GetPydanticSchema(validator, described)


Float = Annotated[float, _read_by(_float)]
Int = Annotated[int, _read_by(_whole(int, "a whole number"))]
Bool = Annotated[bool, _read_by(_whole(bool, "true or false"))]
Str = Annotated[str, _read_by(_instance(str, "text"))]
KnobValues = Annotated[dict[str, Any], _read_by(_instance(dict, "an object"))]
SeedLabel = Annotated[int | float | str, _read_by(json_value)]
"""A sweep's seeds are whole numbers, but a user's table may pair its scores by any label."""
Interval = Annotated[list[Float | None], AfterValidator(_two_ends)]
"""The low and the high end. An unbounded end is None."""
