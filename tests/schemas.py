"""Checks documents against the JSON Schemas that raybench publishes."""

import json
from functools import cache

from jsonschema import Draft202012Validator

import raybench as rb


@cache
def _validator(kind):
    return Draft202012Validator(rb.schema(kind))


def conforming(documents, kind="verdict"):
    """Return the documents, of which there must be some, once each has passed as JSON text."""
    assert len(documents)
    for document in documents:
        _validator(kind).validate(json.loads(json.dumps(document, allow_nan=False)))
    return documents
