"""Runs a module on a cluster's head from outside, through Ray's Jobs API.

The only way back is the job's log, so the module answers in marked lines of JSON.
"""

import base64
import hashlib
import io
import json
import os
import signal
import sys
import time
import uuid
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import suppress
from http.client import HTTPException
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from raybench.builtin_files import PACKAGE
from raybench.errors import InputError, RaybenchError
from raybench.execution.ray.addresses import FORMS, WRONG_TOKEN, find_token, require_answer
from raybench.execution.ray.compat import JOB_CONFIG

PAYLOAD = "payload"
LARGEST_UPLOAD = 100 << 20
"""Ray's own limit."""
SECONDS_WITHOUT_HEAD = 30
ENDED = ("SUCCEEDED", "FAILED", "STOPPED")


class _Api:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._token = find_token()

    def call(self, method: str, path: str, body: bytes | None = None, seconds: float = 20) -> Any:
        request = Request(f"{self.url}/api/{path}", body, method=method)
        if self._token:
            request.add_unredirected_header("Authorization", f"Bearer {self._token}")
        try:
            # Never through a proxy, which would see the token.
            with build_opener(ProxyHandler({})).open(request, timeout=seconds) as response:
                return json.loads(response.read() or b"null")
        except HTTPError as error:
            if error.code in (401, 403):
                raise RaybenchError(f"The cluster at {self.url} refused the token.", WRONG_TOKEN) from None
            reason = error.read().decode(errors="replace").strip().rpartition("\n")[2][:300]
            raise ConnectionError(f"{error.code} {reason}") from None
        except (HTTPException, ValueError) as error:
            raise ConnectionError(f"an answer that is not Ray's ({type(error).__name__})") from None

    def check_version(self) -> None:
        try:
            theirs = self.call("GET", "version", seconds=8)["ray_version"]
        except (OSError, KeyError, TypeError):
            raise RaybenchError(f"Something listens at {self.url}, but not Ray's Jobs API.", FORMS) from None
        if theirs.split(".")[:2] != (ours := version("ray")).split(".")[:2]:
            raise RaybenchError(
                f"Version mismatch: the cluster runs Ray {theirs}, and this machine has {ours}.",
                f"Install ray[default,tune]=={ours} on the cluster.",
            )


def run_on_head(
    url: str, module: str, payload: bytes, files: Mapping[str, Path]
) -> Generator[Any, None, None]:
    """Run `module`, which must call `serve`, in a folder that holds `files`. Yields all that it tells.

    Closing the iterator early stops the job. A job whose client dies goes on.
    """
    require_answer(url)
    api = _Api(url)
    api.check_version()
    archive = _archive(payload, files)
    package = f"_ray_pkg_{hashlib.sha256(archive).hexdigest()[:32]}.zip"
    job = f"raybench-{uuid.uuid4().hex[:12]}"
    submission = {
        "submission_id": job,
        "entrypoint": f"exec python -m {module} {job}",
        "runtime_env": {"working_dir": f"gcs://{package}"},
    }
    ended = False
    try:
        api.call("PUT", f"packages/gcs/{package}", archive, seconds=600)
        api.call("POST", "jobs/", json.dumps(submission).encode(), seconds=120)
        yield from _follow(api, job)
        ended = True
    except OSError as error:
        raise RaybenchError(
            f"The cluster at {api.url} did not take the job: {error}.", "See the head's dashboard log."
        ) from None
    finally:
        if not ended:
            with suppress(OSError, RaybenchError):
                api.call("POST", f"jobs/{job}/stop", b"", seconds=3)


def _archive(payload: bytes, files: Mapping[str, Path]) -> bytes:
    sources = {f"raybench/{path.relative_to(PACKAGE).as_posix()}": path for path in PACKAGE.rglob("*")}
    sources = {name: path for name, path in sources.items() if path.is_file() and path.suffix != ".pyc"}
    if (size := sum(path.stat().st_size for path in files.values())) > LARGEST_UPLOAD - (5 << 20):
        raise InputError(
            f"The data files hold {size >> 20} MB, and Ray's Jobs API takes under {LARGEST_UPLOAD >> 20} MB.",
            "List them by their absolute path on shared storage, or run the command on the head.",
        )
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        archive.writestr(PAYLOAD, payload)
        for name, path in {**sources, **files}.items():
            archive.write(path, name)
    return buffer.getvalue()


def _follow(api: _Api, job: str) -> Iterator[Any]:
    read, last_words = 0, ""
    silent_since: float | None = None
    while True:
        try:
            state = api.call("GET", f"jobs/{job}")
            log = api.call("GET", f"jobs/{job}/logs")["logs"]
        except OSError as error:
            # Counting from the first failure keeps a pause of this machine from being taken for silence.
            silent_since = silent_since or time.monotonic()
            if time.monotonic() - silent_since > SECONDS_WITHOUT_HEAD:
                raise RaybenchError(
                    f"Lost the cluster at {api.url}: {error}. The job {job} may still be running there.",
                    "Once the head answers, run the same command again: it resumes from the lake.",
                ) from None
            time.sleep(1)
            continue
        silent_since, whole = None, max(read, log.rfind("\n") + 1)
        for line in log[read:whole].split("\n"):
            if not line.startswith(f"{job}:"):
                last_words = line or last_words
                continue
            kind, value = json.loads(zlib.decompress(base64.b64decode(line.partition(":")[2])))
            if kind == "printed":
                sys.stderr.write(value)
            elif kind == "told":
                yield value
            elif kind == "error":
                raise (InputError if value[0] == InputError.exit_code else RaybenchError)(*value[1:])
            else:
                return
        read = whole
        if state["status"] in ENDED:
            reason = last_words if state["status"] == "FAILED" and last_words else state["message"]
            raise RaybenchError(
                f"The job {job} ended on the head before the sweep did: {reason}",
                "The head needs raybench's dependencies. The same command again resumes from the lake.",
            )
        # Each request returns the whole log.
        time.sleep(min(10, 0.5 + len(log) / 1e6))


def serve(work: Callable[[bytes, Callable[[Any], None]], None]) -> None:
    """The head's side: call `work(payload, tell)`, where `tell` takes any JSON value to the client."""

    def send(kind: str, value: Any) -> None:
        packed = base64.b64encode(zlib.compress(json.dumps([kind, value]).encode())).decode()
        sys.stdout.write(f"\n{sys.argv[1]}:{packed}\n")
        sys.stdout.flush()

    class Forwarded(io.TextIOBase):
        def write(self, text: str) -> int:
            send("printed", text)
            return len(text)

    # Otherwise every node would download the job's folder.
    os.environ.pop(JOB_CONFIG, None)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stderr = Forwarded()
    try:
        work(Path(PAYLOAD).read_bytes(), lambda value: send("told", value))
        send("finished", None)
    except RaybenchError as error:
        send("error", [error.exit_code, error.cause, error.fix])
        raise SystemExit(error.exit_code) from None
    finally:
        sys.stderr = sys.__stderr__
