"""The client's calls about uploads."""

import hashlib
import json
import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tqdm.auto import tqdm

from . import files
from .archives import ArchiveContents, is_archive, is_shard
from .endpoint import StrPath
from .errors import Error
from .messages import Upload
from .replies import decode
from .transport import PIECE_BYTES, Transport, messages_in
from .upload_listing import HASH_OF_NOTHING, Contents, Listed, Meter, Piece, changed, pages_of
from .upload_selection import Selection, local_path

RESTART_SECONDS = 30
# Two rounds of sending are usual: the pages, and then the files.
MOST_ROUNDS = 8
BYTES_PER_REQUEST = 64 << 20


class UploadCalls:
    _transport: Transport

    def upload(
        self, data: Any, *, unpack: bool | None = None, hidden_links: bool = False, progress: bool = True
    ) -> str:
        """Sends a file, a folder or an archive, but only what the daemon lacks of it. Returns its upload://NAME.

        A zip or a tar is sent as its unpacked folder, unless it is a WebDataset shard; `unpack` decides instead. Hidden
        files are left out, and a link to one is refused without `hidden_links`.

        A data set or a dict of arrays is sent as NAME.npy files. The items of a pair are named x and y.
        """
        if isinstance(data, str | os.PathLike):
            if not os.fspath(data):
                raise ValueError("the path is empty")
            sender = Sender(self._transport, unpack, hidden_links, progress)
            return sender.send_path(local_path(os.getcwd(), os.fspath(data)))
        from .batches import Data

        with ExitStack() as stack:
            arrays = Data(data, "`data`")
            return self._upload_files(arrays.files(arrays.plain_names(), stack))

    def upload_model(self, path: StrPath) -> str:
        """Sends an ONNX file that holds all of its weights, and returns what to give as `model.onnx`."""
        files.check_upload(Path(path), files.MAX_MODEL_GIB)
        body = files.pieces_of(Path(path))
        return str(self._transport.call("POST", "models", body=body, content_type="application/octet-stream")["uri"])

    def uploads(self, *, owner: str | None = None) -> list[Upload]:
        """The uploads, finished or not, newest first. One that several owners have sent is listed for each."""
        pages = self._transport.pages("uploads", {"owner": owner})
        found = [decode(Upload, upload) for page in pages for upload in page["uploads"]]
        return sorted(found, key=lambda upload: upload.create_time.timestamp() if upload.create_time else 0)[::-1]

    def delete_upload(self, upload: Upload | str, *, owner: str | None = None) -> None:
        """Removes an upload that no stored job names. Only an admin can remove that of another `owner`."""
        uri, owner = (upload.uri, owner or upload.owner) if isinstance(upload, Upload) else (upload, owner)
        name = uri.removeprefix("upload://").partition("/")[0]
        self._transport.call("DELETE", f"uploads/{quote(name, safe='')}", {"owner": owner})

    def _upload_files(self, pieces: Mapping[str, Iterable[bytes]]) -> str:
        boundary = secrets.token_hex(16)
        body, content_type = files.form_of(pieces, boundary), f"multipart/form-data; boundary={boundary}"
        query = {"source": "arrays"}
        return str(self._transport.call("POST", "uploads", query, body=body, content_type=content_type)["uri"])


class Sender:
    """Makes uploads, and sends only what the daemon lacks. It outlasts a restart of the daemon."""

    def __init__(
        self, transport: Transport, unpack: bool | None = None, hidden_links: bool = False, progress: bool = True
    ) -> None:
        self._transport, self._unpack, self._hidden_links, self._progress = transport, unpack, hidden_links, progress

    def new_selection(self) -> Selection:
        return Selection(self._hidden_links)

    def unpacks(self, path: str) -> bool:
        if self._unpack is None:
            return os.path.isfile(path) and is_archive(path) and not is_shard(path)
        if self._unpack and not os.path.isfile(path):
            raise ValueError(f"`unpack` is for an archive, and {path} is none")
        return self._unpack

    def send_path(self, path: str) -> str:
        """The URI of a file that is sent as it is ends in its name."""
        if self.unpacks(path):
            return self.send_archive(path)[0]
        selection = self.new_selection()
        selection.add_named(path)
        return self.send(selection.contents, os.path.basename(path)) + selection.suffix_of(path)

    def send_archive(self, path: str) -> tuple[str, str]:
        """Returns its URI and its `dropped_folder`."""
        dropped_folder = ""

        def hash_files(meter: Meter) -> Contents:
            nonlocal dropped_folder
            contents = ArchiveContents(path, meter)
            dropped_folder = contents.dropped_folder
            return contents

        return self.send(hash_files, os.path.basename(path)), dropped_folder

    def send(self, hash_files: Callable[[Meter], Contents], source: str) -> str:
        # Hashing may take minutes, so first learn whether the daemon takes uploads, by a page that nobody has.
        self._ask({"pages": [HASH_OF_NOTHING]})
        with self._meter(f"reading {source!a}") as meter:
            contents = hash_files(meter)
        pages = {hashlib.sha256(page).hexdigest(): page for page in pages_of(contents.files)}
        request = {"pages": list(pages), "source": os.fsencode(source)[:255].decode(errors="ignore")}
        patient_until = None
        for _ in range(MOST_ROUNDS):
            while True:
                try:
                    uri, wanted = self._ask(request)
                    patient_until = None
                    if uri:
                        return uri
                    self._send_wanted(wanted, pages, contents, source)
                    break
                except Error as error:
                    patient_until = patient_until or time.monotonic() + RESTART_SECONDS
                    if error.status != "UNAVAILABLE" or time.monotonic() > patient_until:
                        raise
                time.sleep(0.2)
        raise Error("FAILED_PRECONDITION", f"the daemon still lacks files after {MOST_ROUNDS} tries")

    def _ask(self, request: Mapping[str, object]) -> tuple[str | None, dict[str, int]]:
        """The upload's URI if it is finished, and else the offset from which each blob is missing."""
        uri = None
        wanted: dict[str, int] = {}
        for answer in messages_in(self._transport.stream("POST", "uploads:create", body=json.dumps(request).encode())):
            wanted |= {blob["sha256"]: int(blob["offset"]) for blob in answer["missing"]}
            uri = answer.get("upload", {}).get("uri")
        return uri, wanted

    def _send_wanted(self, wanted: dict[str, int], pages: Mapping[str, bytes], contents: Contents, source: str) -> None:
        if missing := [Piece(Listed(b"", name, len(page)), 0, page) for name, page in pages.items() if name in wanted]:
            self._send_pieces(iter(missing))
            return
        by_hash = {file.sha256: file for file in contents.files if file.sha256 in wanted}
        total = sum(file.size - wanted[name] for name, file in by_hash.items())
        with self._meter(f"sending {source!a}") as meter:

            def metered() -> Iterator[Piece]:
                done = 0
                for piece in contents.read(dict(wanted)):
                    yield piece
                    meter(done := done + len(piece.data), total)

            # One that was resumed may have had a bad start, and is sent whole in the next round.
            for name in self._send_pieces(metered()):
                if wanted[name] == 0:
                    raise changed(contents.place_of(by_hash[name]))

    def _send_pieces(self, pieces: Iterator[Piece]) -> list[str]:
        """Returns the blobs that turned out to have another hash."""
        boundary = secrets.token_hex(16)
        mismatched = []
        for first in pieces:
            body, content_type = _form_of(chain([first], pieces), boundary), f"multipart/form-data; boundary={boundary}"
            mismatched += self._transport.call("POST", "blobs", body=body, content_type=content_type)["mismatched"]
        return mismatched

    @contextmanager
    def _meter(self, action: str) -> Iterator[Meter]:
        is_hidden = None if self._progress else True  # With None, tqdm shows it on a terminal and in a notebook.
        with tqdm(desc=action, unit="B", unit_scale=True, unit_divisor=1024, leave=False, disable=is_hidden) as bar:

            def update(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n)

            yield update


def _form_of(pieces: Iterator[Piece], boundary: str) -> Iterator[bytes]:
    """A multipart/form-data body with as many of the pieces as one request takes. Small files share a write."""
    pending = bytearray()
    size = 0
    for file, offset, data in pieces:
        name = f"{file.sha256}-{file.size}-{offset}"
        pending += f'--{boundary}\r\nContent-Disposition: form-data; name="file"; filename="{name}"\r\n\r\n'.encode()
        pending += data + b"\r\n"
        if len(pending) >= PIECE_BYTES:
            yield bytes(pending)
            size += len(pending)
            pending.clear()
        if size >= BYTES_PER_REQUEST:
            break
    yield bytes(pending) + f"--{boundary}--\r\n".encode()
