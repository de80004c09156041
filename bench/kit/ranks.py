"""One job on two GPUs, through NCCL, beside the same job on one."""

import math

from host import Json, Stage, find_cuda_tool, train
from report import Report

SHARE, WARMUP, STEPS = 128, 5, 30
LOSS_TOLERANCE = 0.02  # In bf16. Gradients that were not exchanged are found by the ranks themselves.


def second_device(stage: Stage, device: str) -> str | None:
    kind, _, index = device.partition(":")
    if kind != "cuda" or not (smi := find_cuda_tool("nvidia-smi")):
        return None
    count = len(stage.run([smi, "--query-gpu=index", "--format=csv,noheader"], capture=True).split())
    return f"cuda:{(int(index) + 1) % count}" if count > 1 else None


def samples_per_second(steps: list[Json]) -> float:
    first, *_, last = (step["elapsed_seconds"] for step in steps[WARMUP - 1 : -1])
    return float(STEPS * 2 * SHARE / (last - first))


def check_ranks(report: Report, stage: Stage, device: str) -> None:
    """One GPU takes each batch in two slices, so its batch norms see what those of the two ranks see."""
    if not (other := second_device(stage, device)):
        report.add("ranks", "skipped", "it takes two NVIDIA GPUs; the self-test has tried NCCL on one, if there is one")
        return
    job = {
        "model": {"name": "resnet50"},
        "data": {"format": "synthetic", "samples": (WARMUP + STEPS + 1) * 2 * SHARE},
        "batch": 2 * SHARE,
        "micro_batch": SHARE,
        "epochs": 1,
        "optimizer": {"name": "sgd", "lr": 0.01},
    }
    alone = train(stage, device, job)
    together = train(stage, f"{device},{other}", job | {"devices": 2})
    pairs = zip(alone.steps, together.steps, strict=True)
    tracks = all(math.isclose(one["loss"], two["loss"], rel_tol=LOSS_TOLERANCE) for one, two in pairs)
    efficiency = samples_per_second(together.steps) / (2 * samples_per_second(alone.steps))
    detail = f"the losses {'track' if tracks else 'leave'} those of one GPU, at {efficiency:.0%} of twice its speed"
    report.add("ranks", tracks, detail, {"efficiency": efficiency})
    report.add_memory("ranks", together)
