"""The listing of an upload, as CreateUploadRequest describes it. trainctl makes the same one."""

import hashlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from .files import MAX_DATA_GIB

MAX_FILES = 4_000_000
MAX_PAGE_BYTES = 1 << 20
MAX_PATH_BYTES = 1024
MAX_NAME_BYTES = 255
MAX_DEPTH = 32
HASH_OF_NOTHING = hashlib.sha256().hexdigest()

# Hears how many of how many bytes have been dealt with.
Meter = Callable[[int, int], None]


class Listed(NamedTuple):
    """A file, or an empty folder, whose path ends in a slash."""

    path: bytes
    sha256: str = HASH_OF_NOTHING
    size: int = 0


class Piece(NamedTuple):
    file: Listed
    offset: int
    data: bytes


class Contents(Protocol):
    """The files of one upload, which have been hashed and checked, and are sorted by path."""

    files: list[Listed]

    def read(self, wanted: dict[str, int]) -> Iterator[Piece]:
        """Each wanted blob once, from its offset, in one piece or more. It empties `wanted`."""

    def place_of(self, file: Listed) -> str:
        """Names the file on this machine."""


def is_hidden(name: str) -> bool:
    """No format reads these, and they may hold secrets."""
    return name.startswith(".") or name == "__MACOSX"


def changed(place: str) -> ValueError:
    return ValueError(f"{place} changed while it was being sent; try again, which goes on from here")


def check_size(files: int, size: int) -> None:
    if files > MAX_FILES or size > MAX_DATA_GIB << 30:
        raise ValueError(
            f"an upload has at most {MAX_FILES} files, as many folders, and {MAX_DATA_GIB} GiB; put the data under a "
            "data root or in a bucket"
        )


def check_path(path: bytes) -> None:
    names = path.split(b"/")
    if len(path) > MAX_PATH_BYTES or max(map(len, names)) > MAX_NAME_BYTES or len(names) > MAX_DEPTH + 1:
        raise ValueError(
            f"{_shown(path)} is too long a path; it may have {MAX_PATH_BYTES} bytes and {MAX_DEPTH} folders, and each "
            f"name {MAX_NAME_BYTES} bytes"
        )


def settled(files: list[Listed]) -> list[Listed]:
    """Sorted, and without the folders that are not empty. Refuses what no folder can hold."""
    files.sort()
    kept: list[Listed] = []
    prefixes: list[bytes] = []
    for index, file in enumerate(files):
        path = file.path
        if path.endswith(b"/") and index + 1 < len(files) and files[index + 1].path.startswith(path):
            continue
        while prefixes and not path.startswith(prefixes[-1]):
            prefixes.pop()
        if prefixes and path == prefixes[-1]:
            raise ValueError(f"{_shown(path)} is there twice")
        if prefixes and path.startswith(prefixes[-1] + b"/"):
            raise ValueError(f"{_shown(prefixes[-1])} is both a file and a folder")
        prefixes.append(path)
        kept.append(file)
    if all(file.path.endswith(b"/") for file in kept):
        raise ValueError("the upload has no files")
    return kept


def pages_of(files: list[Listed]) -> list[bytes]:
    """Cut at places that depend on the paths there, so that a change alters few pages."""
    mask = (1 << len(files).bit_length() // 2) - 1
    pages: list[bytearray] = []
    is_open = False
    for file in files:
        entry = b"%b %d %b\0" % (file.sha256.encode(), file.size, file.path)
        if not is_open or len(pages[-1]) + len(entry) > MAX_PAGE_BYTES:
            pages.append(bytearray())
        pages[-1] += entry
        is_open = int.from_bytes(hashlib.sha256(file.path).digest()[:4]) & mask != 0
    return list(map(bytes, pages))


def _shown(path: bytes) -> str:
    return repr(path[:200].decode(errors="backslashreplace"))
