"""Trains `unet` and nnU-Net v2 on the same cases, cores and wall time, and compares their Dice and peak memory.

Run it in a Python that has scripts/requirements/nnunet.txt. Each side predicts with its last weights, and this script
scores the predicted files. traind's time includes preprocessing and validation, and nnU-Net's does not. Memory is the
sum of the peak resident sets of a side's processes while it trains. The table also lists results that --out holds from
earlier runs.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy
from numpy.typing import NDArray
from PIL import Image

HERE = Path(__file__).resolve().parent
TRAINCTL = HERE.parents[1] / "build/bin/trainctl"
POLL_SECONDS = 0.2

Result = dict[str, Any]


@dataclass
class Case:
    image: Path
    mask: Path


@dataclass
class DataSet:
    name: str
    train: list[Case]
    test: list[Case]
    labels: dict[str, list[int]]  # The values that each class has in the masks, from the background on.
    ending: str

    @property
    def has_volumes(self) -> bool:
        return self.ending != ".png"

    def classes_in(self, mask: Path) -> NDArray[Any]:
        values = read(mask)
        classes = numpy.zeros(values.shape, numpy.uint8)
        for index, own in enumerate(self.labels.values()):
            classes[numpy.isin(values, own)] = index
        return classes


def read(path: Path) -> NDArray[Any]:
    if path.suffix == ".png":
        return numpy.asarray(Image.open(path).convert("L"))
    return numpy.asarray(nibabel.Nifti1Image.from_filename(path).dataobj)


def cases_in(images: Path, masks: Path) -> list[Case]:
    return [Case(image, masks / image.name) for image in sorted(images.iterdir())]


def nerves(data: Path) -> DataSet:
    train, test = (cases_in(data / f"nerves/{part}/images", data / f"nerves/{part}/masks") for part in ("train", "val"))
    return DataSet("nerves", train, test, {"background": [0], "myelin": [127, 128, 130], "axon": [233, 255]}, ".png")


def hippocampus(data: Path) -> DataSet:
    cases = cases_in(data / "volumes/imagesTr", data / "volumes/labelsTr")
    test = cases[4::5]
    labels = {"background": [0], "anterior": [1], "posterior": [2]}
    return DataSet("hippocampus", [case for case in cases if case not in test], test, labels, ".nii.gz")


def mean_dice(data: DataSet, predicted: Callable[[Case], NDArray[Any]]) -> float:
    """The mean over the test cases and the foreground classes."""
    scores = []
    for case in data.test:
        truth, answer = data.classes_in(case.mask), predicted(case)
        for index in range(1, len(data.labels)):
            labelled, found = truth == index, answer == index
            scores.append(2 * (labelled & found).sum() / (labelled.sum() + found.sum()))
    return float(numpy.mean(scores))


def peak_bytes_of_tree(pid: int) -> int:
    try:
        status = Path(f"/proc/{pid}/status").read_text().splitlines()
        children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    except OSError:
        return 0  # It has just ended.
    own = sum(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))
    return own + sum(peak_bytes_of_tree(int(child)) for child in children.split())


def run_measured(command: list[str | Path], output: Path, env: dict[str, str] | None = None) -> Result:
    start, peak = time.monotonic(), 0
    with output.open("w") as file, subprocess.Popen(command, stdout=file, env=env) as process:
        while process.poll() is None:
            peak = max(peak, peak_bytes_of_tree(process.pid))
            time.sleep(POLL_SECONDS)
    if process.returncode != 0:
        sys.exit(f"{command[0]} ended with status {process.returncode}; see {output}")
    return {"seconds": time.monotonic() - start, "peak_bytes": peak}


def run_traind(data: DataSet, folder: Path, seconds: float) -> Result:
    images, masks = ("imagesTr", "labelsTr") if data.has_volumes else ("images", "masks")
    for part, cases in (("train", data.train), ("test", data.test)):
        for name, files in ((images, [case.image for case in cases]), (masks, [case.mask for case in cases])):
            (folder / part / name).mkdir(parents=True)
            for file in files:
                shutil.copy(file, folder / part / name)
    keys = {"train": "train", "validation": "test"} | ({} if data.has_volumes else {"labels": data.labels})
    (folder / "job.json").write_text(json.dumps({"model": {"name": "unet"}, "data": keys, "max_seconds": seconds}))

    trainctl: list[str | Path] = [TRAINCTL, "--state-dir", folder / "state", "--json"]
    result = run_measured([*trainctl, "run", folder / "job.json"], folder / "trained.json")
    job = json.loads((folder / "trained.json").read_text())
    predict: list[str | Path] = ["predict", job["id"], folder / "test" / images, "--checkpoint", "latest"]
    subprocess.run([*trainctl, *predict, "-o", folder / "predicted"], check=True, stdout=subprocess.DEVNULL)
    spec = job["spec"]
    return result | {
        "dice": mean_dice(data, lambda case: data.classes_in(folder / "predicted" / case.image.name)),
        "steps": spec["steps"],
        "batch": spec["batch"],
        "patch": "x".join(map(str, spec["shape"])),
    }


def write_nnunet_dataset(data: DataSet, raw: Path) -> None:
    for name in ("imagesTr", "labelsTr", "imagesTs"):
        (raw / name).mkdir(parents=True)
    for case in data.train + data.test:
        image = raw / ("imagesTr" if case in data.train else "imagesTs") / case.image.name
        image = image.with_name(f"{image.name.removesuffix(data.ending)}_0000{data.ending}")
        if data.has_volumes:
            shutil.copy(case.image, image)
        else:
            Image.fromarray(read(case.image)).save(image)
    for case in data.train:
        if data.has_volumes:
            shutil.copy(case.mask, raw / "labelsTr")
        else:
            Image.fromarray(data.classes_in(case.mask)).save(raw / "labelsTr" / case.mask.name)
    description = {
        "channel_names": {"0": "zscore"},
        "labels": {name: index for index, name in enumerate(data.labels)},
        "numTraining": len(data.train),
        "file_ending": data.ending,
    }
    (raw / "dataset.json").write_text(json.dumps(description))


def run_nnunet(data: DataSet, folder: Path, seconds: float) -> Result:
    raw = folder / "raw/Dataset001_Compared"
    write_nnunet_dataset(data, raw)
    env = os.environ | {f"nnUNet_{name}": str(folder / name) for name in ("raw", "preprocessed", "results")}
    configuration = "3d_fullres" if data.has_volumes else "2d"

    def tool(name: str, *arguments: str | Path) -> None:
        command = [Path(sys.executable).with_name(f"nnUNetv2_{name}"), "-d", "1", "-c", configuration, *arguments]
        subprocess.run(command, env=env, check=True, stdout=subprocess.DEVNULL)

    tool("plan_and_preprocess", "-np", "1", "-npfp", "1")
    train: list[str | Path] = [sys.executable, HERE / "train_nnunet.py", "1", configuration, str(seconds)]
    result = run_measured(train, folder / "log", env | {"nnUNet_n_proc_DA": "0"})
    predicted = folder / "predicted"
    tool("predict", "-i", raw / "imagesTs", "-o", predicted, "-f", "all", "-device", "cpu", "-npp", "0", "-nps", "0")
    steps, batch, patch = (folder / "log").read_text().split()[-3:]
    dice = mean_dice(data, lambda case: read(predicted / case.image.name))
    return result | {"dice": dice, "steps": steps, "batch": batch, "patch": patch}


SETS = {"nerves": nerves, "hippocampus": hippocampus}
SIDES = {"traind": run_traind, "nnunet": run_nnunet}


def print_table(out: Path) -> None:
    print("| Set | Side | Patch | Batch | Steps | Time | Peak memory | Dice |\n" + "|---" * 8 + "|")
    for path in sorted(out.glob("*/*/result.json")):
        one = json.loads(path.read_text())
        print(
            f"| {path.parents[1].name} | {path.parent.name} | {one['patch']} | {one['batch']} | {one['steps']} "
            f"| {one['seconds']:.0f} s | {one['peak_bytes'] / 2**20:.0f} MiB | {one['dice']:.4f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds nerves/{train,val} and volumes/{imagesTr,labelsTr}")
    parser.add_argument("--out", type=Path, default=HERE.parents[1] / "build/segmentation")
    parser.add_argument("--seconds", type=float, default=600, help="for each side on each set")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    arguments = parser.parse_args()
    for name in arguments.sets:
        data = SETS[name](arguments.data)
        for side in arguments.sides:
            folder = arguments.out.resolve() / name / side
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            (folder / "result.json").write_text(json.dumps(SIDES[side](data, folder, arguments.seconds)))
    print_table(arguments.out)


if __name__ == "__main__":
    main()
