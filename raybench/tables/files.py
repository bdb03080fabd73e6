"""Reads the bytes of a user's file, up to a limit, and decodes them as text."""

import gzip
import io
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from raybench.errors import InputError

_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_WINDOWS = ["cp1252", "cp1254", "cp1251", "cp932", "gb18030", "cp949"]


@contextmanager
def errors_in(source: object) -> Iterator[None]:
    """Give this file to any `InputError` that names none. A frame and standard input are no files."""
    try:
        yield
    except InputError as error:
        if error.file is None and isinstance(source, str | os.PathLike) and source != "-":
            error.file = os.path.abspath(os.path.expanduser(source))
        raise


def read_bytes(path: str | os.PathLike[str], most: int) -> bytes:
    """Return a file's content, unpacked if it is gzipped. The path `-` is standard input."""
    name = os.fspath(path)
    try:
        if name == "-":
            content = _at_most(sys.stdin.buffer, most, "Standard input")
        else:
            with open(os.path.expanduser(name), "rb") as file:
                check_size(os.fstat(file.fileno()).st_size, most, name)
                content = _at_most(file, most, name)
    except FileNotFoundError:
        raise InputError(f"There is no file {name}.", "Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{name} is a folder.", "Name a file in it.") from None
    except OSError as error:
        raise InputError(
            f"{name} cannot be read: {error.strerror}.", "Check the path and its rights."
        ) from None
    if content.startswith(b"\x1f\x8b"):
        try:
            content = _at_most(gzip.GzipFile(fileobj=io.BytesIO(content)), most, f"{name}, unpacked,")
        except (OSError, EOFError, zlib.error):
            raise InputError(f"{name} is a damaged gzip file.", "Copy or save it again.") from None
    return content


def _at_most(file: IO[bytes] | gzip.GzipFile, most: int, name: str) -> bytes:
    content = file.read(most + 1)
    check_size(len(content), most, name)
    return content


def check_size(size: int, most: int, name: str) -> None:
    """Raise `InputError` if a file has more than `most` bytes."""
    if size > most:
        raise InputError(
            f"{name} is larger than the limit of {most // 10**6} MB.", "Keep only what is needed."
        )


def decode(content: bytes, name: str) -> str:
    """Decode text, in Unicode or a Windows code page, with `\\n` for every line end."""
    import chardet

    encoding = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_UNICODE + _WINDOWS)
    if not encoding["encoding"]:
        raise InputError(f"{name} is not a text file.", "Save it as UTF-8 text, with no control characters.")
    text = io.TextIOWrapper(io.BytesIO(content), encoding["encoding"], errors="replace").read()
    if not text or text.isspace():
        raise InputError(f"{name} is empty.", "Check the export that made it.")
    return text
