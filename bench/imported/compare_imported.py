"""Trains timm's models through ONNX and as built-in ones, in turn, and prints the ratios of their time and memory.

It also trains each graph in its smallest budget, and says whether that changed a bit of the weights.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

import timm
import torch

ROOT = Path(__file__).resolve().parents[2]
BATCH, SIZE, STEPS = 16, 224, 4


def trainctl(folder: Path, *arguments: str) -> Any:
    command: list[str | Path] = [ROOT / "build/bin/trainctl", "--state-dir", "state", *arguments, "--json"]
    return json.loads(subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout)


def train(folder: Path, model: dict[str, str], **fields: object) -> tuple[float, int, int]:
    """The shortest step, the planned bytes, and a hash of the weights."""
    job = {"model": model, "data": {"format": "synthetic", "samples": STEPS * BATCH}, "batch": BATCH, "epochs": 1}
    (folder / "job.json").write_text(json.dumps(job | fields))
    result = trainctl(folder, "run", "job.json", "-o", "weights.safetensors")
    steps = trainctl(folder, "history", result["id"])["steps"]
    trainctl(folder, "delete", result["id"])
    seconds = min(b["elapsed_seconds"] - a["elapsed_seconds"] for a, b in pairwise(steps))
    return seconds, int(result["planned_bytes"]), hash((folder / "weights.safetensors").read_bytes())


def export(name: str, exporter: str, path: Path) -> None:
    options = (
        {"optimize": False, "verbose": False}
        if exporter == "dynamo"
        else {"dynamo": False, "training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    )
    torch.onnx.export(timm.create_model(name), (torch.zeros(BATCH, 3, SIZE, SIZE),), path, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet50", "vit_small_patch16_224"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("| Model | Exporter | Time | Memory | Weights in the smallest budget |\n|---|---|---|---|---|")
    for name in options.models:
        for exporter in ("dynamo", "TorchScript"):
            with tempfile.TemporaryDirectory() as temporary:
                folder, graph = Path(temporary), {"onnx": "net.onnx"}
                export(name, exporter, folder / "net.onnx")
                turns = [(train(folder, graph), train(folder, {"name": name})) for _ in range(options.rounds)]
                *_, least = train(folder, graph, memory={"budget": "min"})
            time = statistics.median(imported[0] / built_in[0] for imported, built_in in turns)
            (_, memory, weights), (_, own_memory, _) = turns[0]
            verdict = "the same" if least == weights else "DIFFERENT"
            print(f"| {name} | {exporter} | {time:.2f} | {memory / own_memory:.2f} | {verdict} |", flush=True)


if __name__ == "__main__":
    main()
