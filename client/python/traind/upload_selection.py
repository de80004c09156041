"""Local files on their way into an upload. trainctl follows the same rules."""

import hashlib
import os
import stat
import warnings
from collections.abc import Callable, Iterator
from pathlib import PurePath

from .transport import PIECE_BYTES
from .upload_listing import Listed, Meter, Piece, changed, check_path, check_size, is_hidden, settled

# The top folder of an upload whose files keep their whole paths. In such a one, the daemon starts absolute paths there.
UPLOADED_ROOT = "_root"
MOST_NOTES = 5

Filter = Callable[[str], bool]


class Selection:
    """Files for one upload, in which they keep their places from the innermost folder that holds them all.

    Paths are absolute and normal. Without `hidden_links`, a link that leads to something hidden is refused.
    """

    def __init__(self, hidden_links: bool) -> None:
        self.hidden_links = hidden_links
        self.keeps_whole_paths = False
        self.sizes: dict[str, int] = {}
        # They will be there, even if they are empty.
        self.folders: set[str] = set()
        self._size = 0
        self._notes: list[str] = []

    def add_named(self, path: str) -> None:
        """A file or a whole folder that the user has named, which may itself be hidden or a link."""
        if os.path.isdir(path):
            self.add_folder(path)
        elif os.path.exists(path):
            self._insert(path)
        else:
            raise ValueError(f"{path}: there is no such file or folder")

    def add_folder(self, folder: str, passes: Filter | None = None) -> None:
        """The folder's files that pass, to any depth, but for the hidden ones."""
        self._walk(folder, passes, [os.path.realpath(folder)])

    def add_file(self, path: str) -> None:
        """Does nothing unless it is a regular file that is not hidden."""
        if not is_hidden(os.path.basename(path)) and os.path.isfile(path):
            if os.path.islink(path):
                self._follow(path)
            self._insert(path)

    def merge(self, other: "Selection") -> None:
        self.keeps_whole_paths |= other.keeps_whole_paths
        self.sizes |= other.sizes
        self.folders |= other.folders
        self._notes += other._notes
        self._size = sum(self.sizes.values())
        check_size(len(self.sizes), self._size)

    def root(self) -> str:
        common = os.path.commonpath([*self.folders, *set(map(os.path.dirname, self.sizes))])
        return PurePath(common).anchor if self.keeps_whole_paths else common

    def suffix_of(self, path: str) -> str:
        """What follows "upload://NAME" in the name of a path that is selected. Empty for the root."""
        inside = PurePath(path).relative_to(self.root()).parts
        return "".join(f"/{name}" for name in ([UPLOADED_ROOT] if self.keeps_whole_paths else []) + list(inside))

    def contents(self, meter: Meter) -> "LocalContents":
        for note in self._notes[:MOST_NOTES]:
            warnings.warn(note, stacklevel=5)
        if not self.sizes:
            raise ValueError(f"{self.root()} has no files, or only hidden ones")
        return LocalContents(self, meter)

    def _walk(self, folder: str, passes: Filter | None, above: list[str]) -> None:
        """`above` has the real paths of the folder and of those that led to it."""
        self.folders.add(folder)
        check_size(len(self.folders), 0)
        for entry in list(os.scandir(folder)):
            if is_hidden(entry.name):
                continue
            if entry.is_symlink() and not os.path.exists(entry):
                self._notes.append(f"{entry.path} is a broken link, and is left out")
                continue
            if passes and not entry.is_dir() and not passes(entry.name):
                continue
            real = os.path.join(above[-1], entry.name)
            if entry.is_symlink():
                real = self._follow(entry.path)
                if any(PurePath(one).is_relative_to(real) for one in above):
                    raise ValueError(f"the link {entry.path} leads to {real}, which holds it; remove the link")
                if len(self._notes) < MOST_NOTES and not PurePath(real).is_relative_to(above[0]):
                    self._notes.append(f"the link {entry.path} is sent as what it leads to, {real}")
            if entry.is_dir():
                self._walk(entry.path, passes, [*above, real])
            else:
                self._insert(entry.path)

    def _follow(self, link: str) -> str:
        real = os.path.realpath(link)
        names = PurePath(os.path.relpath(real, os.path.realpath(os.path.dirname(link)))).parts
        if not self.hidden_links and any(name != ".." and is_hidden(name) for name in names):
            raise ValueError(
                f"the link {link} leads to {real}, which is hidden; remove the link, or call `upload` with "
                "`hidden_links` to send that too"
            )
        return real

    def _insert(self, file: str) -> None:
        if not stat.S_ISREG((status := os.stat(file)).st_mode):
            raise ValueError(f"{file} is neither a file nor a folder")
        if file not in self.sizes:
            self.sizes[file] = status.st_size
            self._size += status.st_size
        check_size(len(self.sizes), self._size)


class LocalContents:
    def __init__(self, selection: Selection, meter: Meter) -> None:
        self._root = os.path.join(selection.root(), "")
        self._prefix = f"{UPLOADED_ROOT}/".encode() if selection.keeps_whole_paths else b""
        unhashed = [Listed(self._inside(path), size=size) for path, size in selection.sizes.items()]
        for file in unhashed:
            check_path(file.path)
        files = [Listed(self._inside(path) + b"/") for path in selection.folders if len(path) > len(self._root)]
        done, total = 0, sum(selection.sizes.values())
        for file in unhashed:
            digest = hashlib.sha256()
            for piece in self._pieces(file, 0):
                digest.update(piece.data)
                meter(done := done + len(piece.data), total)
            files.append(file._replace(sha256=digest.hexdigest()))
        self.files = settled(files)

    def read(self, wanted: dict[str, int]) -> Iterator[Piece]:
        for file in self.files:
            if (offset := wanted.pop(file.sha256, None)) is not None:
                yield from self._pieces(file, offset)

    def place_of(self, file: Listed) -> str:
        return self._root + os.fsdecode(file.path.removeprefix(self._prefix))

    def _inside(self, path: str) -> bytes:
        return self._prefix + os.fsencode(path.removeprefix(self._root).replace(os.sep, "/"))

    def _pieces(self, file: Listed, offset: int) -> Iterator[Piece]:
        """The daemon finds any other change, by the hash."""
        with open(self.place_of(file), "rb") as stream:
            stream.seek(offset)
            while True:
                data = stream.read(count := min(PIECE_BYTES, file.size - offset))
                if len(data) != count or os.fstat(stream.fileno()).st_size != file.size:
                    raise changed(self.place_of(file))
                yield Piece(file, offset, data)
                if (offset := offset + count) == file.size:
                    return


def visible_entries(folder: str) -> list[str]:
    """The paths of the folder's own entries that are not hidden, sorted. Empty if it cannot be listed."""
    try:
        return [os.path.join(folder, name) for name in sorted(os.listdir(folder)) if not is_hidden(name)]
    except (OSError, ValueError):
        return []


def normal_join(folder: str, path: str) -> str:
    return os.path.normpath(os.path.join(folder, path))


def local_path(folder: str, path: str) -> str:
    """`path` from `folder`, as the daemon would read it: ".." after a link is the parent of where that leads."""
    whole = ""
    for name in PurePath(folder, path).parts:
        whole = os.path.join(whole, name)
        if name == ".." and os.path.isdir(whole):
            whole = os.path.realpath(whole)
    return os.path.normpath(whole)
