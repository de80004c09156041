"""What `upload=True` does. trainctl's --upload follows the same rules."""

import json
import os
import warnings
from os.path import basename, dirname, isdir
from pathlib import Path, PurePath
from typing import Any

from . import references
from .files import TABLE_ENDINGS
from .photo_search import is_photo
from .references import PhotoRoots
from .upload_selection import Selection, local_path
from .uploads import Sender

SET_FIELDS = ("train", "validation", "root")


def with_paths_uploaded(job_file: bytes, base: Path, sender: Sender) -> Any:
    """Uploads the local paths that the job names, with what their files point at. Returns it with URIs in their place.

    A field of the wrong type is left for the daemon to refuse.
    """
    spec = json.loads(job_file, object_pairs_hook=_without_repeats)
    model, data = _part(spec, "model"), _part(spec, "data")
    phases = spec.get("phases") if isinstance(spec, dict) else None
    own_data = [_part(phase, "data") for phase in phases] if isinstance(phases, list) else []
    uploads = _SpecUploads(sender, str(base), data.get("format"))
    uploads.add_whole(model.get("weights"))
    uploads.add_onnx(model.get("onnx"))
    for own in (data, *own_data):
        if own.keys() & SET_FIELDS:
            uploads.add_data(data | own)
        uploads.add_whole(_list_file(own))
    uris = uploads.send()
    for part, fields in [(model, ("weights", "onnx")), *((own, SET_FIELDS) for own in (data, *own_data))]:
        part |= {
            field: uris[part[field]] for field in fields if isinstance(part.get(field), str) and part[field] in uris
        }
        if (file := _list_file(part)) in uris:
            part["validation_list"] = [uris[file]]
    return spec


class _SpecUploads:
    """A folder that needs nothing outside it is an upload of its own, and so has the name that `upload` gives it. All
    other data shares one, in which the daemon finds each file's neighbours where it would on this machine."""

    def __init__(self, sender: Sender, base: str, data_format: object) -> None:
        self._sender, self._base, self._format = sender, base, data_format
        self._shared = sender.new_selection()
        # Each by the path as it was written.
        self._alone: dict[str, tuple[str, Selection]] = {}
        self._in_archives: dict[str, tuple[str, tuple[str, ...]]] = {}
        self._in_shared: dict[str, str] = {}
        self._source = ""

    def add_whole(self, written: Any) -> None:
        if path := self._local(written):
            self._alone.setdefault(written, (path, self._named(path)))

    def add_onnx(self, written: Any) -> None:
        if path := self._local(written):
            self._alone[written] = path, (selection := self._named(path))
            if os.path.isfile(path):
                references.select_external_data(path, selection)

    def add_data(self, data: dict[str, Any]) -> None:
        """A phase's fields have been filled in from the job's."""
        root, train, validation = (self._local(data.get(field)) for field in ("root", "train", "validation"))
        if root and not isdir(root):
            raise ValueError(f"data.root: {root} is not a folder")
        has_root = bool(data.get("root"))
        folders = []
        if root and train:
            folders = [root]
            self._shared.folders.add(root)
            self._in_shared[data["root"]] = root
        elif root:
            self.add_whole(data["root"])
        if train:
            found = self._add_set(data["train"], train, PhotoRoots(folders, has_root))
            folders = folders if has_root else found
        if validation:
            self._add_set(data["validation"], validation, PhotoRoots(folders, has_root and not (root and train)))

    def send(self) -> dict[str, str]:
        """Sends it all. Returns the URI for each path, as it was written."""
        archives = {
            archive: self._sender.send_archive(archive) for archive in {one for one, _ in self._in_archives.values()}
        }
        uris = {}
        for written, (archive, inside) in self._in_archives.items():
            uri, top = archives[archive]
            uris[written] = "/".join([uri, *(inside[1:] if inside[:1] == (top,) else inside)])
        for written, (path, selection) in self._alone.items():
            uris[written] = self._sender.send(selection.contents, basename(path)) + selection.suffix_of(path)
        if self._in_shared:
            uri = self._sender.send(self._shared.contents, self._source)
            uris |= {written: uri + self._shared.suffix_of(path) for written, path in self._in_shared.items()}
        return uris

    def _local(self, written: Any) -> str | None:
        """None for a URI, for a path of the daemon's, and for an archive or a path in one, which this takes care of."""
        if not isinstance(written, str) or not written or "://" in written:
            return None
        path = local_path(self._base, written)
        existing = next(one for one in (path, *map(str, PurePath(path).parents)) if os.path.exists(one))
        is_named_shard = existing == path and self._format == "shards" and path.lower().endswith(".tar")
        if not is_named_shard and self._sender.unpacks(existing):
            self._in_archives[written] = existing, PurePath(path).relative_to(existing).parts
            return None
        if existing == path or ((top := references.literal_part(path)) != path and isdir(top)):
            return path
        if not os.path.isabs(written):
            raise ValueError(f"`upload`: there is no {path}")
        warnings.warn(f"{written} is not here, and is left for the daemon to find", stacklevel=7)
        return None

    def _named(self, path: str) -> Selection:
        selection = self._sender.new_selection()
        selection.add_named(path)
        return selection

    def _add_set(self, written: str, path: str, roots: PhotoRoots) -> list[str]:
        """Returns where its photos were found."""
        found = []
        if isdir(path):
            _add_references_of_folder(path, roots, selection := self._named(path))
        elif os.path.exists(path):
            found = _add_references_of_file(path, roots, selection := self._named(path))
        elif references.select_shards(path, selection := self._sender.new_selection()) == 0:
            raise ValueError(f"`upload`: no file matches {path}")
        if not selection.suffix_of(path) and not roots.folders:
            self._alone.setdefault(written, (path, selection))
        else:
            self._source = self._source or basename(path)
            self._shared.merge(selection)
            self._in_shared[written] = path
        return found


def _add_references_of_file(file: str, roots: PhotoRoots, selection: Selection) -> list[str]:
    folder, name = os.path.split(file)
    if name.lower().endswith(TABLE_ENDINGS):
        return references.select_photos_of_table(file, roots, selection)
    if name.lower().endswith(".json"):
        return references.select_photos_of_coco(file, roots, selection)
    if name.lower().endswith((".yaml", ".yml")):
        references.select_parts_of_yolo(file, selection)
        return []
    # As train-labels-idx1-ubyte is for train-images-idx3-ubyte.
    if "images" in name:
        labels = "idx1".join("labels".join(name.rsplit("images", 1)).rsplit("idx3", 1))
        selection.add_file(os.path.join(folder, labels))
    references.select_classes_of_shards(folder, selection)
    return []


def _add_references_of_folder(folder: str, roots: PhotoRoots, selection: Selection) -> None:
    files = list(selection.sizes)
    lacks_photos = roots.folders or not any(map(is_photo, files))
    for file in files:
        if file.lower().endswith((".yaml", ".yml")) and dirname(file) == folder:
            references.select_parts_of_yolo(file, selection)
        if lacks_photos and file.lower().endswith(".json") and folder in (dirname(file), dirname(dirname(file))):
            references.select_photos_of_coco(file, roots, selection)
    references.select_labels_of_folder(folder, selection)
    references.select_classes_above_shards(folder, selection)


def _part(parent: Any, key: str) -> dict[str, Any]:
    part = parent.get(key) if isinstance(parent, dict) else None
    return part if isinstance(part, dict) else {}


def _list_file(data: dict[str, Any]) -> str:
    """Empty unless `validation_list` is a file."""
    match data.get("validation_list"):
        case str(file) | [str(file)] if file.endswith(".txt"):
            return file
    return ""


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"the job has the key {key!r} twice")
        fields[key] = value
    return fields
