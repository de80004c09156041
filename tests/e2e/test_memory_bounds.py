"""Whatever the size of a job's data, classes, lists or graph, each process stays within its plan or a constant.

docs/memory.md states the constants. Each case is drawn from a seed, and is run at its usual size and at ten times that.
"""

import io
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
import pytest
from nibabel.orientations import axcodes2ornt, inv_ornt_aff
from PIL import Image

import graphs
import named_graphs
from graphs import node
from harness import BIN, ROOT, TIMEOUT, environment, process_status, until
from sample_data import write_coco

MIB = 2**20
DAEMON_BYTES = 96 * MIB
TRAINCTL_BYTES = 64 * MIB
PYTHON_CLIENT_BYTES = 96 * MIB

# A process starts with the peak of its parent, so that is a small one, and not pytest.
MEASURE = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(status, usage.ru_maxrss, file=sys.stderr)
"""
PYTHON_CLIENT = """
import sys, traind
state, job, inputs, masks = sys.argv[1:]
client = traind.Client(state_dir=state)
assert not any(one.error for one in client.predict(job, inputs, output=masks or None).predictions)
"""


@dataclass
class Case:
    job: dict
    inputs: Path
    has_masks: bool = False


def about(random, usual):
    """From half of it to all of it."""
    return int(random.integers(usual // 2, usual + 1))


def pooling_classifier(folder, channels, classes):
    nodes = [
        node("Conv", "x conv.weight", "a"),
        node("GlobalAveragePool", "a", "b"),
        node("Flatten", "b", "c"),
        node("Gemm", "c fc.weight", "y", transB=1),
    ]
    weights = {"conv.weight": (4, channels, 1, 1), "fc.weight": (classes, 4)}
    model = graphs.model_of(nodes, weights, ("batch", channels, "height", "width"), ("batch", classes))
    return graphs.save(model, folder / "model.onnx")


def photo(random, height, width, **options):
    file = io.BytesIO()
    Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8)).resize((width, height)).save(file, **options)
    return file.getvalue()


def write_arrays(folder, x, y):
    (folder / "set").mkdir()
    np.save(folder / "set/x.npy", x.astype(np.float32))
    np.save(folder / "set/y.npy", y)
    return {"format": "npy", "train": str(folder / "set"), "validation_fraction": 0.25}


def listed_photos(folder, random, scale):
    """Many photos of many classes, most of them in a validation list."""
    count, classes = about(random, 6000 * scale), about(random, 1000 * scale)
    content = photo(random, 8, 8, format="png")
    names = [f"class-{index % classes:05}/{'long-' * (index % 9)}{index}.png" for index in range(count)]
    for name in names:
        (folder / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "set" / name).write_bytes(content + name.encode())
    (folder / "list.txt").write_text("\n".join(names[classes:]))
    (folder / "inputs").mkdir()
    for index in range(about(random, 200 * scale)):
        (folder / f"inputs/{index}.png").write_bytes(content)
    data = {"train": str(folder / "set"), "validation_list": [str(folder / "list.txt")]}
    return Case({"model": pooling_classifier(folder, 3, classes), "data": data, "size": 8}, folder / "inputs")


def uneven_photos(folder, random, scale):
    """Small photos, and last a few that are large, long or costly to decode."""
    for index in range(12):
        height = about(random, 1600) if index >= 8 else 16
        width = about(random, 1_000_000 * scale) // height if index >= 8 else 16
        options = [{"format": "jpeg", "progressive": True}, {"format": "png"}, {"format": "webp"}, {"format": "bmp"}]
        path = folder / f"set/{index % 2}/{index:02}.{options[index % 4]['format']}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(photo(random, height, width, **options[index % 4]))
    data = {"train": str(folder / "set"), "validation": str(folder / "set")}
    job = {"model": pooling_classifier(folder, 3, 2), "data": data, "size": about(random, 64), "batch": 6}
    return Case(job, folder / "set")


def many_rows(folder, random, scale):
    """An array of many small samples and many classes, all of which are predicted."""
    count, classes, channels = about(random, 500 * scale), about(random, 1000), about(random, 8)
    data = write_arrays(folder, random.normal(size=(count, channels, 2, 3)), random.integers(0, classes, count))
    return Case({"model": pooling_classifier(folder, channels, classes), "data": data}, folder / "set/x.npy")


def large_masks(folder, random, scale):
    """A few large images, with a label for each pixel."""
    x = random.normal(size=(8, 1, 2 * about(random, 128), 2 * about(random, 128 * scale)))
    data = write_arrays(folder, x, (x[:, 0] > 0).astype(np.uint8) * 255)
    model = graphs.save(graphs.segmenter(), folder / "model.onnx")
    return Case({"model": model, "data": data, "batch": 2}, folder / "set/x.npy", has_masks=True)


def images_with_masks(folder, random, scale):
    """Of kinds that are streamed, decoded whole, or turned."""
    exif = Image.Exif()
    exif[0x0112] = 6
    kinds = [{"format": "png"}, {"format": "bmp"}, {"format": "jpeg", "progressive": True, "exif": exif}]
    for name in ("images", "masks"):
        (folder / "set" / name).mkdir(parents=True)
    for index, options in enumerate(kinds):
        height = about(random, 1600)
        width = about(random, 1_000_000 * scale) // height
        (folder / f"set/images/{index}.{options['format']}").write_bytes(photo(random, height, width, **options))
        mask = Image.fromarray(np.eye(4, dtype=np.uint8)).resize((width, height), Image.NEAREST)
        mask.rotate(90 * ("exif" in options), expand=True).save(folder / f"set/masks/{index}.png")
    model = graphs.save(graphs.segmenter(), folder / "model.onnx") | {"in_channels": 1}
    data = {"train": str(folder / "set"), "validation": str(folder / "set")}
    job = {"model": model, "data": data, "size": 128, "batch": 2, "validation": {"overlap": 0}}
    return Case(job, folder / "set/images", has_masks=True)


def photos_with_boxes(folder, random, scale):
    """Crowded ones, which are trained on in crops and mosaics."""
    side = about(random, 400 * scale**0.5)

    def crowded():
        corners = random.integers(0, side - 8, (about(random, 300 * scale), 2))
        return random.integers(0, 256, (side, side, 3), np.uint8), [(x, y, 8, 8, int(x) % 20) for x, y in corners]

    path = write_coco(folder / "set", (crowded() for _ in range(4)))
    data = {"train": path, "validation": path, "augment": {"crop_size": [64]}}
    return Case({"model": {"name": "detector", "filters": [8]}, "data": data, "size": 192, "batch": 2}, folder / "set")


def turned_volumes(folder, random, scale):
    """Scans of several shapes, orientations and channels, which are resampled."""
    channels, classes = about(random, 3), about(random, 8)
    for index, axes in enumerate(random.permutation(["RAS", "LPS", "SAR", "PIL"])[:3]):
        shape = tuple(random.permutation([about(random, 24), about(random, 64), about(random, 64 * scale)]))
        affine = inv_ornt_aff(axcodes2ornt(axes), shape)
        labels = random.integers(0, classes, shape, np.uint16) * 100
        for kind, voxels in (("labelsTr", labels), ("imagesTr", np.stack([labels] * channels, -1))):
            (folder / "set" / kind).mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(voxels, affine), folder / f"set/{kind}/{index}.nii")
    spacing = list(random.uniform(0.8, 1.6, 3))
    data = {"format": "volumes", "train": str(folder / "set"), "validation": str(folder / "set"), "spacing": spacing}
    job = {"model": {"name": "unet3d", "filters": [2, 4]}, "data": data, "size": 16, "validation": {"overlap": 0}}
    return Case(job, folder / "set/imagesTr", has_masks=True)


def many_volumes(folder, random, scale):
    """Small scans with a file for each channel."""
    for index in range(about(random, 100 * scale)):
        labels = random.integers(0, 2, (4, 4, 4), np.uint8)
        for name in (f"labelsTr/{index}", f"imagesTr/{index}_0000", f"imagesTr/{index}_0001"):
            (folder / "set" / name).parent.mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(labels, np.eye(4)), folder / f"set/{name}.nii.gz")
    data = {"format": "volumes", "train": str(folder / "set")}
    job = {"model": {"name": "unet3d", "filters": [2, 4]}, "data": data, "size": 4}
    return Case(job, folder / "set/imagesTr", has_masks=True)


def perceptron_case(folder, random, widths):
    nodes, weights = [], {}
    for index in range(len(widths) - 1):
        result = "y" if index == len(widths) - 2 else f"h{index + 1}"
        nodes.append(node("Gemm", f"{f'h{index}' if index else 'x'} {index}.weight", f"a{index}", transB=1))
        nodes.append(node("Tanh", f"a{index}", result))
        weights[f"{index}.weight"] = (widths[index + 1], widths[index])
    model = graphs.model_of(nodes, weights, ("batch", widths[0]), ("batch", widths[-1]))
    data = write_arrays(folder, random.normal(size=(16, widths[0])), random.normal(size=(16, widths[-1])))
    job = {"model": graphs.save(model, folder / "model.onnx"), "data": data, "batch": 4, "optimizer": {"lr": 0}}
    return Case(job, folder / "set/x.npy")


def long_graph(folder, random, scale):
    return perceptron_case(folder, random, [4] * about(random, 250 * scale))


def chain_case(folder, random, kinds):
    """Each node reads the one before it, and a binary one also one of the ten before that."""
    nodes = [node("Gemm", "x fc.weight", "0", transB=1)]
    for index, kind in enumerate(kinds):
        other = f" {max(index - about(random, 10), 0)}" if kind in ("Add", "Mul") else ""
        nodes.append(node(kind, f"{index}{other}", f"{index + 1}"))
    nodes.append(node("Tanh", f"{len(kinds)}", "y"))
    model = graphs.model_of(nodes, {"fc.weight": (64, 4)}, ("batch", 4), ("batch", 64))
    data = write_arrays(folder, random.normal(size=(16, 4)), random.normal(size=(16, 64)))
    job = {"model": graphs.save(model, folder / "model.onnx"), "data": data, "batch": 4, "optimizer": {"lr": 0}}
    return Case(job, folder / "set/x.npy")


def fused_graph(folder, random, scale):
    """Many nodes that make few kernels."""
    return chain_case(
        folder, random, random.choice(["Relu", "Tanh", "Sigmoid", "Identity"], about(random, 500 * scale))
    )


def tangled_graph(folder, random, scale):
    """The worker searches for its smallest plan."""
    kinds = [kind for _ in range(about(random, 50 * scale)) for kind in (random.choice(["Add", "Mul"]), "Softmax")]
    case = chain_case(folder, random, kinds)
    case.job["memory"] = {"budget": "min"}
    return case


def large_weights(folder, random, scale):
    """Most of the model is one tensor, which no process has room to hold twice."""
    return perceptron_case(folder, random, [8, about(random, 2048), about(random, 4096 * scale), 3])


def built_in_model(folder, random, scale):
    """Its head grows with the classes."""
    classes = about(random, 5000 * scale)
    data = write_arrays(folder, random.normal(size=(8, 3, 8, 8)), np.arange(8) % 2)
    job = {"model": {"name": "resnet18", "num_classes": classes}, "data": data, "batch": 2}
    return Case(job, folder / "set/x.npy")


def long_sentences(folder, random, scale):
    """Named inputs of every type, for a graph with its own loss."""
    arrays = named_graphs.sentences(about(random, 200), about(random, 20_000 * scale))
    data = {"train": named_graphs.write_arrays(folder / "set", arrays), "validation_fraction": 0.3}
    model = graphs.save(named_graphs.bag_of_words(), folder / "model.onnx")
    return Case({"model": model, "data": data, "batch": 16, "optimizer": {"lr": 0}}, folder / "set")


def long_table(folder, random, scale):
    """Its columns are the inputs."""
    count = about(random, 30_000 * scale)
    rows = np.column_stack([random.normal(size=(count, 3)), random.integers(0, 2, (count, 2))])
    np.savetxt(folder / "set.csv", rows, "%g", ",", header="pulse,weight,outcome,site,smokes", comments="")
    model = graphs.save(named_graphs.clinic(has_photo=False, has_loss=True), folder / "model.onnx")
    return Case({"model": model, "data": {"train": str(folder / "set.csv")}, "batch": 512}, folder / "set.csv")


def peak_of(pid):
    return int(process_status(pid).get("VmHWM", "0").split()[0]) * 1024


@contextmanager
def watching_workers(daemon):
    """Gives the peak of each worker, by its process id."""
    peaks, done = {}, threading.Event()

    def watch():
        while not done.wait(0.005):
            for pid in daemon.worker_pids():
                # Until it has started the worker's program, it shows the daemon's memory.
                if process_status(pid).get("Name") == "traind-worker" and (peak := peak_of(pid)):
                    peaks[pid] = peak

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()


def peak_of_command(folder, *command):
    result = subprocess.run(
        [sys.executable, "-Sc", MEASURE, *map(os.fspath, command)],
        cwd=folder,
        env=environment(PYTHONPATH=str(ROOT / "client/python")),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        timeout=TIMEOUT,
        check=True,
    )
    status, kibibytes = result.stderr.split()[-2:]
    assert status == "0", result.stderr
    return int(kibibytes) * 1024


CASES = [
    listed_photos,
    uneven_photos,
    many_rows,
    large_masks,
    pytest.param(images_with_masks, marks=pytest.mark.slow),
    pytest.param(photos_with_boxes, marks=pytest.mark.slow),
    turned_volumes,
    many_volumes,
    long_graph,
    fused_graph,
    tangled_graph,
    large_weights,
    built_in_model,
    pytest.param(long_sentences, marks=pytest.mark.slow),
    pytest.param(long_table, marks=pytest.mark.slow),
]


@pytest.mark.parametrize("scale", [1, pytest.param(10, marks=pytest.mark.slow)])
@pytest.mark.parametrize("make_case", CASES)
def test_every_process_keeps_to_its_bound(daemon, tmp_path, make_case, scale):
    ctl = daemon.ctl
    seed = int(os.environ.get("TRAIND_SEED", "0"))
    case = make_case(tmp_path, np.random.default_rng([seed, scale]), scale)
    measured = []

    def trainctl(command, *arguments):
        peak = peak_of_command(tmp_path, BIN / "trainctl", "--state-dir", ctl.state, command, *arguments, "--json")
        measured.append((f"trainctl {command}", peak, TRAINCTL_BYTES))

    def workers_peak(action, *arguments):
        """A worker may come and go between two looks at it. The action is then repeated."""

        def look():
            with watching_workers(daemon) as peaks:
                action(*arguments)
            return max(peaks.values(), default=0)

        return until(look)

    planned = int(ctl.json("plan", case.job)["peak_bytes"])
    measured.append(("planning", workers_peak(ctl, "plan", case.job), 2 * planned))

    job_id = ctl.submit(case.job | {"max_steps": 2})
    with watching_workers(daemon) as peaks:
        trainctl("wait", job_id)
    if peaks:  # A job too brief to be seen is measured as it goes on, below.
        measured.append(("training", max(peaks.values()), int(ctl.json("status", job_id)["planned_bytes"])))

    def pause_and_resume(longer):
        ctl.await_step(longer, 3)
        step = ctl.json("pause", longer)["step"]
        ctl("resume", longer)
        ctl.await_step(longer, step + 1)

    longer = ctl.submit(case.job | {"resume_from": f"job://{job_id}", "epochs": 10_000})
    measured.append(
        ("resuming", workers_peak(pause_and_resume, longer), int(ctl.json("cancel", longer)["planned_bytes"]))
    )

    commands = [["evaluate"], ["predict", case.inputs, "-o", "answers"], ["profile"], ["export", "-o", "trained.onnx"]]
    for command, *arguments in commands:
        peak = workers_peak(trainctl, command, job_id, *arguments)
        measured.append((command, peak, int(re.findall(r"has (\d+) bytes of \S+ reserved", daemon.log())[-1])))

    trainctl("history", job_id)
    trainctl("export", job_id, "-o", "weights.safetensors")
    python = [sys.executable, "-c", PYTHON_CLIENT, ctl.state, job_id, case.inputs, "masks" if case.has_masks else ""]
    measured.append(("the Python client", peak_of_command(tmp_path, *python), PYTHON_CLIENT_BYTES))
    measured.append(("the daemon", peak_of(daemon.process.pid), DAEMON_BYTES))

    lines = {f"{name}: {peak / MIB:.1f} MiB of {bound / MIB:.1f}": 0 < peak <= bound for name, peak, bound in measured}
    print(*lines, sep="\n")
    assert [line for line, holds in lines.items() if not holds] == []
