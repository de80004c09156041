"""Folders of data reach the daemon from outside its data roots, and stay for as long as a job needs them."""

import os
import time
import tracemalloc

import numpy as np
import pytest

import traind
from harness import Daemon, light_job, until
from sample_data import write_image_folder

RANDOM = np.random.default_rng(0)
ARRAYS = {"x": RANDOM.random((8, 1, 8, 8, 8), np.float32), "y": RANDOM.integers(0, 2, (8, 8, 8, 8))}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("uploads")) as running:
        yield running


@pytest.fixture
def client(daemon):
    return traind.Client(state_dir=daemon.ctl.state)


def job_on(**data):
    return {key: value for key, value in light_job(data=data).items() if key != "size"}


def place_of(daemon, uri):
    return daemon.ctl.state / "uploads" / uri.removeprefix("upload://")


def save(folder, arrays):
    folder.mkdir(exist_ok=True)
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    return folder


@pytest.mark.filterwarnings("ignore:8 of the 8 validation samples")
def test_an_upload_trains_as_its_folder_does(daemon, client, tmp_path):
    (save(tmp_path, ARRAYS) / ".DS_Store").write_text("")
    uri = daemon.ctl("upload", tmp_path).stdout.strip()
    assert (
        uri
        == client.upload(tmp_path)
        == client.upload(ARRAYS)
        == client.upload(list(zip(*ARRAYS.values(), strict=True)))
    )
    uploaded = client.run(job_on(), data=ARRAYS, validation_data=ARRAYS, progress=False)
    assert uploaded.spec["data"]["train"] == uploaded.spec["data"]["validation"] == uri
    local = str(save(daemon.ctl.folder / "arrays", ARRAYS))
    job = client.run(job_on(train=local, validation=local), progress=False)
    assert daemon.ctl.losses(job.id) == daemon.ctl.losses(uploaded.id)
    assert client.evaluate(job, uri).loss == job.validation.loss


def test_paths_inside_an_upload_serve_other_formats_and_cannot_leave_it(client, tmp_path):
    write_image_folder(tmp_path / "photos", 12)
    rows = [f"{path.relative_to(tmp_path)},{path.parent.name}x\n" for path in tmp_path.glob("photos/*/*")]
    (tmp_path / "table.csv").write_text("file,kind\n" + "".join(rows))
    uri, other = client.upload(tmp_path), client.upload(ARRAYS).removeprefix("upload://")

    def plan(train):
        data = {"train": train, "validation_fraction": 0}
        return client.plan({"model": {"name": "resnet18"}, "data": data, "size": 8, "batch": 4})

    assert [plan(f"{uri}/{path}").spec["data"]["format"] for path in ("photos/", "table.csv")] == [
        "image_folder",
        "table",
    ]
    refusals = {f"{uri}/../{other}": "leads outside", f"{uri}/absent": "has no absent"}
    for train, message in (
        refusals | dict.fromkeys(["upload://..", "upload://", "upload://abc"], "there is no")
    ).items():
        with pytest.raises(traind.Error, match=message):
            plan(train)


@pytest.mark.parametrize(
    "names", [[], [""], ["../a"], ["/a"], ["a/./b"], ["a//b"], ["a/"], ["a" * 256], ["a", "a/b"], ["a/b", "a"]], ids=str
)
def test_a_bad_path_is_refused_and_leaves_nothing(daemon, client, names):
    before = set(daemon.ctl.state.glob("uploads/*"))
    with pytest.raises(traind.Error) as refusal:
        client._upload_files({name: [b"1"] for name in names})
    assert refusal.value.status == "INVALID_ARGUMENT"
    assert set(daemon.ctl.state.glob("uploads/*")) == before
    assert not list(daemon.ctl.state.glob("staging/call.*"))


def test_an_upload_goes_after_a_day_unless_a_job_names_it(daemon, client):
    named, forgotten, fresh = (client.upload(ARRAYS | {"x": ARRAYS["x"] + shift}) for shift in (1, 2, 3))
    job = client.run(job_on(train=named) | {"max_steps": 0}, progress=False)
    for uri in (named, forgotten):
        os.utime(place_of(daemon, uri), (0, time.time() - 25 * 3600))
    client.upload(ARRAYS)
    assert [place_of(daemon, uri).exists() for uri in (named, forgotten, fresh)] == [True, False, True]
    client.delete(job)
    assert [place_of(daemon, uri).exists() for uri in (named, fresh)] == [False, True]


@pytest.mark.parametrize("is_data_set", [False, True])
def test_the_client_holds_a_few_samples_at_a_time(daemon, client, is_data_set):
    rows = np.broadcast_to(np.arange(2**14, dtype=np.float64), (2**9, 2**14))
    tracemalloc.start()
    uri = client.upload(({"x": row} for row in rows) if is_data_set else {"x": rows})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 << 20
    assert np.array_equal(np.load(place_of(daemon, uri) / "x.npy"), rows)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": np.zeros(3), "y": np.zeros(4)}, "x has 3, y has 4"),
        ({"ids": [[1, 2], [3, 4], [5]]}, "ids .* different lengths"),
        ([{"ids": [1, 2]}, {"ids": [3]}], r"ids has the shape \(1,\) in sample 1"),
        ([{"x": 1, "y": 1}, {"x": 1}], "sample 1 of `data` has no numbers for y"),
        ([{"y": 1}, {"y": 1.5}], "y is float32 in sample 1"),
        ({"../x": np.zeros(3)}, "cannot name a file"),
        ({"x": np.broadcast_to(0, (2**30, 2**10))}, "over 64 GiB"),
        ([], "no samples"),
    ],
)
def test_data_that_makes_no_arrays_is_refused_by_name(daemon, client, data, message):
    with pytest.raises(ValueError, match=message):
        client.upload(data)
    until(lambda: not list(daemon.ctl.state.glob("staging/call.*")))
