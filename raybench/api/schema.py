"""Defines `rb.schema`, which derives JSON Schemas from the classes that build the documents."""

from typing import Any

from pydantic import TypeAdapter

from raybench.analysis.document import Document
from raybench.analysis.document.brief import Brief
from raybench.analysis.document.check import CheckReport
from raybench.analysis.fields import Json
from raybench.api.gating import GateDecision
from raybench.errors import ErrorDocument, InputError, suggest

KINDS: dict[str, Any] = {
    "verdict": Document,
    "brief": Brief,
    "check": CheckReport,
    "gate": GateDecision,
    "error": ErrorDocument,
}


def schema(kind: str = "verdict") -> Json:
    """Return the JSON Schema (draft 2020-12) of one kind of document, as this version writes it.

    Args:
        kind: `verdict`, `brief` or `check` for one item of the list that `sweep --json`, `sweep --brief` or
            `check --json` prints; `gate` for `gate --json`; or `error` for any command's error.

    Returns:
        The schema. It requires every key, and allows further ones, since later versions add some.

    >>> jsonschema.validate(rb.sweep("clip")[0], rb.schema())
    """
    if kind not in KINDS:
        raise InputError(f"There is no schema named {kind!r}.", suggest(kind, KINDS))
    described = TypeAdapter(KINDS[kind]).json_schema(mode="serialization")
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **described}
