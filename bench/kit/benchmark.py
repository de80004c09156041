"""traind beside PyTorch, on the same models, batches and optimisers."""

import json
import sys
from dataclasses import dataclass, replace

from host import KIT, Command, Json, Stage, train
from report import Report, mib

LEAST_SPEED, MOST_MEMORY = 1.0, 0.8  # On a GPU, as shares of PyTorch's best.
LR = 1e-4
SECONDS_EACH, SECONDS_COMPILED = 90, 180


@dataclass(frozen=True)
class Workload:
    model: str
    batch: int
    size: int = 224
    classes: int = 1000
    optimizer: str = "sgd"
    warmup: int = 5
    steps: int = 30

    def small(self) -> "Workload":
        return replace(self, batch=2, size=64, warmup=1, steps=2)


WORKLOADS = {
    workload.model: workload
    for workload in (
        Workload("resnet50", 256),
        Workload("efficientnet_b0", 256),
        Workload("densenet121", 128),
        Workload("vit_base_patch16_224", 128, optimizer="adamw"),
        Workload("unet3d", 2, size=128, classes=3),
    )
}


def add_figures(report: Report, name: str, figures: Json) -> Json:
    report.add(name, True, f"{figures['samples_per_second']:,.1f} samples/s, {mib(figures['peak_bytes'])}", figures)
    return figures


def time_traind(report: Report, stage: Stage, device: str, work: Workload) -> Json:
    """Its time includes making and uploading each batch, which PyTorch's does not."""
    name = f"{work.model}, traind"
    job = {
        "model": {"name": work.model, "num_classes": work.classes},
        "data": {"format": "synthetic", "samples": (work.warmup + work.steps + 1) * work.batch},
        "size": work.size,
        "batch": work.batch,
        "epochs": 1,
        "precision": "fp32" if device == "cpu" else "bf16",
        "optimizer": {"name": work.optimizer, "lr": LR},
    }
    trained = train(stage.within(SECONDS_EACH), device, job)
    # The last step is left out: with none queued behind it, it is collected at another point.
    first, *_, last = (step["elapsed_seconds"] for step in trained.steps[work.warmup - 1 : -1])
    # Each is what peer.py's figure covers: the whole process on a CPU, and the allocator on a GPU.
    peak = trained.job["planned_bytes"] if device == "cpu" else trained.job["memory"]["max_cached_bytes"]
    report.add_memory(work.model, trained)
    return add_figures(
        report, name, {"samples_per_second": work.steps * work.batch / (last - first), "peak_bytes": int(peak)}
    )


def time_pytorch(stage: Stage, device: str, work: Workload, compiled: bool) -> Json:
    command: Command = [sys.executable, KIT / "peer.py", work.model, "--device", device.replace("hip", "cuda")]
    command += [f"--{option}={value}" for option, value in vars(work).items() if option != "model"]
    command += [f"--lr={LR}", *(["--compile"] if compiled else [])]
    figures: Json = json.loads(stage.within(SECONDS_COMPILED if compiled else SECONDS_EACH).run(command, capture=True))
    return figures


def add_ratios(report: Report, name: str, ours: Json, peers: dict[str, Json], judged: bool) -> None:
    speed = ours["samples_per_second"] / max(peer["samples_per_second"] for peer in peers.values())
    memory = ours["peak_bytes"] / min(peer["peak_bytes"] for peer in peers.values())
    detail = f"{speed:.2f} of the speed and {memory:.2f} of the memory of the best of: {', '.join(peers)}"
    passed = not judged or (speed >= LEAST_SPEED and memory <= MOST_MEMORY)
    report.add(name, passed, detail, {"speed_ratio": speed, "memory_ratio": memory})


def benchmark(report: Report, stage: Stage, device: str, models: list[str], modes: list[str]) -> None:
    """Every model's quick runs come before any torch.compile, which is what may run out of time."""
    ours: dict[Workload, Json] = {}
    for model in models:
        work = WORKLOADS[model].small() if device == "cpu" else WORKLOADS[model]
        with report.going_on(f"{model}, traind"):
            ours[work] = time_traind(report, stage, device, work)

    peers: dict[Workload, dict[str, Json]] = {work: {} for work in ours}
    for mode in modes:
        for work in ours:
            with report.going_on(name := f"{work.model}, PyTorch {mode}"):
                peers[work][mode] = add_figures(report, name, time_pytorch(stage, device, work, mode == "compiled"))

    for work, figures in ours.items():
        if peers[work]:
            add_ratios(report, f"{work.model}, ratios", figures, peers[work], judged=device != "cpu")
