"""What the files of a job point at. trainctl follows the same rules.

Of the files that they name, only photos, labels and the like are taken, so a downloaded list cannot have anything else
sent. The daemon reports what is missing or malformed.
"""

import csv
import glob
import mmap
import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice, product
from math import prod
from os.path import basename, dirname, isdir, isfile, join
from pathlib import Path, PurePath
from typing import NamedTuple, TextIO

from . import coco
from .photo_search import (
    PhotoSearch,
    Tier,
    endings_of,
    folders_near,
    inner_folders,
    is_named_for_photos,
    is_photo,
    keep_way,
    twins_of,
)
from .upload_listing import is_hidden
from .upload_selection import Selection, normal_join, visible_entries

ROWS_TRIED = 64
MOST_COLUMNS_TRIED = 32
PHOTOS_TRIED = 16
MOST_DESCRIPTION_BYTES = 1 << 20
MOST_PATH_LETTERS = 4096
MOST_SHARDS = 1_000_000
LABEL_FOLDERS = ("annotations", "annotation", "annots", "anno", "ann", "labels", "label", "xml", "xmls")
PHOTO_FOLDERS = ("images", "image", "imgs", "img", "photos", "jpegimages", "data", "obj")
PARTS = ("train", "training", "trainval", "val", "valid", "validation", "dev", "eval", "test", "testing", "holdout")
YOLO_NAMES = ("data.yaml", "dataset.yaml", "classes.txt", "obj.names", "classes.names", "_darknet.labels", "labels.txt")
CLASS_LISTS = ("classnames.txt", "classes.txt", "labels.txt")
SHARD_DESCRIPTIONS = ("dataset_info.json", "features.json", "_info.json", "info.json", *CLASS_LISTS)
SHARD_NAME = re.compile(r"(?i:\.(tar|tfrec|record))\Z|\.tfrecord|-of-")
PATTERN_LETTERS = re.compile(r"[*?\[{]")
YAML_KEY = re.compile(r"""^["']?(\w+)["']?[ \t]*:(.*(?:\n(?:[ \t#-].*|(?=\n)))*)""", re.MULTILINE)
YAML_VALUE = re.compile(r"""(?<!\S)#.*|"((?:[^"\\]|\\.)*)"|'((?:[^']|'')*)'|-(?!\S)|([^\s,\[\]](?:(?!\s#)[^\n,\]])*)""")


class PhotoRoots(NamedTuple):
    """`data.root`, or else where the training set's photos were found. Unless certain, they may be in a twin of it."""

    folders: list[str]
    are_certain: bool


def select_photos_of_table(file: str, roots: PhotoRoots, selection: Selection) -> list[str]:
    """Returns the folders in which they were found. A wrong separator gives cells that name nothing."""
    search, own = PhotoSearch(is_table=True), dirname(file)
    tiers: list[Tier] = [
        lambda: [own, *(one for root in roots.folders for one in inner_folders([own]) + twins_of(root))],
        lambda: inner_folders([own]),
        lambda: inner_folders(inner_folders([own])),
        lambda: [dirname(own)],
        lambda: list(filter(is_named_for_photos, inner_folders([dirname(own)]))),
    ]
    if roots.are_certain:
        tiers = [lambda: roots.folders]
    for with_extensions, separator in product((True, False), ",\t;|"):
        examples = _examples_by_column(file, separator, with_extensions)
        chosen = {column: folders for column, cells in examples if (folders := search.choose(tiers, cells))}
        if chosen:
            for row in _rows(file, separator):
                for column, folders in chosen.items():
                    if column < len(row):
                        search.select(folders, row[column], selection)
            return chosen[min(chosen)]
    return []


def select_photos_of_coco(file: str, roots: PhotoRoots, selection: Selection) -> list[str]:
    """Returns the folders in which they were found."""
    own = dirname(file)

    def in_set() -> list[str]:
        if roots.are_certain:
            return [one for root in roots.folders for one in folders_near(root)]
        folders = folders_near(own) + (folders_near(dirname(own)) if basename(own).lower() in LABEL_FOLDERS else [])
        return folders + [one for root in roots.folders for one in folders_near(root) + twins_of(root)]

    def around_set() -> list[str]:
        """There, a folder must be named for photos, for a part or for the file. Any other may be private."""
        stem = Path(file).stem.lower()
        return [
            one
            for folder in inner_folders([dirname(own)])
            for name in [basename(folder).lower()]
            if name.startswith(("train", "val", "test")) or name in PHOTO_FOLDERS or stem.endswith(name)
            for one in folders_near(folder)
        ]

    names = [image.name for image in coco.Listing.read(Path(file)).images]
    tiers: list[Tier] = [in_set] if roots.are_certain else [in_set, around_set]
    return _select_listed(names, tiers, selection)


def select_parts_of_yolo(file: str, selection: Selection) -> None:
    if os.path.getsize(file) > MOST_DESCRIPTION_BYTES:
        return
    with _open_text(file) as stream:
        keys = {key.lower(): _yaml_values(text) for key, text in YAML_KEY.findall(stream.read())}
    own, root = dirname(file), next(iter(keys.get("path", [])), "")

    def follow(written: str) -> str:
        """`path` and absolute paths are often another computer's. Roboflow writes "../train" for "train"."""
        places = [join(ending, written) for ending in endings_of(root)] if root else []
        if written.startswith("../"):
            places.insert(min(len(places), 1), written[3:])
        for place in places + endings_of(written):
            if isdir(path := normal_join(own, place)) or isfile(path):
                keep_way(own, place, selection)
                return path
        return ""

    if len(names := keys.get("names", [])) == 1 and names[0].lower().endswith((".txt", ".names", ".labels")):
        selection.add_file(follow(names[0]))
    for path in (follow(written) for part in PARTS for written in keys.get(part, [])):
        if is_hidden(basename(path)):
            continue
        if isdir(path):
            photos = join(path, "images") if isdir(join(path, "images")) else path
            for folder in (photos, _labels_for(photos)):
                selection.add_folder(folder, lambda name: is_photo(name) or name.lower().endswith(".txt"))
            if "names" not in keys:
                _select_class_names(_labels_for(photos), selection)
        elif path.lower().endswith(".txt"):
            _select_yolo_list(path, own, selection)


def select_labels_of_folder(folder: str, selection: Selection) -> None:
    """For a folder of YOLO's photos, or of images/ and labels/: its labels and their names, if they lie outside."""
    entries = visible_entries(folder)
    places = [path for path in entries if basename(path).lower() in LABEL_FOLDERS and isdir(path)]
    if any(map(is_photo, entries)):
        places.append(labels := _labels_for(folder))
        if labels != folder:
            selection.add_folder(labels, lambda name: name.lower().endswith((".txt", ".xml")))
    for labels in places:
        _select_class_names(labels, selection)


def select_external_data(onnx_file: str, selection: Selection) -> None:
    """Its "location" entries are found without parsing its gigabytes. ONNX keeps them inside the model's folder."""
    if os.path.getsize(onnx_file) == 0:
        return
    with open(onnx_file, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as model:
        locations = set()
        for found in re.finditer(rb"\n\x08location\x12([\x80-\xff]?)([\x00-\x7f])", model):
            length = found[1][0] - 0x80 + 0x80 * found[2][0] if found[1] else found[2][0]
            locations.add(os.path.normpath(os.fsdecode(model[found.end() : found.end() + length])))
    for location in locations:
        if not os.path.isabs(location) and not any(map(is_hidden, PurePath(location).parts)):
            selection.add_file(join(dirname(onnx_file), location))


def literal_part(pattern: str) -> str:
    """The deepest folder of the path that is meant literally, or all of it if it is no glob and no range."""
    path = PurePath(pattern)
    for part in (*reversed(path.parents), path):
        if PATTERN_LETTERS.search(part.name) and not isdir(part):
            return str(part.parent)
    return pattern


def select_shards(pattern: str, selection: Selection) -> int:
    """The shards that a glob or a range names, and the names of their classes. Returns how many shards there are."""
    top = literal_part(pattern)
    globs = _expanded(os.path.relpath(pattern, top))
    shards = set(filter(isfile, (join(top, name) for one in globs for name in glob.glob(one, root_dir=top))))
    selection.folders.add(top)
    for shard in shards:
        selection.add_file(shard)
    for folder in set(map(dirname, shards)):
        select_classes_of_shards(folder, selection)
    return len(shards)


def select_classes_of_shards(folder: str, selection: Selection) -> None:
    for path in visible_entries(folder):
        if basename(path).lower() in SHARD_DESCRIPTIONS or path.lower().endswith(".labels.txt"):
            selection.add_file(path)
    select_classes_above_shards(folder, selection)


def select_classes_above_shards(folder: str, selection: Selection) -> None:
    """For a folder of shards such as train/: the list of classes above it."""
    split = basename(folder).lower().removesuffix("set").removesuffix("data")
    if split in (*PARTS, "validate") and any(SHARD_NAME.search(basename(path)) for path in visible_entries(folder)):
        for name in CLASS_LISTS:
            selection.add_file(join(dirname(folder), name))


def _expanded(pattern: str) -> Iterator[str]:
    """What its ranges and lists in braces stand for. A leading zero gives all numbers one width."""
    choices: list[list[str]] = []
    for index, part in enumerate(re.split(r"\{([^{}]*)\}", pattern)):
        if index % 2 == 0:
            choices.append([part])
        elif ends := re.fullmatch(r"([0-9]+)\.\.([0-9]+)", part):
            width = max(len(ends[1]), len(ends[2])) if len(ends[1]) > 1 and ends[1].startswith("0") else 1
            numbers = range(int(ends[1]), int(ends[2]) + 1)[: MOST_SHARDS + 1]
            choices.append([f"{number:0{width}}" for number in numbers])
        else:
            choices.append(part.split(","))
        if prod(map(len, choices)) > MOST_SHARDS:
            raise ValueError(f"{pattern} stands for over {MOST_SHARDS} names, which is the limit")
    return map("".join, product(*choices))


def _open_text(file: str, newline: str | None = None) -> TextIO:
    with open(file, "rb") as stream:
        is_utf16 = stream.read(2) in (b"\xff\xfe", b"\xfe\xff")
    return open(file, encoding="utf-16" if is_utf16 else "utf-8-sig", errors="surrogateescape", newline=newline)


def _rows(file: str, separator: str) -> Iterator[list[str]]:
    with _open_text(file, newline="") as stream:
        # Python's reader refuses a long cell, such as a run-length coded mask, and no path is as long.
        lines = (
            re.sub(rf'[^"{separator}\r\n]+', lambda cell: cell[0][:MOST_PATH_LETTERS], line)
            if len(line) > MOST_PATH_LETTERS
            else line
            for line in stream
        )
        try:
            yield from (
                [cell.strip(" ") for cell in row]
                for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)
                if row
            )
        except csv.Error:
            return  # It is malformed, or this is not its separator.


def _examples_by_column(file: str, separator: str, with_extensions: bool) -> list[tuple[int, list[str]]]:
    """The first cells of each column that could name photos. A column of classes repeats its values."""
    rows = list(islice(_rows(file, separator), ROWS_TRIED))
    columns: dict[int, dict[str, None]] = {}
    for row in rows:
        for column, cell in enumerate(row):
            if cell and is_photo(cell) == with_extensions:
                columns.setdefault(column, {})[cell] = None
    varied = [
        (column, list(cells)) for column, cells in columns.items() if with_extensions or 4 * len(cells) >= len(rows)
    ]
    return sorted(varied)[:MOST_COLUMNS_TRIED]


def _portable(path: str) -> str:
    return path.replace("\\", "/").strip()


def _yaml_values(text: str) -> list[str]:
    """The texts of a scalar or a list, which is all of YAML that a data.yaml's paths need."""
    values = (
        double.replace("\\\\", "\\") or single.replace("''", "'") or plain
        for double, single, plain in YAML_VALUE.findall(text)
    )
    return [_portable(value) for value in values if value.strip() not in ("", "null", "~")]


def _select_listed(names: Sequence[str], tiers: list[Tier], selection: Selection) -> list[str]:
    if not names:
        return []
    search, count = PhotoSearch(is_table=False), min(len(names), PHOTOS_TRIED)
    folders = search.choose(tiers, [names[index * len(names) // count] for index in range(count)])
    for name in names:
        search.select(folders, name, selection)
    return folders


def _labels_for(photos: str) -> str:
    """As labels/val is for images/val. Without such a folder, the labels lie beside the photos."""
    above = next((one for one in (Path(photos), *Path(photos).parents) if one.name.lower() in PHOTO_FOLDERS), None)
    places = [above.with_name(name) / Path(photos).relative_to(above) for name in ("labels", "Labels")] if above else []
    return str(next(filter(isdir, places), photos))


def _select_class_names(labels: str, selection: Selection) -> None:
    for above, name in product((labels, dirname(labels), dirname(dirname(labels))), YOLO_NAMES):
        selection.add_file(join(above, name))


def _select_yolo_list(file: str, top: str, selection: Selection) -> None:
    selection.add_file(file)
    with _open_text(file) as lines:
        names = list(filter(is_photo, map(_portable, lines)))
    photos = Selection(selection.hidden_links)
    _select_listed(names, [lambda: [dirname(file), top, join(top, "images")]], photos)
    labels = {folder: _labels_for(folder) for folder in set(map(dirname, photos.sizes))}
    for photo in photos.sizes:
        selection.add_file(join(labels[dirname(photo)], os.path.splitext(basename(photo))[0] + ".txt"))
    selection.merge(photos)
