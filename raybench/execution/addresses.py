"""Reading a cluster's address, and seeing that something answers there. Ray takes 14 minutes to say no."""

import socket
from urllib.parse import urlsplit

from raybench.errors import InputError, RaybenchError

SECONDS_TO_CONNECT = 5
FORMS = "Give the head's HOST:PORT on a node of the cluster, or http://HOST:8265 from anywhere else."
WRONG_TOKEN = (
    "Set RAY_AUTH_TOKEN, or RAY_AUTH_TOKEN_PATH, to the token that the head was started with. "
    "Ray also reads ~/.ray/auth_token."
)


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
