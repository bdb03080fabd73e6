"""Keeps a lake on S3, or on another store that speaks its protocol."""

import configparser
import logging
import os
import re
import tempfile
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, TypeVar
from urllib.parse import parse_qsl, unquote, urlencode

import pyarrow as pa
from pyarrow import fs

from raybench.errors import InputError, RaybenchError
from raybench.lake.storage import UNFINISHED, Storage, StoredFile

T = TypeVar("T")
log = logging.getLogger("raybench.lake")

OUTAGE_SECONDS = 120.0
"""How long a store that has answered before may be down."""
FIRST_CONTACT_SECONDS = 3.0
"""A store that has never answered is more likely a mistyped address."""

_REFUSALS = re.compile(
    r"ACCESS_DENIED|AccessDenied|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|NO_SUCH_BUCKET|ExpiredToken"
    r"|InvalidToken|InvalidBucketName|PermanentRedirect|AuthorizationHeaderMalformed|HTTP status (301|40[13])"
    r"|Bucket '.*' not found"
)
_WRONG_REGION = re.compile(r"PermanentRedirect|AuthorizationHeaderMalformed|HTTP status 301")
_OPTIONS = ("endpoint_override", "scheme", "region", "force_virtual_addressing")
_ROLE_FIX = (
    "pyarrow may have ignored the profile's role_arn. Use another profile, which holds the line "
    "`credential_process = aws configure export-credentials --format process --profile {}`."
)
_SETTINGS_FIX = (
    "Check the bucket's name, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION, "
    "and AWS_ENDPOINT_URL if the store is not Amazon's."
)


class S3Storage(Storage):
    """The `Storage` of a lake at an `s3://BUCKET/PREFIX` address. Drafts are local files."""

    readers = 16

    def __init__(self, uri: str) -> None:
        address, _, query = uri[len("s3://") :].partition("?")
        # A bucket's name has no colon, and a secret key may hold a slash.
        keys = re.match(r"([^:/@]+):([^@]*)@", address)
        self._keys = {"access_key": unquote(keys[1]), "secret_key": unquote(keys[2])} if keys else {}
        self._root = address[keys.end() if keys else 0 :].strip("/")
        self._options = dict(parse_qsl(query))
        if unknown := set(self._options) - set(_OPTIONS):
            raise InputError(
                f"The lake's address has an unknown option: {', '.join(sorted(unknown))}.",
                f"It may set {', '.join(_OPTIONS)}. Give the rest as AWS settings.",
            )
        if not re.fullmatch(r"[\w.-]+(/[^/]+)*", self._root):
            raise InputError("The lake's address names no valid bucket.", "Write it as s3://BUCKET/PREFIX.")
        self.location = f"s3://{self._root}" + (f"?{urlencode(self._options, safe=':/')}" if query else "")
        self._has_answered = self._gave_up = False
        self._client: fs.S3FileSystem | None = None
        self._region = (
            self._options.get("region")
            or os.environ.get("AWS_REGION")
            or os.environ.get("AWS_DEFAULT_REGION")
            or _profile().get("region")
        )

    @property
    def _filesystem(self) -> fs.S3FileSystem:
        client = self._client = self._client or self._connect()
        return client

    def _connect(self) -> fs.S3FileSystem:
        endpoint = (
            self._options.get("endpoint_override")
            or os.environ.get("AWS_ENDPOINT_URL_S3")
            or os.environ.get("AWS_ENDPOINT_URL")
            or _profile().get("endpoint_url")
        )
        region = self._region = self._region or (
            "us-east-1" if endpoint else fs.resolve_s3_region(self._root.split("/")[0])
        )
        return fs.S3FileSystem(
            **self._keys,
            region=region,
            endpoint_override=endpoint.rstrip("/") if endpoint else None,
            scheme=self._options.get("scheme"),
            force_virtual_addressing=self._options.get("force_virtual_addressing", "").lower()
            in ("true", "1"),
            connect_timeout=4,
            request_timeout=30,
            retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
            allow_delayed_open=True,
        )

    def _patiently(self, request: Callable[[], T]) -> T:
        patient = self._has_answered and not self._gave_up
        try:
            result = self._retry(request, OUTAGE_SECONDS if patient else FIRST_CONTACT_SECONDS)
        except (RaybenchError, KeyboardInterrupt):
            # A sweep's last words, that it failed or was interrupted, must not wait all over again.
            self._gave_up = True
            raise
        self._has_answered, self._gave_up = True, False
        return result

    def _retry(self, request: Callable[[], T], patience: float) -> T:
        """Try a request until the patience runs out, or until it is refused twice.

        Each attempt has a new client, which reads keys that were renewed, and finds the bucket's own region.
        """
        started, pause, warned, refusals = time.monotonic(), 0.1, False, 0
        while True:
            try:
                return request()
            except FileNotFoundError:
                raise
            except OSError as error:
                waited = time.monotonic() - started
                refused = _REFUSALS.search(str(error))
                refusals += bool(refused)
                if refusals > 1 or (waited > patience and not refused):
                    raise self._failure(error, refused=bool(refused)) from None
                self._client = None
                if _WRONG_REGION.search(str(error)):
                    self._region = None
                if waited > FIRST_CONTACT_SECONDS and not (warned or refused):
                    log.warning("The lake %s does not answer. Trying for %.0f s.", self.location, patience)
                    warned = True
                time.sleep(pause)
                pause = min(2 * pause, 2.0)

    def _failure(self, error: OSError, *, refused: bool) -> RaybenchError:
        reason = re.sub(r"^When .*?: (?=AWS Error)", "", str(error)).strip()
        if refused:
            role = _ROLE_FIX.format(_profile_name()) if "role_arn" in _profile() else ""
            return InputError(
                f"The lake {self.location} refused a request: {reason}", f"{role} {_SETTINGS_FIX}".strip()
            )
        cause = f"The lake {self.location} does not answer: {reason}"
        if self._has_answered:
            return RaybenchError(cause, "Run the same command again once it is back. What it holds is safe.")
        return InputError(cause, _SETTINGS_FIX)

    def entries(self, folder: str) -> list[StoredFile]:
        selector = fs.FileSelector(f"{self._root}/{folder}", allow_not_found=True, recursive=True)
        return [
            StoredFile(info.path[len(self._root) + 1 :], info.size, info.mtime_ns)
            for info in self._patiently(lambda: self._filesystem.get_file_info(selector))
            if info.is_file
        ]

    def open(self, path: str) -> IO[bytes]:
        copy = tempfile.TemporaryFile()  # noqa: SIM115

        def download() -> None:
            copy.seek(0)
            with self._filesystem.open_input_file(f"{self._root}/{path}") as remote:
                while chunk := remote.read(32 << 20):
                    copy.write(chunk)

        try:
            self._patiently(download)
        except BaseException:
            copy.close()
            raise
        copy.seek(0)
        return copy

    def draft(self, folder: str) -> Path:
        return Path(tempfile.gettempdir(), f"raybench-{uuid.uuid4().hex}{UNFINISHED}")

    def publish(self, draft: Path, path: str) -> None:
        # Not `fs.copy_files`, which reports success when the upload fails as the stream closes.
        def upload() -> None:
            with pa.memory_map(str(draft)) as local:
                content = local.read_buffer()
                with self._filesystem.open_output_stream(f"{self._root}/{path}", compression=None) as remote:
                    remote.write(content)

        # Off the main thread, where Ctrl-C would close a half-written stream and so publish it.
        with ThreadPoolExecutor(1) as thread:
            self._patiently(lambda: thread.submit(upload).result())

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._patiently(lambda: self._filesystem.delete_file(f"{self._root}/{path}"))

    def check_writable(self) -> None:
        # Left in place: a sweep's keys need no right to delete.
        with self.writing("") as draft:
            draft.write_bytes(b"raybench")
            self.publish(draft, ".writable")


def _profile_name() -> str:
    return os.environ.get("AWS_PROFILE", "default")


def _profile() -> dict[str, str]:
    """The chosen profile in the AWS config file."""
    name = _profile_name()
    section = name if name == "default" else f"profile {name}"
    config = configparser.RawConfigParser(strict=False)
    with suppress(configparser.Error, UnicodeDecodeError):
        config.read(os.path.expanduser(os.environ.get("AWS_CONFIG_FILE", "~/.aws/config")))
    return dict(config[section]) if config.has_section(section) else {}
