"""Data reaches the daemon from outside its data roots, and stays for as long as a job needs it."""

import hashlib
import json
import os
import shutil
import signal
import time
import tracemalloc

import numpy as np
import pytest

import traind
from harness import SHARED, Daemon, Trainctl, finish, light_job, mount_tmpfs, until, with_own_mounts
from sample_data import write_image_folder
from uploading import Wire, files_in, place_of, stored_files, uploaders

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


def write_noise(folder, sizes, seed=0):
    random = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    for index, size in enumerate(sizes):
        (folder / f"{index}.bin").write_bytes(random.bytes(size))
    return folder


def create(client, *entries):
    """Sends a listing of (contents, path) as its one page, and none of its files. Returns the last answer."""
    page = b"".join(b"%b %d %b\0" % (hash_of(contents).encode(), len(contents), path) for contents, path in entries)
    send_blob(client, page)
    body = json.dumps({"pages": [hash_of(page)]}).encode()
    return list(traind.transport.messages_in(client._transport.stream("POST", "uploads:create", body=body)))[-1]


def send_blob(client, contents, name=None):
    form = traind.files.form_of({name or f"{hash_of(contents)}-{len(contents)}": [contents]}, "boundary")
    return client._transport.call("POST", "blobs", body=form, content_type="multipart/form-data; boundary=boundary")


def hash_of(contents):
    return hashlib.sha256(contents).hexdigest()


@pytest.mark.parametrize(
    "names",
    [[], [""], ["../a"], ["/a"], ["a/./b"], ["a//b"], ["a/"], ["a" * 256], ["a", "a.b", "a/b"], ["a/b", "a"]],
    ids=lambda names: str(names)[:20],
)
def test_a_bad_path_is_refused_and_leaves_nothing(daemon, client, names):
    before = stored_files(daemon)
    for send in (
        lambda: client._upload_files({name: [b"1"] for name in names}),
        lambda: create(client, *((b"1", name.encode()) for name in names)),
    ):
        with pytest.raises(traind.Error) as refusal:
            send()
        assert refusal.value.status == "INVALID_ARGUMENT"
        assert stored_files(daemon) == before


def test_the_daemon_verifies_each_blob(client):
    claimed = f"{hash_of(b'true')}-4"
    assert send_blob(client, b"fake", claimed)["mismatched"] == [hash_of(b"true")]
    assert create(client, (b"true", b"a"))["missing"] == [{"sha256": hash_of(b"true"), "offset": "0"}]
    send_blob(client, b"tr", claimed)
    send_blob(client, b"e", f"{claimed}-3")  # It would leave a gap.
    assert create(client, (b"true", b"a"))["missing"][0]["offset"] == "2"
    send_blob(client, b"rue", f"{claimed}-1")
    assert create(client, (b"true", b"a"))["upload"]["bytes"] == "4"
    for name in ("../../token-4", f"{claimed}-4", f"{claimed}-x", hash_of(b"true")):
        with pytest.raises(traind.Error, match=r"blob|offset"):
            send_blob(client, b"true", name)


@pytest.mark.filterwarnings("ignore:.*link")
def test_a_folder_is_sent_without_its_secrets(daemon, tmp_path):
    folder = write_noise(tmp_path / "set", [10, 0, 10])
    for name in (".env", ".git/config", "__MACOSX/a", "empty/.DS_Store", "../outside/b", os.fsdecode(b"caf\xe9\n")):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(repr(name))
    for link, target in {"linked": "../outside", "same": "0.bin", "broken": "nowhere"}.items():
        (folder / link).symlink_to(target)
    (uri,) = {upload(folder) for upload in uploaders(daemon)}
    sent = files_in(place_of(daemon, uri))
    assert sent.keys() == {"0.bin", "1.bin", "2.bin", "empty", "linked/b", "same", os.fsdecode(b"caf\xe9\n")}
    assert sent["same"] == sent["0.bin"] == (folder / "0.bin").read_bytes()

    for target, cause in {".env": "hidden", ".git": "hidden", "..": "which holds it", "/dev/null": "neither"}.items():
        (folder / "link").symlink_to(target)
        for upload in uploaders(daemon):
            with pytest.raises(ValueError, match=cause):
                upload(folder)
        (folder / "link").unlink()
    (folder / "link").symlink_to(".env")
    assert (place_of(daemon, daemon.ctl("upload", folder, "--hidden-links").stdout.strip()) / "link").exists()
    (named,) = {upload(folder / ".env") for upload in uploaders(daemon)}
    assert named.endswith("/.env")


@pytest.mark.parametrize("sender", ["trainctl", "python"])
def test_a_second_upload_sends_only_what_changed(daemon, tmp_path, sender):
    if not (SHARED / "data/pets").is_dir():
        pytest.skip("needs ../shared/data/pets")
    pets = shutil.copytree(SHARED / "data/pets/train", tmp_path / "pets", copy_function=shutil.copyfile)
    size = sum(map(len, files_in(pets).values()))
    with Wire(daemon, sender) as wire:
        first = wire.upload(pets)
        largest = max(pets.glob("*/*"), key=lambda path: path.stat().st_size)
        largest.write_bytes(largest.read_bytes() + sender.encode())
        wire.count = 0
        second = wire.upload(pets)
        print(f"{wire.count} of {size} bytes crossed the wire, for a photo of {largest.stat().st_size}")
        assert largest.stat().st_size < wire.count < size / 100
    assert first != second
    assert files_in(place_of(daemon, second)) == files_in(pets)


@pytest.mark.parametrize("sender", ["trainctl", "python"])
def test_an_upload_goes_on_in_the_middle_of_a_file_after_its_daemon_is_killed(tmp_path, sender):
    folder = write_noise(tmp_path / "set", [50_000] * 20 + [16 << 20])
    (folder / "20.bin").rename(folder / "large.bin")
    with Daemon(tmp_path) as daemon, Wire(daemon, sender) as wire:

        def kill():
            until(
                lambda: any(part.stat().st_size > 6 << 20 for part in daemon.ctl.state.glob("uploads/.blobs/*/*.part"))
            )
            daemon.stop(signal.SIGKILL)
            # As a loss of power may.
            next(daemon.ctl.state.glob(f"uploads/.blobs/*/{hash_of((folder / '3.bin').read_bytes())}*")).write_text("")
            daemon.start()
            wire.count = 0

        wire.after(10 << 20, kill)
        uri = wire.upload(folder)
        assert 6 << 20 < wire.count < 11 << 20
        assert files_in(place_of(daemon, uri)) == files_in(folder)


def test_a_killed_upload_is_listed_and_goes_on(daemon, client, tmp_path):
    folder = write_noise(tmp_path / "half", [40_000] * 200, seed=1)
    before = stored_files(daemon)
    with Wire(daemon, "trainctl") as wire:
        wire.after(6 << 20, lambda: until(lambda: len(stored_files(daemon) - before) > 120) and process.kill())
        with wire.start("upload", folder) as process:
            finish(process, -signal.SIGKILL)
        assert [upload.finished for upload in client.uploads() if upload.source == "half"] == [False]
        wire.count = 0
        uri = wire.upload(folder)
        assert wire.count < 5.5e6
    assert files_in(place_of(daemon, uri)) == files_in(folder)


@pytest.mark.parametrize("sender", ["trainctl", "python"])
def test_a_file_that_changes_while_it_is_sent_is_named(daemon, tmp_path, sender):
    folder = write_noise(tmp_path, [1000, 1000], seed=len(sender))
    with Wire(daemon, sender) as wire:
        wire.upon(
            hash_of((folder / "0.bin").read_bytes()).encode(), lambda: (folder / "1.bin").write_bytes(b"x" * 1000)
        )
        with pytest.raises(ValueError, match=r"1\.bin changed while it was being sent"):
            wire.upload(folder)
        assert files_in(place_of(daemon, wire.upload(folder))) == files_in(folder)


def test_two_clients_send_the_same_files_at_once(daemon, client, tmp_path):
    folder = write_noise(tmp_path, [8 << 20] + [3000] * 100, seed=2)
    with daemon.ctl.start("upload", folder) as one, daemon.ctl.start("upload", folder) as other:
        (uri,) = {client.upload(folder), finish(one).stdout.strip(), finish(other).stdout.strip()}
    assert files_in(place_of(daemon, uri)) == files_in(folder)


def test_an_upload_serves_only_those_who_have_sent_it(daemon, client, tmp_path):
    ada, bob = (traind.Client(state_dir=daemon.ctl.state, token=client.create_token(n).token) for n in ("ada", "bob"))
    folder = save(tmp_path / "set", ARRAYS | {"x": ARRAYS["x"] + 5})
    before = stored_files(daemon)
    uri = ada.upload(folder)
    with pytest.raises(traind.Error, match=f"there is no {uri}"):
        bob.plan(job_on(train=uri))
    with pytest.raises(traind.Error, match="only its owner or an admin"):
        bob.delete_upload(uri)
    assert len(create(bob, *((one, name.encode()) for name, one in sorted(files_in(folder).items())))["missing"]) == 2
    with pytest.raises(traind.Error, match=f"there is no {uri}"):
        bob.plan(job_on(train=uri))

    assert bob.upload(folder) == uri
    assert {upload.owner for upload in client.uploads() if upload.uri == uri} == {"ada", "bob"}
    assert len({path.stat().st_ino for path in stored_files(daemon) - before if path.stat().st_size > 16_000}) == 2
    ada.delete_upload(uri)
    job = bob.run(job_on(train=uri) | {"max_steps": 0}, progress=False)
    assert [upload.jobs for upload in client.uploads(owner="bob")] == [[job.id]]
    assert f"job {job.id} names {uri}" in daemon.ctl.refusal("uploads", "delete", uri)
    assert job.id in daemon.ctl("uploads").stdout
    bob.delete(job)
    daemon.ctl("uploads", "delete", uri)
    assert not [path for path in stored_files(daemon) - before if path.stat().st_size > 1000]


def test_what_no_job_names_expires(tmp_path):
    with Daemon(tmp_path) as daemon:
        client = traind.Client(state_dir=daemon.ctl.state)
        named = client.upload(ARRAYS)
        client.run(job_on(train=named) | {"max_steps": 0}, progress=False)
        kept = stored_files(daemon)
        client.upload({"x": np.ones(3)})
        send_blob(client, b"loose")
        send_blob(client, b"ha", f"{hash_of(b'half')}-4")
        create(client, (b"half", b"unfinished"))
        for path in (daemon.ctl.state / "uploads").rglob("*"):
            os.utime(path, (0, time.time() - 7.1 * 86400), follow_symlinks=False)
        old = stored_files(daemon)
        fresh = client.upload({"x": np.zeros(3)})
        kept |= stored_files(daemon) - old
        daemon.stop()
        daemon.start()
        until(lambda: stored_files(daemon) == kept)
        assert {upload.uri: upload.expire_time is None for upload in client.uploads()} == {named: True, fresh: False}


@pytest.mark.slow
@with_own_mounts
def test_an_upload_leaves_room_for_checkpoints(tmp_path):
    mount_tmpfs(tmp_path / "state", "280M")
    with Daemon(tmp_path) as daemon:
        folder = write_noise(tmp_path / "set", [15 << 20] * 2)
        for upload in uploaders(daemon):
            with pytest.raises((ValueError, traind.Error), match=r"256\.0 MiB is kept for checkpoints"):
                upload(folder)
        with pytest.raises(traind.Error, match="kept for checkpoints"):
            traind.Client(state_dir=daemon.ctl.state).upload({"x": np.zeros(30 << 20, np.uint8)})
        until(lambda: not stored_files(daemon))
        shutil.copy(folder / "0.bin", folder / "1.bin")
        assert daemon.ctl.json("upload", folder)["bytes"] == str(30 << 20)


def test_an_upload_past_the_limits_is_refused_before_it_is_read(daemon, tmp_path):
    for index in range(5):
        with (tmp_path / f"{index}.bin").open("wb") as file:
            file.truncate(1 << 40)
    for upload in uploaders(daemon):
        with pytest.raises(ValueError, match="an upload has at most 4000000 files"):
            upload(tmp_path)


@pytest.mark.slow
def test_more_copies_of_a_file_than_it_can_have_links(daemon, tmp_path):
    for index in range(66_000):
        (tmp_path / f"{index}.txt").write_text("0")
    sent = files_in(place_of(daemon, daemon.ctl("upload", tmp_path).stdout.strip()))
    assert (len(sent), set(sent.values())) == (66_000, {b"0"})


@pytest.mark.slow
def test_the_pets_train_from_a_folder_that_the_daemon_cannot_see(daemon, tmp_path):
    if not (SHARED / "data/pets").is_dir():
        pytest.skip("needs ../shared/data/pets")
    shutil.copytree(SHARED / "data/pets", tmp_path / "pets")
    data = {"train": "pets/train", "validation": "pets/val"}
    job = {"model": {"name": "resnet18"}, "data": data, "size": 32, "epochs": 1}
    token = {"TRAIND_TOKEN": (daemon.ctl.state / "token").read_text().strip(), "TRAIND_ADDRESS": daemon.grpc}
    laptop = Trainctl(tmp_path)
    assert "data root" in laptop.refusal("run", job | {"data": {"train": str(tmp_path / "pets/train")}}, env=token)
    ended = laptop.json("run", job, "--upload", "-o", "model.onnx", env=token)
    assert (ended["train_samples"], ended["validation"]["samples"]) == (600, 200)
    assert (tmp_path / "model.onnx").stat().st_size > 40e6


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
        ({"x": np.broadcast_to(0, (2**30, 2**20))}, "over 4096 GiB"),
        ([], "no samples"),
    ],
)
def test_data_that_makes_no_arrays_is_refused_by_name(daemon, client, data, message):
    with pytest.raises(ValueError, match=message):
        client.upload(data)
    until(lambda: not list(daemon.ctl.state.glob("staging/call.*")))
