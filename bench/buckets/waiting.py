"""Trains resnet18 at 224 px from a folder and from a slow S3 server, and prints what the server costs.

PHOTOS has a folder of JPEGs for each class. They are packed into WebDataset shards, sorted by class. The server is the
SeaweedFS that `scripts/test --slow` installs, behind a proxy that delays each request. The cache holds a tenth of the
set. Run it with build/venv/bin/python.
"""

import argparse
import importlib
import io
import re
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tests/e2e"))
harness = importlib.import_module("harness")
stores = importlib.import_module("real_stores")

PHOTOS_PER_SHARD = 64


def write_shards(photos: Path, folder: Path) -> None:
    classes = sorted(path for path in photos.iterdir() if path.is_dir())
    samples = [(label, photo) for label, path in enumerate(classes) for photo in sorted(path.iterdir())]
    folder.mkdir()
    for first in range(0, len(samples), PHOTOS_PER_SHARD):
        with tarfile.open(folder / f"{first // PHOTOS_PER_SHARD:05}.tar", "w") as shard:
            for key, (label, photo) in enumerate(samples[first : first + PHOTOS_PER_SHARD], first):
                for extension, data in (("cls", str(label).encode()), ("jpg", photo.read_bytes())):
                    member = tarfile.TarInfo(f"{key:07}.{extension}")
                    member.size = len(data)
                    shard.addfile(member, io.BytesIO(data))


def measure(folder: Path, path: str, size: int, epochs: int, store: Any, proxy: Any) -> str:
    job = {"model": {"name": "resnet18"}, "data": {"train": path}, "size": 224, "batch": 32, "epochs": epochs}
    options = ["--data-root", folder.parent, "--data-root", "s3://sets", "--cache-limit", str(size // 10)]
    folder.mkdir()
    with harness.Daemon(folder, *options, env=store.environment(proxy.url)) as daemon:
        before = proxy.bytes_sent
        job_id = daemon.ctl.submit(job)
        at_submit = proxy.bytes_sent
        daemon.ctl("wait", job_id)
        seconds = daemon.ctl.json("history", job_id)["steps"][-1]["elapsed_seconds"]
        (waited,) = re.findall(r"^traind_data_wait_seconds_total\S* (\S+)$", daemon.get("/metrics"), re.MULTILINE)
    return (
        f"{seconds:.1f} s | {float(waited) / seconds:.2%} | {(at_submit - before) / size:.2f} "
        f"| {(proxy.bytes_sent - at_submit) / size / epochs:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--latency", type=float, default=0.05, help="seconds added to each request")
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=ROOT / "build") as name:
        folder = Path(name)
        write_shards(arguments.photos, shards := folder / "shards")
        with stores.SeaweedFS(folder / "store") as store, stores.Proxy(store, arguments.latency) as proxy:
            store.put_folder("sets/shards", shards)
            store.put_folder("sets/photos", arguments.photos)
            cases = {
                "Shards in a folder": (str(shards), shards),
                "Shards in S3": ("s3://sets/shards", shards),
                "Loose photos in S3": ("s3://sets/photos", arguments.photos),
            }
            print("| Data | Running time | Waiting for data | Sets fetched at submit | In each epoch |")
            print("|---|---|---|---|---|")
            for number, (title, (path, local)) in enumerate(cases.items()):
                size = sum(file.stat().st_size for file in local.rglob("*") if file.is_file())
                row = measure(folder / str(number), path, size, arguments.epochs, store, proxy)
                print(f"| {title} | {row} |", flush=True)


if __name__ == "__main__":
    main()
