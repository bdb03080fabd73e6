"""Reads a cluster's address, and sees that something answers there. Ray takes 14 minutes to say no."""

import os
import socket
from pathlib import Path
from urllib.parse import urlsplit

from raybench.errors import InputError, RaybenchError

SECONDS_TO_CONNECT = 5
FORMS = "Give the head's HOST:PORT on a node of the cluster, or http://HOST:8265 from anywhere else."
WRONG_TOKEN = (
    "Set RAY_AUTH_TOKEN, or RAY_AUTH_TOKEN_PATH, to the token that the head was started with. "
    "Ray also reads ~/.ray/auth_token. For a cluster without authentication, set RAY_AUTH_MODE=disabled."
)


def find_token() -> str | None:
    """The cluster's token, from where Ray itself looks for it."""
    mode = os.environ.get("RAY_AUTH_MODE", "").lower()
    if mode == "disabled":
        return None
    token = os.environ.get("RAY_AUTH_TOKEN", "").strip()
    named = os.environ.get("RAY_AUTH_TOKEN_PATH")
    file = Path(named or "~/.ray/auth_token").expanduser()
    if not token and (named or file.is_file()):
        try:
            token = file.read_text(encoding="utf-8-sig", errors="replace").strip()
        except OSError as error:
            raise InputError(
                f"The token file {file} cannot be read: {error.strerror}.", WRONG_TOKEN
            ) from None
    if not (token.isascii() and token.isprintable()):
        raise InputError("The cluster's token is not one line of plain text.", WRONG_TOKEN)
    if not token and mode == "token":
        raise InputError("RAY_AUTH_MODE is token, but no token was found.", WRONG_TOKEN)
    return token or None


def is_jobs_api(address: str | None) -> bool:
    return address is not None and address.startswith(("http://", "https://"))


def host_and_port(address: str) -> tuple[str, int]:
    if "://" in address and not is_jobs_api(address):
        raise InputError(f"raybench cannot use a {address.partition('://')[0]}:// address.", FORMS)
    try:
        url = urlsplit(address if is_jobs_api(address) else f"//{address}")
        port = url.port or {"http": 80, "https": 443}.get(url.scheme)
        if url.username or url.password:
            raise InputError("The cluster's address holds a user name or a password.", WRONG_TOKEN)
        if url.hostname and port:
            return url.hostname, port
    except ValueError:
        pass
    raise InputError(f"{address} is not the address of a Ray cluster.", FORMS)


def why_unreachable(address: str) -> str | None:
    try:
        socket.create_connection(host_and_port(address), SECONDS_TO_CONNECT).close()
    except (OSError, UnicodeError) as error:
        return getattr(error, "strerror", None) or str(error)
    return None


def require_answer(address: str) -> None:
    if reason := why_unreachable(address):
        raise RaybenchError(
            f"Nothing answers at {address}: {reason}.",
            "Check the address, and that the Ray head is running: `ray status` on the head says so.",
        )
