"""Chooses the storage for a lake's address."""

from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from raybench.errors import InputError
from raybench.lake.storage import LocalStorage, Storage


def storage_at(location: str) -> Storage:
    """Return the storage for a folder, a `file://` address or an `s3://` address."""
    scheme, separator, _ = location.partition("://")
    if not separator:
        return LocalStorage(Path(location))
    if scheme.lower() == "file":
        return LocalStorage(Path(url2pathname(urlsplit(location).path)))
    if scheme.lower() == "s3":
        from raybench.lake.s3 import S3Storage

        return S3Storage(location)
    raise InputError(
        f"A lake cannot lie at a {scheme}:// address.",
        "Give a folder or s3://BUCKET/PREFIX. For another S3-compatible store, set AWS_ENDPOINT_URL.",
    )
