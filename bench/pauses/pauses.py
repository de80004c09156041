"""Measures the two times at which a job does not train: its start, and a checkpoint.

Each model takes three steps through a running daemon, with a checkpoint after the second. The start is the time from
`trainctl submit` to the end of the first step, less the second step. The stall lasts from the checkpoint's creation to
the last write of its tensors, after which training goes on. The third step runs while the checkpoint is synced.
"""

import argparse
import json
import subprocess
import tempfile
import time
from datetime import datetime
from pathlib import Path
from typing import Any

BIN = Path(__file__).resolve().parents[2] / "build/bin"
BATCH_AND_SIZE = {
    "resnet50": (16, 224),
    "efficientnet_b0": (16, 224),
    "densenet121": (16, 224),
    "vit_small_patch16_224": (16, 224),
    "unet3d": (2, 64),
}


def trainctl(folder: Path, *arguments: str | Path) -> Any:
    command = [BIN / "trainctl", "--state-dir", folder / "state", *arguments, "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def measure(folder: Path, model: str) -> str:
    batch, size = BATCH_AND_SIZE[model]
    job = {
        "model": {"name": model, "num_classes": 3 if model == "unet3d" else 1000},
        "data": {"format": "synthetic", "samples": 3 * batch},
        "size": size,
        "batch": batch,
        "epochs": 1,
        "optimizer": {"name": "adamw" if model.startswith("vit") else "sgd", "lr": 1e-4},
        "checkpoint": {"every_steps": 2},
    }
    (folder / "job.json").write_text(json.dumps(job))
    submitted = time.time()
    job_id = trainctl(folder, "submit", folder / "job.json", "--wait")["id"]

    first, second, third = (step["elapsed_seconds"] for step in trainctl(folder, "history", job_id)["steps"])
    checkpoint = trainctl(folder, "checkpoints", job_id)["checkpoints"][0]
    manifest = json.loads(Path(checkpoint["path"], "manifest.json").read_text())
    created = datetime.fromisoformat(manifest["create_time"]).timestamp()
    stall = Path(checkpoint["path"], "optimizer.safetensors").stat().st_mtime - created
    # The manifest has one moment by both the wall clock and the job's.
    first_ended = created - manifest["cursor"]["elapsed_seconds"] + first
    step = second - first
    return (
        f"| {model}, {batch}, {size} | {step:.2f} s | {first_ended - submitted - step:.2f} s "
        f"| {int(checkpoint['bytes']) / 2**20:.0f} MiB | {stall:.2f} s | {third - second - stall:.2f} s |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=BATCH_AND_SIZE, default=list(BATCH_AND_SIZE))
    models = parser.parse_args().models
    with tempfile.TemporaryDirectory(dir=BIN.parent) as name:  # Not in /tmp, which may be no disk.
        folder = Path(name)
        command: list[str | Path] = [BIN / "traind", "--state-dir", folder / "state"]
        command += ["--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as daemon:
            try:
                while daemon.poll() is None and not (folder / "state/daemon.json").exists():
                    time.sleep(0.05)
                print("| Model, batch, size | Step | Start | Checkpoint | Stall | The step after it |")
                print("|---|---|---|---|---|---|")
                for model in models:
                    print(measure(folder, model), flush=True)
            finally:
                daemon.terminate()


if __name__ == "__main__":
    main()
