"""Small writers of WebDataset and TFRecord shards. write_outside_shards.py has the makers' own."""

import io
import json
import struct
import subprocess
import tarfile

import numpy as np
from PIL import Image

from harness import ROOT, TIMEOUT, TOOLS

CLASSES = ["blue", "green", "red"]


def photo(label, seed, side=8, kind="png"):
    """Noise, in which the colour of the class is the brightest."""
    pixels = np.random.default_rng([label, seed]).integers(0, 100, (side, side, 3), np.uint8)
    pixels[..., 2 - label % 3] += 150
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind)
    return file.getvalue()


def photos(count, first_seed=0, **options):
    """Pairs of a photo and its label."""
    return [(photo(index % 3, first_seed + index, **options), index % 3) for index in range(count)]


def tar_bytes(members, layout=tarfile.PAX_FORMAT):
    """A member is a name and its content: bytes, a dict for JSON, or anything else for its text."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=layout) as archive:
        for name, value in members:
            text = json.dumps(value) if isinstance(value, dict) else value
            content = text if isinstance(text, bytes) else str(text).encode()
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def usual_members(samples):
    return [
        member
        for index, (content, label) in enumerate(samples)
        for member in ((f"{index:04}.png", content), (f"{index:04}.cls", label))
    ]


def _crc_of_byte(crc):
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRCS = [_crc_of_byte(byte) for byte in range(256)]


def _checksum(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = crc >> 8 ^ _CRCS[(crc ^ byte) & 255]
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _varint(number):
    number &= 2**64 - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, content):
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _feature(value):
    values = value if isinstance(value, list) else [value]
    if isinstance(values[0], int):
        return _field(3, _field(1, b"".join(map(_varint, values))))
    if isinstance(values[0], float):
        return _field(2, _field(1, struct.pack(f"<{len(values)}f", *values)))
    return _field(1, b"".join(_field(1, one.encode() if isinstance(one, str) else one) for one in values))


def example(features):
    entries = (_field(1, _field(1, name.encode()) + _field(2, _feature(value))) for name, value in features.items())
    return _field(1, b"".join(entries))


def record(features):
    data = example(features)
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def webdataset_files(samples, shards=2, stem="data"):
    """The keys of each shard start from 0000."""
    return {f"{stem}-{shard:03}.tar": tar_bytes(usual_members(samples[shard::shards])) for shard in range(shards)}


def tfrecord_files(examples, shards=2, stem="train"):
    return {
        f"{stem}-{shard:05}-of-{shards:05}": b"".join(map(record, examples[shard::shards])) for shard in range(shards)
    }


def tfds_files(splits, classes, name="colours", shards=2):
    """`splits` has each split's examples, and `classes` each class label's names."""
    files, described = {}, []
    for split, examples in splits.items():
        files |= tfrecord_files(examples, shards, f"{name}-{split}.tfrecord")
        described.append({"name": split, "shardLengths": [str(len(examples[at::shards])) for at in range(shards)]})
    keys = {"tuple": {"items": [{"featureKey": "image"}, {"featureKey": "label"}]}}
    features = {feature: {"classLabel": {"numClasses": str(len(names))}} for feature, names in classes.items()}
    texts = {
        "dataset_info.json": json.dumps({"name": name, "splits": described, "supervisedKeys": keys}),
        "features.json": json.dumps({"featuresDict": {"features": features | {"image": {"image": {}}}}}),
    } | {f"{feature}.labels.txt": "\n".join(names) + "\n" for feature, names in classes.items()}
    return files | {file: text.encode() for file, text in texts.items()}


def as_folders(samples, top=""):
    return {f"{top}{CLASSES[label]}/{index}.png": content for index, (content, label) in enumerate(samples)}


def write_with_outside_tools(folder, splits):
    """Gives the folder that write_outside_shards.py has filled. It needs the Python that scripts/test --slow makes."""
    for split, samples in splits.items():
        write_files(folder / "photos", as_folders(samples, f"{split}/"))
    command = [TOOLS / "tensorflow/bin/python", ROOT / "tests/e2e/write_outside_shards.py", "photos", "shards"]
    subprocess.run(command, cwd=folder, check=True, timeout=TIMEOUT)
    return folder / "shards"
