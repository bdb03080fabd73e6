"""Reads the bytes of a user's file, up to a limit, and decodes them as text."""

import codecs
import gzip
import io
import os
import re
import sys
import zlib
from typing import IO

from raybench.errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_OTHER_SCRIPTS = ["cp1251", "cp932", "gb18030", "cp949", "big5", "cp1253", "cp1255", "cp1256", "cp1252"]
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")


def read_bytes(path: str | os.PathLike[str], most: int) -> bytes:
    """Return a file's content, unpacked if it is gzipped. The path `-` is standard input."""
    name = os.fspath(path)
    try:
        if name == "-":
            content = _at_most(sys.stdin.buffer, most, "Standard input")
        else:
            with open(os.path.expanduser(name), "rb") as file:
                _check_size(os.fstat(file.fileno()).st_size, most, name)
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
    _check_size(len(content), most, name)
    return content


def _check_size(size: int, most: int, name: str) -> None:
    if size > most:
        raise InputError(
            f"{name} is larger than the limit of {most // 10**6} MB.", "Keep only what is needed."
        )


def decode(content: bytes, name: str) -> str:
    """Decode text in any common encoding, and normalise its line ends."""
    text = content.decode(_encoding(content), errors="replace")
    start = text[:4096]
    if len(_CONTROL.findall(start)) > len(start) / 20:
        raise InputError(f"{name} is not a text file.", "Save it as UTF-8 text.")
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").replace("\0", "")
    if not text.strip():
        raise InputError(f"{name} is empty.", "Check the export that made it.")
    return text.rstrip("\x1a")


def _encoding(content: bytes) -> str:
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return encoding
    start = content[:4096]
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4 and min(even, odd) < len(start) / 20:
        return "utf-16-be" if even > odd else "utf-16-le"
    try:
        content.decode()
    except UnicodeDecodeError as error:
        sample = content[max(0, content.rfind(b"\n", 0, error.start)) :][:200_000]
    else:
        return "utf-8"
    # Western text has an accent here and there; other scripts fill whole words with high bytes.
    runs = re.findall(rb"[\x80-\xff]+", sample)
    if sum(map(len, runs)) < 2 * len(runs):
        return "cp1252"
    from charset_normalizer import from_bytes

    guess = from_bytes(sample.rpartition(b"\n")[0] or sample, cp_isolation=_OTHER_SCRIPTS).best()
    return guess.encoding if guess else "cp1252"
