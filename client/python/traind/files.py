"""The caller's files, on their way to the daemon and back."""

import os
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from .endpoint import StrPath
from .transport import PIECE_BYTES

FILES_PER_CALL = 1000
# The daemon keeps a call's files on its disk until the call ends, and to average masks, also their probabilities.
BYTES_PER_CALL = 256 << 20
BYTES_PER_CALL_OF_AVERAGED_MASKS = 32 << 20
MAX_INPUT_GIB = 8
MAX_MODEL_GIB = 1
MAX_DATA_GIB = 4096

# The programs that open such files read neither safetensors nor ONNX. trainctl has the same list.
OTHER_FORMAT = re.compile(
    r"\.(pt|pth|pt2|ptl|pte|jit|ts|torchscript|torch|bin|ckpt|pkl|pickle|joblib|npy|npz|h5|hdf5|keras|pb|tflite|msgpack"
    r"|gguf|ggml|ort|engine|plan|trt|mlmodel|mlpackage|pdparams|json|tar|zip|gz|xz|zst|bz2)"
)
# The masks of these are PNG files. The daemon has the same list.
IMAGE_ENDINGS = (".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff")
OVERLAY_ENDING = ".overlay.png"
LABEL_ENDINGS = (".txt", ".xml", ".json", ".yaml")
TABLE_ENDINGS = (".csv", ".tsv", ".tab")
# Control codes, and the bytes of a path that are not UTF-8.
UNSENDABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")

CHANNEL_FILE = re.compile(
    r"(.*)_([0-9]{4})(\.(?:nii|nii\.gz|nrrd|mha|nhdr|mhd|png|tif|tiff|bmp))", re.IGNORECASE | re.DOTALL
)


def find_inputs(
    paths: Iterable[StrPath], extensions: Iterable[str], has_masks: bool, input_names: Sequence[str] = ()
) -> list[Path]:
    """The files themselves, and those in the folders that end in one of the job's `input_extensions`."""
    inputs: list[Path] = []
    for path in map(Path, paths):
        inputs += _files_in(path, tuple(extensions), has_masks, input_names) if path.is_dir() else [path]
    if not inputs:
        raise ValueError("there are no files to predict on")
    for path in inputs:
        check_upload(path, MAX_INPUT_GIB)
    return list(dict.fromkeys(inputs))


def find_photos(paths: Sequence[Path], extensions: Iterable[str]) -> list[Path]:
    """The same for a detector, and each photo once. Named files of labels, as from a glob, are passed over too."""
    others = [path for path in paths if path.suffix.lower() not in LABEL_ENDINGS or not path.is_file()]
    photos: dict[str, Path] = {}
    for path in find_inputs(others or paths, extensions, has_masks=True):
        photos.setdefault(os.path.abspath(path), path)
    return list(photos.values())


def common_folder(inputs: Iterable[Path]) -> Path:
    return Path(os.path.commonpath([os.path.abspath(path.parent) for path in inputs]))


def check_upload(path: Path, most_gib: int) -> None:
    if (size := path.stat().st_size) > most_gib << 30:
        raise ValueError(f"{path} has {size} bytes, and the limit for an upload is {most_gib} GiB")


def _files_in(folder: Path, endings: tuple[str, ...], has_masks: bool, input_names: Sequence[str]) -> list[Path]:
    fed = [f"{name}.npy" for name in input_names]
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if path.name.lower().endswith(endings)
        and path.is_file()
        and not any(_is_passed_over(part.lower()) and part not in fed for part in path.relative_to(folder).parts)
        and not (has_masks and _shows_masks(folder, path.relative_to(folder)))
    ]
    if not files:
        raise ValueError(f"{folder} has no file that ends in {', '.join(endings)}")
    return files


def _is_passed_over(name: str) -> bool:
    """Hidden files, and data sets' own labels."""
    return (
        name.startswith((".", "segmentation.nii"))
        or name.endswith(("_y.npy", ".seg.nrrd"))
        or name in ("__macosx", "labelstr", "labelsts", "y.npy")
    )


def _shows_masks(folder: Path, inside: Path) -> bool:
    """Overlays, and the masks beside images/. A classifier's photos may well have such names."""
    return inside.name.lower().endswith(OVERLAY_ENDING) or any(
        parent.name.lower() in ("masks", "labels") and (folder / parent.with_name("images")).is_dir()
        for parent in inside.parents
    )


def scan_and_channel(path: Path) -> tuple[Path, int | None]:
    """nnU-Net keeps the channels of NAME.nii.gz in NAME_0000.nii.gz, NAME_0001.nii.gz and so on."""
    match = CHANNEL_FILE.fullmatch(path.name)
    return (path.with_name(match[1] + match[3]), int(match[2])) if match else (path, None)


def with_scans(paths: Iterable[Path]) -> list[Path]:
    """The paths, and those of the scans that they may be channels of."""
    return [one for path in paths for one in (path, scan_and_channel(path)[0])]


def split_into_calls(inputs: Iterable[Path], channels: int, most_bytes: int) -> Iterator[list[Path]]:
    """The files of one scan's `channels` stay together."""
    call: list[Path] = []
    total = 0
    for path in inputs:
        size = path.stat().st_size
        channel = scan_and_channel(path)[1]
        is_full = len(call) + (channels if channel == 0 else 1) > FILES_PER_CALL or total + size > most_bytes
        is_further_channel = channel is not None and 0 < channel < channels
        if call and (len(call) == FILES_PER_CALL or (is_full and not is_further_channel)):
            yield call
            call, total = [], 0
        call.append(path)
        total += size
    yield call


def split_named_inputs(inputs: Sequence[Path], takes_photos: bool) -> Iterator[list[Path]]:
    """For a graph of several inputs. A folder's arrays stay together, and a table of the photos is in every call."""
    tables = [path for path in inputs if takes_photos and path.suffix.lower() in TABLE_ENDINGS]
    groups: dict[Path, list[Path]] = {}
    for path in inputs:
        if path not in tables:
            groups.setdefault(path.parent if path.suffix.lower() == ".npy" else path, []).append(path)
    call: list[Path] = []
    total = 0
    for group in groups.values():
        size = sum(path.stat().st_size for path in group)
        if call and (len(call) + len(group) + len(tables) > FILES_PER_CALL or total + size > BYTES_PER_CALL):
            yield call + tables
            call, total = [], 0
        call += group
        total += size
    yield call + tables


def names_to_send(inputs: Sequence[Path], are_named: bool) -> dict[Path, str]:
    """The name that each file travels under, and that of each scan or folder for which the daemon may answer."""
    if are_named:  # The daemon groups arrays by their folders, and finds a photo in a table by its path.
        paths = [*inputs, *(path.parent for path in inputs)]
        return {path: UNSENDABLE.sub(lambda code: quote(os.fsencode(code[0])), str(path)) for path in paths}
    # A path may hold anything, so these are plain. Their ends tell the daemon the format, and which files of one
    # folder are the channels of a scan.
    folders = {path.parent: index for index, path in enumerate(inputs)}
    return {path: f"{folders[path.parent]}-{quote(os.fsencode(path.name))}" for path in with_scans(inputs)}


def mask_paths(
    inputs: Sequence[Path], output: StrPath | None, channels: int, mask: bool, overlay: bool
) -> dict[Path, dict[str, Path]]:
    """For each input, its "mask" and its "overlay". They are named after it, with as much of the inputs' folders as
    they do not share. None may replace an input or another of them."""
    if output is None:
        what = "this job's prediction is a file of labels" if mask else "an overlay is a file"
        raise ValueError(f"{what}; name a folder for them with `output`")
    common = common_folder(inputs)
    by_file = {_file_id(path): path for path in inputs}
    scans = {scan: path for path in inputs for scan, part in [scan_and_channel(path)] if part == 0 and channels > 1}
    made: dict[Path, dict[str, Path]] = {}
    makers: dict[Path, Path] = {}
    for named, path in (scans | {path: path for path in inputs}).items():
        place = Path(output, os.path.relpath(named, common))
        made[named] = {}
        if mask:
            made[named]["mask"] = place.with_suffix(".png") if place.suffix.lower() in IMAGE_ENDINGS else place
        if overlay:
            unzipped = place.with_suffix("") if place.suffix.lower() == ".gz" else place
            made[named]["overlay"] = unzipped.with_suffix(OVERLAY_ENDING)
        for kind, target in made[named].items():
            if target.exists() and (victim := by_file.get(_file_id(target))):
                raise ValueError(
                    f"the {'labels' if kind == 'mask' else kind} of {path} would replace "
                    f"{'it' if victim == path else victim}; give another `output`"
                )
            if not (maker := makers.setdefault(target, path)).samefile(path):
                raise ValueError(
                    f"{maker} and {path} would both be written to {target}; rename one, or predict them into "
                    "different folders"
                )
    return made


def _file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def pieces_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while piece := file.read(PIECE_BYTES):
            yield piece


def form_of(files: Mapping[str, Iterable[bytes]], boundary: str) -> Iterator[bytes]:
    """A multipart/form-data body, from each file's name and pieces."""
    for name, pieces in files.items():
        quoted = name.replace("\\", "\\\\").replace('"', '\\"')
        yield f'--{boundary}\r\nContent-Disposition: form-data; name="file"; filename="{quoted}"\r\n\r\n'.encode()
        yield from pieces
        yield b"\r\n"
    yield f"--{boundary}--\r\n".encode()


def export_format(path: Path) -> str:
    if OTHER_FORMAT.fullmatch(path.suffix.lower()):
        raise ValueError(
            f"{path}: weights are written as safetensors or ONNX, so name a .safetensors or .onnx file; "
            "safetensors.torch.load_file reads the former into a state_dict"
        )
    return "onnx" if path.suffix.lower() == ".onnx" else "safetensors"


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Whatever was at the path is untouched until the block has ended without an error."""
    partial = path.with_name(f".traind-{secrets.token_hex(6)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
