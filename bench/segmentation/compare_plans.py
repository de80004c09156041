"""Prints what `unet` and nnU-Net v2's planner choose for the same fingerprints, without training.

Run it in a Python that has scripts/requirements/nnunet.txt. Each set is a few empty scans, whose sizes and spacings are
made up around the medians that nnU-Net's paper gives for a public set.
"""

import contextlib
import io
import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import nibabel
import numpy
from compare_nnunet import TRAINCTL

BUDGETS = ("2GiB", "8GiB", "24GiB")
# The modality; the slices' pixels and their spacing; a scan's length; and the cases' slice thicknesses, in mm.
SETS = {
    "KiTS19": ("CT", (512, 512), 0.78, 410, (0.5, 0.5, 1, 2, 2.5, 3, 3, 5, 5, 5, 5)),
    "ACDC": ("MRI", (256, 216), 1.56, 90, (5, 5, 7, 10, 10, 10, 10, 10, 10, 10, 10)),
    "Prostate": ("MRI", (320, 320), 0.625, 72, (3.6, 3.6, 3.6, 3.6, 3.6, 3.6, 3.6, 4, 4, 4, 4)),
}

Case = tuple[list[int], list[float]]  # Its shape and spacing.


def write_empty_scan(path: Path, case: Case, mark: int) -> None:
    """A sparse file, with `mark` in a few voxels."""
    shape, spacing = case
    header = nibabel.Nifti1Header()
    header.set_data_dtype(numpy.uint8)
    header.set_data_shape(shape)
    header.set_zooms(spacing)
    header.set_sform(numpy.diag([*spacing, 1]))
    header.set_data_offset(352)
    with path.open("wb") as file:
        header.write_to(file)
        file.seek(352)
        file.write(bytes([mark] * 8))
        file.truncate(352 + int(numpy.prod(shape)))


def write_set(folder: Path, modality: str, cases: list[Case]) -> None:
    for name, ending in (("imagesTr", "_0000.nii"), ("labelsTr", ".nii")):
        (folder / name).mkdir(parents=True)
        for index, case in enumerate(cases):
            write_empty_scan(folder / name / f"case{index}{ending}", case, index + 1 if name == "imagesTr" else 1)
    labels = {"background": 0, "organ": 1, "lesion": 2}
    description = {"channel_names": {"0": modality}, "labels": labels, "numTraining": len(cases), "file_ending": ".nii"}
    (folder / "dataset.json").write_text(json.dumps(description))


def row(name: str, planner: str, spacing: Any, patch: Any, batch: int, strides: Any, memory: str) -> str:
    halvings = numpy.log2(numpy.prod(strides, axis=0))
    cells = [" x ".join(f"{number:.3g}" for number in numbers) for numbers in (spacing, patch, halvings)]
    return f"| {name} | {planner} | {' | '.join(cells)} | {batch} | {memory} |"


def plan_with_traind(name: str, folder: Path, budget: str, *options: str) -> str:
    job = {"model": {"name": "unet"}, "data": {"train": str(folder)}, "memory": {"budget": budget}}
    (folder / "job.json").write_text(json.dumps(job))
    trainctl: list[str | Path] = [TRAINCTL, "--state-dir", folder.parents[1] / "state", "--json"]
    command = [*trainctl, "plan", folder / "job.json", *options]
    plan = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    spec, peak = plan["spec"], f"{int(plan['peak_bytes']) / 2**30:.1f} GiB"
    planner = f"`unet`, {budget}, {spec['precision']}"
    return row(name, planner, spec["data"]["spacing"], spec["shape"], spec["batch"], spec["model"]["strides"], peak)


def plan_with_nnunet(name: str, folder: Path, cases: list[Case]) -> str:
    # It reads the environment as it is imported.
    from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner

    intensities = dict.fromkeys(("mean", "median", "std", "min", "max", "percentile_00_5", "percentile_99_5"), 1)
    fingerprint = {
        "shapes_after_crop": [shape for shape, _ in cases],
        "spacings": [spacing for _, spacing in cases],
        "median_relative_size_after_cropping": 1,
        "foreground_intensity_properties_per_channel": {"0": intensities},
    }
    preprocessed = Path(os.environ["nnUNet_preprocessed"], folder.name)  # noqa: SIM112
    preprocessed.mkdir(parents=True)
    (preprocessed / "dataset_fingerprint.json").write_text(json.dumps(fingerprint))
    with contextlib.redirect_stdout(io.StringIO()):
        plan = ExperimentPlanner(folder.name, suppress_transpose=True).plan_experiment()["configurations"]["3d_fullres"]
    strides = plan["architecture"]["arch_kwargs"]["strides"]
    return row(name, "nnU-Net, 8 GB, fp16", plan["spacing"], plan["patch_size"], plan["batch_size"], strides, "")


def main() -> None:
    print("| Set | Planner | Spacing | Patch | Halvings | Batch | Planned |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as root:
        os.environ |= {f"nnUNet_{name}": f"{root}/{name}" for name in ("raw", "preprocessed", "results")}
        for number, (name, (modality, pixels, spacing, length, thicknesses)) in enumerate(SETS.items(), 1):
            cases: list[Case] = [([round(length / one), *pixels], [one, spacing, spacing]) for one in thicknesses]
            folder = Path(root, f"raw/Dataset{number:03}_{name}")
            write_set(folder, modality, cases)
            print(plan_with_nnunet(name, folder, cases))
            for budget in BUDGETS:
                print(plan_with_traind(name, folder, budget))
            print(plan_with_traind(name, folder, "8GiB", "--for", "h100"), flush=True)


if __name__ == "__main__":
    main()
