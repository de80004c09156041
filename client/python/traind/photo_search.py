"""Finds the photos that a list names, in the places where the daemon looks for them. trainctl does the same."""

import os
from collections.abc import Callable, Iterable, Sequence
from os.path import basename, dirname, isdir, isfile
from pathlib import PurePath

from .upload_selection import Selection, normal_join, visible_entries

# The workers have the same list.
PHOTO_ENDINGS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".heic", ".heif", ".avif"),
    *(".jxl", ".jp2", ".ppm", ".pgm", ".pbm"),
)
MOST_INNER_FOLDERS = 64
MOST_ENDINGS = 8
MOST_LEVELS_UP = 3

# Folders that are equally likely. They are listed only if all the likelier ones have failed.
Tier = Callable[[], list[str]]


class PhotoSearch:
    """Where several places are as likely, it takes the photos of all, and so leaves the choice to the daemon.

    In a table, a name may lack its extension. In the other lists, a path may start with another computer's folders.
    """

    def __init__(self, is_table: bool) -> None:
        self._is_table = is_table
        self._stems: dict[str, dict[str, list[str]]] = {}

    def choose(self, tiers: Iterable[Tier], examples: Sequence[str]) -> list[str]:
        """The folders of the first tier in which one has at least half of the examples, or else the one with most."""
        best: list[str] = []
        most = 0
        for tier in tiers:
            chosen = []
            for folder in dict.fromkeys(tier()):
                count = sum(bool(self._find(folder, name)[1]) for name in examples)
                if count > 0 and 2 * count >= len(examples):
                    chosen.append(folder)
                if count > most and is_photo(examples[-1]):
                    best = [folder]
                most = max(most, count)
                # Whole paths lead to the same photos from anywhere.
                if chosen and self._find(folder, examples[-1])[0].startswith("/"):
                    break
            if chosen:
                return chosen
        return best

    def select(self, folders: Iterable[str], name: str, selection: Selection) -> None:
        """Selects what the name means in each folder."""
        for folder in folders:
            written, photos = self._find(folder, name)
            if photos:
                keep_way(folder, written, selection)
            for photo in photos:
                selection.add_file(photo)

    def _find(self, folder: str, name: str) -> tuple[str, list[str]]:
        """The name, or the end of it that was found, and its photos."""
        name = name.replace("\\", "/")
        if is_photo(name):
            for ending in [name] if self._is_table else endings_of(name):
                if isfile(photo := normal_join(folder, ending)):
                    return ending, [photo]
            return "", []
        parent, stem = os.path.split(normal_join(folder, name))
        if not self._is_table or not name or not isdir(parent):
            return "", []
        if parent not in self._stems:
            stems = self._stems[parent] = {}
            for photo in filter(is_photo, visible_entries(parent)):
                stems.setdefault(os.path.splitext(basename(photo))[0], []).append(photo)
        return name, self._stems[parent].get(stem, [])


def is_photo(name: str) -> bool:
    return name.lower().endswith(PHOTO_ENDINGS)


def is_named_for_photos(folder: str) -> bool:
    return any(word in basename(folder).lower() for word in ("image", "img", "photo", "pic", "jpeg"))


def inner_folders(folders: Iterable[str]) -> list[str]:
    """A few of each folder's own folders, those that are named for photos first."""
    found = []
    for folder in folders:
        inner = filter(isdir, (path for path in visible_entries(folder) if not is_photo(path)))
        found += sorted(inner, key=lambda path: not is_named_for_photos(path))[:MOST_INNER_FOLDERS]
    return found


def folders_near(folder: str) -> list[str]:
    """The folder, its own folders, and theirs."""
    inner = inner_folders([folder])
    return [folder, *inner, *inner_folders(inner)]


def twins_of(folder: str) -> list[str]:
    """Those that are to another part of a set what this one is to its own: images/val for images/train, val/images
    for train/images."""
    found = []
    above = folder
    for level in range(min(MOST_LEVELS_UP, len(PurePath(folder).parents))):
        for twin in inner_folders([dirname(above)]):
            found.append(normal_join(twin, os.path.relpath(folder, above)))
            found += [os.path.join(twin, "images"), os.path.join(twin, "data")] if level == 0 else []
        above = dirname(above)
    return found


def endings_of(path: str) -> list[str]:
    """For a/b/c.jpg, they are itself, b/c.jpg and c.jpg."""
    endings: list[str] = []
    slash = len(path)
    while len(endings) < MOST_ENDINGS and (slash := path.rfind("/", 0, slash)) >= 0:
        if (ending := path[slash + 1 :]).startswith("../"):
            break
        if ending and not ending.startswith("/"):
            endings.append(ending)
    return [path, *reversed(endings)]


def keep_way(folder: str, written: str, selection: Selection) -> None:
    """Has the selection hold all that the written path passes through from `folder`."""
    if written.startswith("/"):
        selection.keeps_whole_paths = True
        return
    selection.folders.add(folder)
    for _ in range(os.path.normpath(written).split(os.sep).count("..")):
        selection.folders.add(folder := dirname(folder))
