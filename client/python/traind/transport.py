"""REST calls, made directly and never through a proxy."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlencode

from .endpoint import Endpoint
from .errors import Error

CONNECT_SECONDS = 10
PIECE_BYTES = 1 << 20


class Transport:
    """Each call looks for the daemon and opens a connection of its own. So threads can share one transport, and it
    outlasts a restart on another port."""

    def __init__(self, find_endpoint: Callable[[], Endpoint]) -> None:
        self._find_endpoint = find_endpoint

    def call(self, method: str, path: str, query: Mapping[str, object] | None = None, **options: Any) -> Any:
        return json.loads(b"".join(self.stream(method, path, query, **options)))

    def pages(self, path: str, query: Mapping[str, object]) -> Iterator[dict[str, Any]]:
        token = query.get("page_token")
        while token != "":
            page = self.call("GET", path, {**query, "page_token": token})
            token = page["next_page_token"]
            yield page

    def stream(
        self,
        method: str,
        path: str,
        query: Mapping[str, object] | None = None,
        *,
        body: bytes | Iterable[bytes] | None = None,
        content_type: str = "application/json",
        accept: str = "*/*",
        deadline: float | None = None,
    ) -> Iterator[bytes]:
        """The reply's bytes as they come. Past `deadline`, a time.monotonic(), it raises TimeoutError."""
        endpoint = self._find_endpoint()
        given = {name: "true" if value is True else value for name, value in (query or {}).items() if _is_set(value)}
        target = f"{endpoint.prefix}/v1/{path}?{urlencode(given, doseq=True)}".removesuffix("?")
        headers = {"Authorization": f"Bearer {endpoint.token}", "Content-Type": content_type, "Accept": accept}
        with closing(_connect(endpoint)) as connection:
            socket = connection.sock
            socket.settimeout(_seconds_until(deadline))
            try:
                with suppress(ConnectionError):  # A refusal may come before the body is sent.
                    connection.request(method, target, body, headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise _error_in(response, endpoint)
                    while not response.isclosed():
                        socket.settimeout(_seconds_until(deadline))
                        if not (piece := response.read1(PIECE_BYTES)):
                            break
                        yield piece
                    if response.length:
                        raise HTTPException("the reply stops short")
            except (ConnectionError, HTTPException) as cause:
                raise Error("UNAVAILABLE", f"lost the daemon at {endpoint.address}: {cause}") from cause


def lines_in(pieces: Iterable[bytes]) -> Iterator[bytes]:
    pending = bytearray()
    for piece in pieces:
        *ends, rest = piece.split(b"\n")
        for end in ends:
            yield bytes(pending + end)
            pending.clear()
        pending += rest
    if pending:
        yield bytes(pending)


def messages_in(pieces: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """The messages of a stream of JSON lines. If it fails midway, its last line is raised."""
    for message in map(json.loads, lines_in(pieces)):
        if "error" in message:
            raise Error(message["error"]["status"], message["error"]["message"])
        yield message


def _is_set(value: object) -> bool:
    return value is not None and value is not False


def _seconds_until(deadline: float | None) -> float | None:
    if deadline is None:
        return None
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError("timed out")
    return left


def _connect(endpoint: Endpoint) -> HTTPConnection:
    connection = (
        HTTPSConnection(endpoint.address, timeout=CONNECT_SECONDS, context=endpoint.tls)
        if endpoint.tls
        else HTTPConnection(endpoint.address, timeout=CONNECT_SECONDS)
    )
    try:
        connection.connect()
    except OSError as cause:
        connection.close()
        raise Error("UNAVAILABLE", f"no daemon answers at {endpoint.address}: {cause}") from cause
    return connection


def _error_in(response: HTTPResponse, endpoint: Endpoint) -> Error:
    try:
        error = json.load(response)["error"]
        return Error(error["status"], error["message"])
    except (ValueError, KeyError, TypeError):
        return Error(
            "UNAVAILABLE", f"{endpoint.address} answers {response.status} {response.reason}, and not as traind"
        )
