"""The picture of a plan, read back as geometry."""

import itertools
import re
from xml.etree import ElementTree

from harness import phased_job, tiny_job

SVG = "{http://www.w3.org/2000/svg}"


def draw(ctl, job, *arguments):
    plan = ctl.json("plan", job, "-o", "plan.svg", *arguments)
    return plan, ElementTree.parse(ctl.folder / "plan.svg").getroot()


def texts(picture):
    return " | ".join(element.text for element in picture.iter(f"{SVG}text"))


def edges(rectangle):
    x, y, width, height = (float(rectangle.get(name)) for name in ("x", "y", "width", "height"))
    return x, y, x + width, y + height


def test_buffers_are_named_never_overlap_and_add_up_to_the_peak(ctl):
    plan, picture = draw(ctl, tiny_job(size=64, batch=8))
    (phase,) = plan["phases"]
    assert plan["picture"] == "", "the picture is in its file only"
    rectangles = picture.findall(f"{SVG}g[@class='buffers']/{SVG}rect")
    names = {rectangle.findtext(f"{SVG}title").split()[0] for rectangle in rectangles}
    assert {tensor["layer"] for tensor in phase["largest_tensors"]} <= names

    boxes = [edges(rectangle) for rectangle in rectangles]
    for one, other in itertools.combinations(boxes, 2):
        width, height = (min(one[axis + 2], other[axis + 2]) - max(one[axis], other[axis]) for axis in (0, 1))
        assert min(width, height) < 0.03, (one, other)

    _, top, _, bottom = edges(picture.find(f"{SVG}rect[@class='well']"))
    peak_x = float(re.match(r"M([\d.]+)", picture.find(f"{SVG}path[@stroke-dasharray]").get("d"))[1])
    covered = sum(box[3] - box[1] for box in boxes if box[0] < peak_x < box[2]) / (bottom - top)
    live = int(phase["live_bytes"]) / int(phase["arena_bytes"])
    assert 0.97 * live < covered < 1.001 * live  # The thinnest buffers are left out.


def test_the_largest_phase_is_drawn_unless_another_is_named(ctl):
    job = phased_job([{"epochs": 1, "size": size} for size in (16, 128, 32)])
    assert "of phase 2 (size 128×128" in texts(draw(ctl, job)[1])  # noqa: RUF001
    assert "of phase 3 (size 32×32" in texts(draw(ctl, job, "--phase", 3)[1])  # noqa: RUF001

    before = (ctl.folder / "plan.svg").read_bytes()
    assert "there is no phase 4" in ctl.refusal("plan", job, "-o", "plan.svg", "--phase", 4)
    assert ".svg" in ctl.refusal("plan", job, "-o", "plan.png")
    assert (ctl.folder / "plan.svg").read_bytes() == before


def test_a_job_that_does_not_fit_or_does_not_train_is_drawn_too(ctl):
    ctl("plan", tiny_job(memory={"budget": "50MiB"}), "-o", "plan.svg", status=2)
    assert "budget 50.0 MiB" in texts(ElementTree.parse(ctl.folder / "plan.svg").getroot())
    assert "phase 1: size" in texts(draw(ctl, tiny_job(max_steps=0))[1])
