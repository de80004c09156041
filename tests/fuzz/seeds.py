"""Writes each fuzzer's first inputs into FOLDER/NAME: valid files, and ones that claim a huge size."""

import gzip
import json
import struct
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def safetensors(dtype: str, shape: list[int], size: int) -> bytes:
    tensors = {"w": {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}, "__metadata__": {"format": "pt"}}
    header = json.dumps(tensors).encode()
    return struct.pack("<Q", len(header)) + header + bytes(min(size, 64))


def npy(descr: str, shape: tuple[int, ...]) -> bytes:
    header = str({"descr": descr, "fortran_order": False, "shape": shape}).encode()
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + bytes(48)


def idx(side: int, zipped: bool) -> bytes:
    files = [struct.pack(">2I", 0x801, 2) + b"\0\1", struct.pack(">4I", 0x803, 2, side, side) + bytes(range(18))]
    labels, images = map(gzip.compress, files) if zipped else files
    return bytes([len(labels)]) + labels + images


def seeds() -> dict[str, list[bytes]]:
    jobs = [path.read_bytes() for path in ROOT.glob("examples/*.json")]
    settings = [b"", b"\foptimizer.lr=0.1", b"\fphases.0.size=64", b"\flabels.team=a", b"\fdata.mean=[1]"]
    empty_weights = {"name": "model.safetensors", "bytes": "0", "xxh3": "2d06800538d394c2"}
    return {
        "safetensors": [safetensors(dtype, [2, 2], size) for dtype, size in (("F32", 16), ("BF16", 8), ("I64", 32))]
        + [safetensors("F32", [2**20, 2**20], 2**42)],
        "npy": [npy("<f4", (2, 3)), npy(">i8", (6,)), npy("|b1", (1, 2, 3, 4)), npy("<f2", (2**30, 2**30))],
        "idx": [idx(side, zipped) for side in (3, 2**15) for zipped in (False, True)],
        "manifest": [path.read_bytes() for path in ROOT.glob("tests/stored/**/manifest.json")]
        + [
            json.dumps({"spec": json.loads(job), "cursor": {"step": 1}, "files": [empty_weights]}).encode()
            for job in jobs
        ],
        "job_file": [job + setting for job in jobs for setting in settings],
    }


if __name__ == "__main__":
    for name, inputs in seeds().items():
        folder = Path(sys.argv[1], name)
        folder.mkdir(parents=True, exist_ok=True)
        for index, contents in enumerate(inputs):
            (folder / f"seed-{index}").write_bytes(contents)
