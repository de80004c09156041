"""A daemon that several people share."""

import traind
from harness import Trainctl
from transports import Grpc, Rest


class Team:
    """`team["ada"]` is a Python client with that name's token. A name that is new becomes a member."""

    def __init__(self, daemon):
        self.daemon = daemon
        self.folder = daemon.ctl.folder
        self.tokens = {"admin": (daemon.ctl.state / "token").read_text().strip()}
        self.grpc, self.rest = Grpc(daemon.grpc), Rest(daemon)

    def add(self, name, role="member"):
        self.tokens[name] = self["admin"].create_token(name, role=role).token
        return self.tokens[name]

    def token(self, name):
        return self.tokens.get(name) or self.add(name)

    def __getitem__(self, name):
        return traind.Client(f"http://{self.daemon.http}", token=self.token(name))

    def trainctl(self, name, *arguments, **options):
        """As on another machine, without the daemon's state directory."""
        env = {"TRAIND_ADDRESS": self.daemon.grpc, "TRAIND_TOKEN": self.token(name)}
        return Trainctl(self.folder, state=self.folder / "elsewhere")(*arguments, env=env, **options)

    def paused_job(self, name, spec):
        return self[name].pause(self[name].submit(spec | {"epochs": 100_000})).id
