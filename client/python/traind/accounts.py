"""The client's calls about tokens and events."""

from collections.abc import Iterator
from typing import Literal
from urllib.parse import quote

from .messages import Event, Identity, Job, Token
from .replies import decode
from .transport import Transport


class AccountCalls:
    _transport: Transport

    def whoami(self) -> Identity:
        """The name and the role of the client's token."""
        return decode(Identity, self._transport.call("GET", "whoami"))

    def create_token(self, name: str, *, role: Literal["viewer", "member", "admin"] = "member") -> Token:
        """Makes a named token, for an admin. Only this reply has the secret, in `token`."""
        return decode(Token, self._transport.call("POST", "tokens", {"name": name, "role": role}))

    def tokens(self) -> list[Token]:
        """The named tokens, revoked ones included, for an admin."""
        return decode(list[Token], self._transport.call("GET", "tokens")["tokens"])

    def revoke_token(self, name: str) -> Token:
        """Makes a token useless at once and ends its open calls, for an admin. Its jobs go on."""
        return decode(Token, self._transport.call("POST", f"tokens/{quote(name, safe='')}:revoke"))

    def events(self, job: Job | str | None = None, *, actor: str | None = None) -> Iterator[Event]:
        """Who did what and who was refused, newest first. Only an admin sees more than their own calls and jobs."""
        query = {"job": job.id if isinstance(job, Job) else job, "actor": actor}
        for page in self._transport.pages("events", query):
            yield from decode(list[Event], page["events"])
