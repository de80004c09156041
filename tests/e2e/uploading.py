"""What the tests of uploads share."""

import os
import socket
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import traind
from harness import TIMEOUT


def place_of(daemon, uri):
    return daemon.ctl.state / "uploads" / uri.removeprefix("upload://")


def files_in(folder):
    """Each file's bytes by its path. An empty folder has none."""
    paths = [path for path in folder.rglob("*") if path.is_file() or not any(path.iterdir())]
    return {str(path.relative_to(folder)): path.read_bytes() if path.is_file() else b"" for path in paths}


def stored_files(daemon):
    tops = [daemon.ctl.state / "uploads", *daemon.ctl.state.glob("staging/call.*")]
    return {Path(folder, name) for top in tops for folder, _, names in os.walk(top) for name in names}


def printed_uri(process):
    """Raises what the Python client would."""
    stdout, stderr = process.communicate(timeout=TIMEOUT)
    if process.returncode != 0:
        assert stdout == ""
        raise ValueError(stderr)
    return stdout.removesuffix("\n")


def uploaders(daemon):
    """trainctl and the Python client, as functions from a path to its URI."""

    def by_trainctl(path):
        with daemon.ctl.start("upload", path) as process:
            return printed_uri(process)

    return by_trainctl, traind.Client(state_dir=daemon.ctl.state).upload


class Wire:
    """A relay on loopback between a client and its daemon, which counts the bytes of both directions."""

    def __init__(self, daemon, sender):
        self.count = 0
        self._daemon, self._is_grpc = daemon, sender == "trainctl"
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._token = (daemon.ctl.state / "token").read_text().strip()
        self._lock = threading.Lock()
        self._trigger = None
        self.start = partial(daemon.ctl.start, env={"TRAIND_ADDRESS": self._address, "TRAIND_TOKEN": self._token})

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def upload(self, path):
        if not self._is_grpc:
            return traind.Client(f"http://{self._address}", token=self._token).upload(path)
        with self.start("upload", path) as process:
            return printed_uri(process)

    def after(self, count, action):
        """Holds everything up while `action` runs, once so many bytes have passed."""
        self._trigger = lambda _: self.count > count, action

    def upon(self, text, action):
        """Likewise, before the first piece that has this text."""
        self._trigger = lambda piece: text in piece, action

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, near):
        with self._lock:
            port = int((self._daemon.grpc if self._is_grpc else self._daemon.http).rpartition(":")[2])
        with suppress(OSError), near, socket.create_connection(("127.0.0.1", port)) as far:
            back = threading.Thread(target=self._relay, args=(far, near), daemon=True)
            back.start()
            self._relay(near, far)
            back.join()

    def _relay(self, source, target):
        with suppress(OSError):
            while piece := source.recv(1 << 16):
                with self._lock:
                    if self._trigger and self._trigger[0](piece):
                        (_, action), self._trigger = self._trigger, None
                        action()
                    self.count += len(piece)
                target.sendall(piece)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
