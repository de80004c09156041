"""Huge images and volumes are validated and predicted in planned memory. `-s` prints peaks and CPU times."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import pointwise
from harness import BIN
from test_memory_bounds import (
    DAEMON_BYTES,
    MIB,
    TRAINCTL_BYTES,
    peak_of,
    peak_of_command,
    watching_workers,
)

BUDGET = 2 << 30
pytestmark = pytest.mark.slow


def train(ctl, axes, classes, size):
    write = pointwise.write_images if axes == 2 else pointwise.write_scans
    labels = pointwise.bands([64] * axes, classes, 2)
    job = pointwise.job(
        pointwise.nearest_number(ctl.folder / "net.onnx", classes, axes),
        write(ctl.folder / "set", {"a": (labels, labels)}),
        size,
        std=[1 / 255 if axes == 2 else 1],
    )
    return ctl.train(job | {"memory": {"budget": "2GiB"}, "validation": {"overlap": 0.25}})["id"]


def workers_seconds(daemon):
    """The processor time of those that have ended."""
    fields = Path(f"/proc/{daemon.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


def run_within_bounds(daemon, title, *arguments):
    before = workers_seconds(daemon)
    with watching_workers(daemon) as peaks:
        own = peak_of_command(daemon.ctl.folder, BIN / "trainctl", "--state-dir", daemon.ctl.state, *arguments)
    planned, peak = int(re.findall(r"has (\d+) bytes of \S+ reserved", daemon.log())[-1]), max(peaks.values())
    print(f"{title}: {peak / MIB:.0f} MiB of {planned / MIB:.0f} planned, {workers_seconds(daemon) - before:.1f} s")
    assert peak <= planned <= BUDGET
    assert own <= TRAINCTL_BYTES
    assert peak_of(daemon.process.pid) <= DAEMON_BYTES


def check(daemon, job, folder, labels, read_mask):
    ctl = daemon.ctl
    run_within_bounds(daemon, f"predict {labels.shape}", "predict", job, folder, "-o", "masks", "--overlay")
    assert np.array_equal(read_mask(ctl.folder / "masks"), labels)
    run_within_bounds(daemon, f"evaluate {labels.shape}", "evaluate", job, folder, "-o", "report.html")
    assert "Dice 1.0000" in (ctl.folder / "report.html").read_text()


@pytest.mark.parametrize("side", [5_000, 10_000])
def test_an_image(daemon, monkeypatch, side):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    job = train(daemon.ctl, 2, 2, 512)
    labels = pointwise.bands((side, side), 2, 700)
    folder = pointwise.write_images(daemon.ctl.folder / "large", {"a": (labels, labels)})
    check(daemon, job, folder, labels, lambda masks: Image.open(masks / "images/a.png"))


@pytest.mark.parametrize(("slices", "classes"), [(250, 3), (1000, 3), (150, 30)])
def test_a_volume(daemon, slices, classes):
    job = train(daemon.ctl, 3, classes, 128 if classes == 3 else 96)
    labels = pointwise.bands((512, 512, slices), classes, 7)
    folder = pointwise.write_scans(daemon.ctl.folder / "large", {"a": (np.float32(labels), labels)})
    check(daemon, job, folder, labels, lambda masks: pointwise.read_scan(masks / "imagesTr/a.nii"))
