"""Zip and tar archives, read as the folders that they would unpack to. trainctl follows the same rules."""

import bz2
import gzip
import hashlib
import lzma
import os
import re
import stat
import struct
import tarfile
import zipfile
import zlib
from bisect import bisect_left
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from typing import IO, Any, BinaryIO, NamedTuple, Self
from unicodedata import normalize

from .transport import PIECE_BYTES
from .upload_listing import Listed, Meter, Piece, changed, check_path, check_size, is_hidden, settled

ARCHIVE_ENDINGS = (
    ".zip",
    ".tar",
    ".tar.gz",
    ".tgz",
    ".tar.bz2",
    ".tbz2",
    ".tbz",
    ".tar.xz",
    ".txz",
    ".tar.zst",
    ".tzst",
)
# Deflate itself stops at 1,032, so a bomb's ratio can be well under a thousand. Data sets rarely reach 20.
MOST_EXPANSION = 200
HARMLESS_BYTES = 1 << 20
SHARD_FILES_TRIED = 64
ZIP_STARTS = (b"PK\3\4", b"PK\5\6")
DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
# What the standard library's readers raise for bytes that they cannot make sense of.
DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    struct.error,
    EOFError,
    OSError,
    ValueError,
    IndexError,
    OverflowError,
    RuntimeError,
)


class Refusal(ValueError):
    pass


class Member(NamedTuple):
    # Relative, in NFC, and without "." among its names. Empty for the archive's own folder.
    path: str
    is_folder: bool
    size: int
    open: Callable[[], IO[bytes] | None]

    def pieces(self) -> Iterator[bytes]:
        count = 0
        if stream := self.open():
            with stream:
                while piece := stream.read(PIECE_BYTES):
                    count += len(piece)
                    yield piece
        if count != self.size:
            raise Refusal("it is damaged: a member's size is not the one that it states")

    def listed_path(self) -> str:
        """Of a hidden member only the folder above it is left, which may be the archive's own."""
        names = self.path.split("/")
        for index, name in enumerate(names):
            if is_hidden(name):
                return "".join(f"{above}/" for above in names[:index])
        return f"{self.path}/" if self.is_folder and self.path else self.path


class ArchiveContents:
    """Its files without the hidden ones, and without a top folder that holds all the rest. All of it is checked."""

    def __init__(self, path: str, meter: Meter) -> None:
        self._path = path
        with _opened(path) as file:
            if file.read(4) in ZIP_STARTS:  # It can be listed without unpacking it.
                for _ in _members(file):
                    pass
            found = list(_hashed(file, meter))
            top = found[0].path[: found[0].path.find(b"/") + 1] if found else b""
            self._top = top if all(one.path.startswith(top) for one in found) else b""
            inside = [one._replace(path=one.path.removeprefix(self._top)) for one in found if one.path != self._top]
            try:
                self.files = settled(inside)
            except ValueError as error:
                raise Refusal(error) from None
        # The name of the top folder. Empty if there is none, or if it holds one of that name.
        is_repeated = any(one.path.startswith(self._top) for one in self.files)
        self.dropped_folder = "" if is_repeated else os.fsdecode(self._top[:-1])

    def read(self, wanted: dict[str, int]) -> Iterator[Piece]:
        with _opened(self._path) as archive, closing(_members(archive)) as members:
            while wanted and (member := next(members, None)):
                if member.size == 0 or member.listed_path() != member.path:
                    continue
                path = _encoded(member.path).removeprefix(self._top)
                file = self.files[min(bisect_left(self.files, (path,)), len(self.files) - 1)]
                if (file.path, file.size) != (path, member.size):
                    raise Refusal(changed("it"))
                if (missing := wanted.pop(file.sha256, None)) is None:
                    continue
                end = 0
                for piece in member.pieces():
                    start, end = end, end + len(piece)
                    if (offset := max(start, missing)) <= end:
                        yield Piece(file, offset, piece[offset - start :])

    def place_of(self, file: Listed) -> str:
        return self._path


def is_archive(path: str) -> bool:
    return path.lower().endswith(ARCHIVE_ENDINGS)


def is_shard(path: str) -> bool:
    """Whether the archive starts as a WebDataset shard does, with a label beside each photo."""
    with _opened(path) as file, closing(_members(file)) as members:
        if file.read(4) in ZIP_STARTS:
            return False
        visible = (one.path for one in members if not one.is_folder and one.listed_path() == one.path)
        paths = list(islice(visible, SHARD_FILES_TRIED))
    # A sample's files are adjacent, and their names are the same up to the first dot.
    keys = [re.sub(r"\.[^/]*\Z", "", path) for path in paths]
    labels = sum(
        path in (f"{key}.cls", f"{key}.json") and keys[max(index - 1, 0) : index + 2].count(key) > 1
        for index, (path, key) in enumerate(zip(paths, keys, strict=True))
    )
    return labels > 0 and 8 * labels >= len(paths)


@contextmanager
def _opened(path: str) -> Iterator[BinaryIO]:
    with open(path, "rb") as file:
        try:
            yield file
        except Refusal as error:
            raise ValueError(f"{path}: {error}") from None
        except DAMAGE as error:
            raise ValueError(f"{path}: it is damaged or truncated, or is no zip or tar archive ({error})") from error


def _encoded(path: str) -> bytes:
    return path.encode(errors="surrogateescape")


def _hashed(file: BinaryIO, meter: Meter) -> Iterator[Listed]:
    total = os.fstat(file.fileno()).st_size
    for member in _members(file):
        if (path := member.listed_path()).endswith("/"):
            yield Listed(_encoded(path))
        elif path:
            digest = hashlib.sha256()
            for piece in member.pieces():
                digest.update(piece)
                meter(file.tell(), total)
            yield Listed(_encoded(path), digest.hexdigest(), member.size)


def _members(file: BinaryIO) -> Generator[Member, None, None]:
    size = os.fstat(file.fileno()).st_size

    def check_expansion(unpacked: int) -> None:
        if unpacked > max(MOST_EXPANSION * size, HARMLESS_BYTES):
            raise Refusal(
                f"it expands to over {MOST_EXPANSION} times its {size} bytes; if you trust it, unpack it yourself and "
                "send the folder"
            )

    file.seek(0)
    start = file.read(8)
    file.seek(0)
    members = _zip_members(file) if start.startswith(ZIP_STARTS) else _tar_members(file, start, check_expansion)
    declared = 0
    for count, member in enumerate(members, 1):
        if member.size < 0 or not (member.path or member.is_folder):
            raise Refusal("it is damaged; download it again")
        check_expansion(declared := declared + member.size)
        try:
            check_path(_encoded(member.path))
            check_size(count // 2, declared)  # macOS adds a hidden member for each file.
        except ValueError as error:
            raise Refusal(error) from None
        yield member


def _member(written: str, kind: int, size: int, opener: Callable[[], IO[bytes] | None]) -> Member:
    written = written.partition("\0")[0].replace("\\", "/")
    names = [name for name in written.split("/") if name not in ("", ".")]
    shown = repr(written[:200])
    if written.startswith("/") or written[1:3] == ":/":
        raise Refusal(f"its member {shown} has an absolute path")
    if ".." in names:
        raise Refusal(f'its member {shown} has ".." in its path')
    if kind not in (stat.S_IFREG, stat.S_IFDIR):
        raise Refusal(f"its member {shown} is {'a link' if kind == stat.S_IFLNK else 'a device or a FIFO'}")
    return Member(normalize("NFC", "/".join(names)), kind == stat.S_IFDIR or written.endswith("/"), size, opener)


def _zip_members(file: BinaryIO) -> Iterator[Member]:
    encrypted, made_on_unix = 1, 3
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            kind = stat.S_IFMT(entry.external_attr >> 16) if entry.create_system == made_on_unix else 0
            # Info-ZIP calls a file a FIFO if it read it from a pipe.
            kind = stat.S_IFREG if kind in (0, stat.S_IFIFO) else kind
            member = _member(_zip_name(entry), kind, entry.file_size, partial(archive.open, entry))
            if entry.flag_bits & encrypted:
                raise Refusal(f"its member {member.path!r} is encrypted; unpack it yourself")
            # zipfile sets no bound on what the other methods unpack at a time.
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise Refusal(f"its member {member.path!r} is compressed otherwise than by Deflate; unpack it yourself")
            yield member


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """It is in IBM's code page unless the zip says otherwise, but macOS and Linux write UTF-8 without saying so."""
    says_utf8, unicode_path = 0x800, 0x7075
    if entry.flag_bits & says_utf8:
        return entry.orig_filename
    raw, extra = entry.orig_filename.encode("cp437"), entry.extra
    while len(extra) >= 4:
        tag, size = struct.unpack_from("<HH", extra)
        if tag == unicode_path and extra[5:9] == struct.pack("<I", zlib.crc32(raw)):
            return extra[9 : 4 + size].decode()
        extra = extra[4 + size :]
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return entry.orig_filename


class _Header(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Self:
        header = super().frombuf(buf, encoding, errors)
        # tarfile reads a pax header or a long name into memory, whatever its size.
        if header.type in (b"x", b"g", b"X", b"L", b"K") and not 0 <= header.size <= HARMLESS_BYTES:
            raise Refusal("it is damaged: one of its headers has over 1 MiB")
        return header


class _TarBytes:
    """A tar without its compression, which notes where its last byte that is not zero was."""

    def __init__(self, stream: IO[bytes], check_expansion: Callable[[int], None]) -> None:
        self._stream, self._check_expansion = stream, check_expansion
        self.count = self.end_of_contents = 0

    def read(self, size: int) -> bytes:
        piece = self._stream.read(size)
        if contents := len(piece.rstrip(b"\0")):
            self.end_of_contents = self.count + contents
        self.count += len(piece)
        self._check_expansion(self.count)
        return piece


def _tar_members(file: BinaryIO, start: bytes, check_expansion: Callable[[int], None]) -> Iterator[Member]:
    if start.startswith(b"\x28\xb5\x2f\xfd"):
        raise Refusal("Python does not read Zstandard; send it with `trainctl upload`, or unpack it yourself")
    stream = next((decompress(file) for magic, decompress in DECOMPRESSORS.items() if start.startswith(magic)), file)
    tar: Any = _TarBytes(stream, check_expansion)
    with tarfile.open(fileobj=tar, mode="r|", tarinfo=_Header, encoding="utf-8") as archive:
        while entry := archive.next():
            kinds = {
                stat.S_IFREG: entry.isreg(),
                stat.S_IFDIR: entry.isdir(),
                stat.S_IFLNK: entry.issym() or entry.islnk(),
            }
            kind = next((one for one, is_it in kinds.items() if is_it), stat.S_IFCHR)
            yield _member(entry.name, kind, entry.size, partial(archive.extractfile, entry))
            archive.members.clear()  # type: ignore[attr-defined]
        end = archive.offset
    while tar.read(PIECE_BYTES):
        pass
    # tarfile takes a cut between two members, and a damaged header, for the end. Zeros must follow a tar's last member.
    if tar.count < end + tarfile.BLOCKSIZE or tar.end_of_contents > end:
        raise Refusal("it is damaged or truncated: it does not end as a tar does; download it again")
