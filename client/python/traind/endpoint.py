"""Finds the daemon and its token."""

import fcntl
import json
import os
import socket
import ssl
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from .errors import Error

StrPath = str | os.PathLike[str]

START_SECONDS = 30


@dataclass(frozen=True)
class Endpoint:
    address: str  # The HTTP port's HOST:PORT.
    tls: ssl.SSLContext | None
    token: str = field(repr=False)
    prefix: str = ""  # Where a reverse proxy puts the daemon.


def find_endpoint(url: str | None, token: str | None, state_dir: StrPath | None, tls_ca: StrPath | None) -> Endpoint:
    state = Path(state_dir) if state_dir else _default_state_directory()
    given_token = token or os.environ.get("TRAIND_TOKEN")
    token = (given_token or _stored_token(state)).strip()
    if not (token.isascii() and token.isprintable()):
        raise ValueError("the token has a character that is not printable ASCII")
    tls_ca = tls_ca or os.environ.get("TRAIND_TLS_CA")

    url = url or os.environ.get("TRAIND_URL")
    if url and not tls_ca and (daemon := _announcement(state)) and url == _url_from_elsewhere(daemon):
        return Endpoint(urlsplit(url).netloc, _trust_only(daemon["certificate"]), token)
    if not url:
        grpc = os.environ.get("TRAIND_ADDRESS")
        daemon = _local_daemon(state)
        if daemon and (not grpc or grpc == daemon["grpc"]):
            return Endpoint(daemon["http"], _trust_only(daemon["certificate"]), token)
        if not grpc and (state_dir or not given_token):
            raise Error("UNAVAILABLE", _why_no_daemon(state))
        url = _default_port_beside(grpc or "127.0.0.1:7070")

    parts = urlsplit(url if "://" in url else f"{'https' if tls_ca else 'http'}://{url}")
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError(f"{url!r} is not a daemon's URL, such as http://127.0.0.1:7071")
    tls = ssl.create_default_context(cafile=tls_ca) if parts.scheme == "https" else None
    return Endpoint(parts.netloc, tls, token, parts.path.rstrip("/"))


def _default_state_directory() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "traind"


def _stored_token(state: Path) -> str:
    with suppress(FileNotFoundError):
        return (state / "token").read_text()
    return ""


def _is_held(state: Path) -> bool:
    try:
        with (state / "lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def _announcement(state: Path) -> dict[str, Any] | None:
    """A killed daemon leaves its own behind. Older daemons name no host."""
    with suppress(OSError):
        daemon: dict[str, Any] = json.loads((state / "daemon.json").read_text())
        return daemon | {"is_here": daemon.get("host") in (None, socket.gethostname())}
    return None


def _local_daemon(state: Path) -> dict[str, Any] | None:
    """What this machine's daemon announces, once it listens. One that a trainctl started for itself does not count."""
    deadline = time.monotonic() + START_SECONDS
    while _is_held(state) and time.monotonic() < deadline:
        if daemon := _announcement(state):
            return daemon if daemon["is_here"] and not daemon["private"] else None
        time.sleep(0.02)
    return None


def _url_from_elsewhere(daemon: dict[str, Any]) -> str | None:
    """Where this machine reaches a daemon that runs on another, if it can."""
    host, _, port = daemon["http"].rpartition(":")
    if daemon["is_here"] or host.startswith("127.") or host in ("[::1]", "localhost"):
        return None
    scheme = "https" if daemon["certificate"] else "http"
    return f"{scheme}://{daemon['host'] if host in ('0.0.0.0', '[::]') else host}:{port}"


def _why_no_daemon(state: Path) -> str:
    daemon = _announcement(state)
    if not daemon or daemon["is_here"]:
        return f"no daemon is running on {state}. Start one with `traind`, or give its URL"
    url = _url_from_elsewhere(daemon)
    way = f"Reach it with the URL {url}" if url else "Run this there, or give a daemon's URL"
    return (
        f"{state} is in use by a daemon on {daemon['host']}, and this is {socket.gethostname()}. {way}. "
        "If none runs there, start one with `traind`"
    )


def _trust_only(certificate: str) -> ssl.SSLContext | None:
    """Accepts this certificate, whatever it is for and whoever issued it."""
    if not certificate:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=certificate)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.check_hostname = False
    return context


def _default_port_beside(grpc: str) -> str:
    host, _, port = grpc.rpartition(":")
    if port != "7070":
        raise Error("UNAVAILABLE", f"$TRAIND_ADDRESS is the gRPC port {grpc}; set $TRAIND_URL to that daemon's --http")
    return f"{host}:7071"
