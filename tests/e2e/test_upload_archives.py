"""Both clients send an archive as the folder that it unpacks to, and refuse a hostile one."""

import io
import random
import stat
import struct
import tarfile
import zipfile
import zlib

import pytest

from harness import Daemon
from traind.archives import ArchiveContents, is_shard
from uploading import Wire, files_in, place_of, stored_files, uploaders

NOISE = random.Random(0).randbytes(30_000)
FILES = {"cat/1.jpg": NOISE, "cat/é ü.jpg": b"accents", "dog/" + "long" * 40: b"dog", "empty.txt": b"", "none/": b""}
LITTER = {"__MACOSX/pets/._cat": b"fork", "pets/.DS_Store": b"view", "pets/.git/config": b"secret"}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("archives")) as running:
        yield running


def within(top, files=FILES):
    return {top + name: contents for name, contents in files.items()}


def zipped(files, encoding=None, zip64=False, **fields):
    """With an `encoding`, the names are written in it, and the zip does not say so."""

    class Header(zipfile.ZipInfo):
        def _encodeFilenameFlags(self):
            return (self.filename.encode(encoding, "replace"), 0) if encoding else super()._encodeFilenameFlags()

    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, contents in files.items() if isinstance(files, dict) else files:
            (header := Header(name)).compress_type = zipfile.ZIP_DEFLATED
            if encoding == "ascii":  # Info-ZIP's Unicode path.
                path = struct.pack("<BI", 1, zlib.crc32(name.encode("ascii", "replace"))) + name.encode()
                header.extra = struct.pack("<HH", 0x7075, len(path)) + path
            with archive.open(header, "w", force_zip64=zip64) as member:
                member.write(contents)
            for field, value in fields.items():
                setattr(header, field, value)
    return buffer.getvalue()


def tarred(files, compression="", form=tarfile.PAX_FORMAT, last=None):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=f"w:{compression}", format=form) as archive:
        for name, contents in files.items() if isinstance(files, dict) else files:
            header = tarfile.TarInfo(name)
            header.size, header.type = len(contents), tarfile.DIRTYPE if name.endswith("/") else tarfile.REGTYPE
            archive.addfile(header, io.BytesIO(contents))
        if last:
            header = tarfile.TarInfo("special")
            header.type, header.linkname = last, "cat/1.jpg"
            archive.addfile(header)
    return buffer.getvalue()


def flipped(archive, offset):
    return archive[:offset] + bytes([archive[offset] ^ 1]) + archive[offset:][1:]


SOUND = {
    "flat.zip": lambda: zipped(FILES),
    "macos.ZIP": lambda: zipped({"pets/": b""} | within("pets/") | LITTER, "utf-8"),
    "decomposed.zip": lambda: zipped({name.replace("é", "e\u0301"): one for name, one in FILES.items()}),
    "windows.zip": lambda: zipped({name.replace("/", "\\"): one for name, one in within("pets/").items()}, "cp437"),
    "info.zip": lambda: zipped(FILES, "ascii"),
    "zip64.zip": lambda: zipped(FILES, zip64=True),
    "dot.tar": lambda: tarred({"./": b""} | within("./"), form=tarfile.GNU_FORMAT),
    "pets.tgz": lambda: tarred(within("./pets/") | LITTER, "gz"),
    "pets.tar.bz2": lambda: tarred(FILES, "bz2"),
    "pets.tar.xz": lambda: tarred(within("pets/"), "xz"),
}

HOSTILE = {
    "up.zip": (lambda: zipped(FILES | {"a/../../b": b"1"}), r'"\.\."'),
    "backslashes.zip": (lambda: zipped({"..\\b": b"1"}), r'"\.\."'),
    "up.tar": (lambda: tarred(FILES | {"../b": b"1"}), r'"\.\."'),
    "absolute.tar": (lambda: tarred({"/a": b"1"}), "absolute"),
    "drive.zip": (lambda: zipped({"C:\\a": b"1"}), "absolute"),
    "symbolic.tar": (lambda: tarred(FILES, last=tarfile.SYMTYPE), "is a link"),
    "hard.tar.gz": (lambda: tarred(FILES, "gz", last=tarfile.LNKTYPE), "is a link"),
    "link.zip": (lambda: zipped({"a": b"b"}, external_attr=(stat.S_IFLNK | 0o777) << 16), "is a link"),
    "device.tar": (lambda: tarred(FILES, last=tarfile.CHRTYPE), "device"),
    "twice.tar": (lambda: tarred([("a", b"1"), ("./a", b"2")]), "twice"),
    "twice.zip": (lambda: zipped([("a/b", b"1"), ("a\\b", b"2")]), "twice"),
    "both.zip": (lambda: zipped({"a": b"1", "a/b": b"2"}), "both a file and a folder"),
    "encrypted.zip": (lambda: flipped(zipped({"a": NOISE}, flag_bits=1), 6), "encrypted"),
    "bomb.zip": (lambda: zipped({"a": bytes(16 << 20)}), "expands"),
    "hidden_bomb.tgz": (lambda: tarred({"a": b"1", ".b": bytes(16 << 20)}, "gz"), "expands"),
    "lying.zip": (lambda: zipped({"a": bytes(16 << 20)}, file_size=10), "damaged|expands"),
    "cut.zip": (lambda: zipped(FILES)[:-30], "truncated"),
    "cut.tar": (lambda: tarred(FILES)[:20_000], "truncated"),
    "cut_between.tar": (lambda: tarred({"a": bytes(512), "b": b"1"})[:1024], "truncated"),
    "cut.tar.gz": (lambda: tarred(FILES, "gz")[:-4], "truncated"),
    "cut.tar.xz": (lambda: tarred(FILES, "xz")[:-4], "truncated"),
    "header.tar": (lambda: flipped(tarred({"a": bytes(512), "b": b"1"}), 1024), "damaged"),
    "checksum.zip": (lambda: flipped(zipped(FILES), 10_000), "damaged"),
    "checksum.tar.gz": (lambda: flipped(tarred(FILES, "gz"), -6), "damaged"),
    "page.zip": (lambda: b"<html>Sign in</html>", "no zip or tar"),
    "empty.tar": (lambda: b"", "no zip or tar"),
    "litter.zip": (lambda: zipped({".env": b"1"}), "no files"),
}


def write(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents)
    return path


@pytest.fixture(scope="module")
def of_folder(daemon, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    for name, contents in FILES.items():
        (folder / name).mkdir() if name.endswith("/") else write(folder / name, contents)
    return daemon.ctl("upload", folder).stdout.strip()


@pytest.mark.parametrize("name", SOUND)
def test_an_archive_gets_the_name_of_its_unpacked_folder(daemon, of_folder, tmp_path, name):
    path = write(tmp_path / name, SOUND[name]())
    assert [upload(path) for upload in uploaders(daemon)] == [of_folder] * 2


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_archive_is_refused_and_leaves_nothing(daemon, tmp_path, name):
    make, cause = HOSTILE[name]
    path, before = write(tmp_path / "downloads" / name, make()), stored_files(daemon)
    for upload in uploaders(daemon):
        with pytest.raises(ValueError, match=f"{name}: .*({cause})"):
            upload(path)
    assert stored_files(daemon) == before
    assert list(files_in(tmp_path)) == [f"downloads/{name}"]


@pytest.mark.parametrize("sender", ["trainctl", "python"])
def test_only_the_changed_members_are_sent(daemon, tmp_path, sender):
    files = {f"{index}.bin": random.Random(f"{sender}{index}").randbytes(300_000) for index in range(4)}
    with Wire(daemon, sender) as wire:
        wire.upload(write(tmp_path / "first.zip", zipped(files)))
        wire.count, files["2.bin"] = 0, files["2.bin"][::-1]
        assert files_in(place_of(daemon, wire.upload(write(tmp_path / "second.tgz", tarred(files, "gz"))))) == files
        assert wire.count < 320_000


def test_shards_and_archives_inside_a_folder_stay_as_they_are(daemon, tmp_path):
    for label in ("cls", "json"):
        shard = tarred({f"{index}.{ending}": b"1" for index in range(3) for ending in (label, "jpg")})
        (uri,) = {upload(write(tmp_path / "000.tar", shard)) for upload in uploaders(daemon)}
        assert (uri.rpartition("/")[2], place_of(daemon, uri).read_bytes()) == ("000.tar", shard)
    assert daemon.ctl.json("upload", tmp_path / "000.tar", "--unpack")["files"] == 6
    path = write(tmp_path / "pets.zip", zipped(FILES))
    assert daemon.ctl("upload", path, "--no-unpack").stdout.endswith("/pets.zip\n")
    (uri,) = {upload(tmp_path) for upload in uploaders(daemon)}
    assert files_in(place_of(daemon, uri)) == files_in(tmp_path)


def test_python_accepts_or_refuses_mutated_archives_and_does_nothing_else(tmp_path):
    """trainctl's reader has a fuzzer."""
    draw, path = random.Random(0), tmp_path / "mutated"
    small = FILES | {"cat/1.jpg": b"cat"}
    seeds = [zipped(small), zipped(small, "ascii", zip64=True), *(tarred(small, way) for way in ("", "gz", "xz"))]
    outcomes = set()
    for _ in range(1000):
        archive = bytearray(draw.choice(seeds))
        for _ in range(draw.randint(1, 3)):
            archive[draw.randrange(len(archive))] = draw.choice([0, 255, ord("/"), ord("."), draw.randrange(256)])
        path.unlink(missing_ok=True)
        path.write_bytes(archive)
        try:
            is_shard(str(path))
            names = [
                name for file in ArchiveContents(str(path), lambda *_: None).files for name in file.path.split(b"/")
            ]
        except ValueError as error:
            outcomes.add(str(error).startswith(f"{path}: "))
        else:
            outcomes.add("accepted" if not any(name.startswith(b".") for name in names) else names)
    assert outcomes == {True, "accepted"}
