"""Downloads from a hub that fails, or moves on, and on a machine where the daemon has no home."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.numpy import load, save

from harness import ROOT, Daemon
from mock_hub import COMMIT, MockHub, hub_environment
from test_weights import SPECK, speck_job

WEIGHTS = "/lab/speck/resolve/main/model.safetensors"
OTHER_SPECK = save({name: 2 * tensor for name, tensor in load(SPECK).items()})
OLD_COMMIT = "0ld" * 13 + "0"


@pytest.fixture
def hub(tmp_path):
    with MockHub() as hub:
        hub.add("lab/speck", "model.safetensors", SPECK)
        hub.env = hub_environment(tmp_path / "hf", hub.url)
        hub.cache = tmp_path / "hf/hub/models--lab--speck"
        yield hub


def cached(folder, name="model.safetensors"):
    return (folder / "snapshots" / (folder / "refs/main").read_text() / name).read_bytes()


def test_a_busy_hub_is_asked_again_when_it_says(alone, hub):
    asked = []
    hub.before(WEIGHTS, lambda: asked.append(time.monotonic()) or (429, {"Retry-After": "1"}, b"slow down"))
    hub.before(WEIGHTS, lambda: asked.append(time.monotonic()) or (503, {}, b"busy"))
    alone("plan", speck_job(), env=hub.env)
    assert cached(hub.cache) == SPECK
    assert asked[1] - asked[0] >= 1


def test_a_download_goes_on_where_it_broke_off_behind_a_redirect(alone, hub):
    with MockHub() as storage:
        storage.answers["/blob"] = (200, {"ETag": '"one"'}, SPECK)
        storage.cuts["/blob"] = [100, 200]
        hub.add("lab/speck", "model.safetensors", b"moved", status=302, Location=f"{storage.url}/blob")
        alone("plan", speck_job(), env=hub.env)
    assert cached(hub.cache) == SPECK
    assert storage.ranges == ["bytes=100-", "bytes=300-"]
    assert not list(hub.cache.parent.rglob("*.incomplete*"))


@pytest.mark.parametrize("then", ["the same file", "another file", "no ranges"])
def test_the_next_worker_resumes_a_download_only_of_the_same_file(alone, hub, then):
    hub.add("lab/speck", "model.safetensors", SPECK, ETag='"one"')
    hub.cuts[WEIGHTS] = [len(SPECK) - 20]
    hub.before(WEIGHTS, lambda: None)
    hub.before(WEIGHTS, lambda: (429, {"Retry-After": "3600"}, b""))
    assert "answered 429; try again later" in alone.refusal("plan", speck_job(), env=hub.env)

    expected = OTHER_SPECK if then == "another file" else SPECK
    hub.add("lab/speck", "model.safetensors", expected, ETag='"two"' if then == "another file" else '"one"')
    hub.honours_ranges = then != "no ranges"
    hub.ranges.clear()
    alone("plan", speck_job(), env=hub.env)
    assert cached(hub.cache) == expected
    assert hub.ranges == [f"bytes={len(SPECK) - 20}-"]


@pytest.mark.slow
def test_a_hub_that_stays_broken_is_given_up(hub, tmp_path):
    hub.add("lab/busy", "config.json", b"", status=503)
    hub.add("lab/cut", "model.safetensors", SPECK[:100], Content_Length=len(SPECK))
    hub.honours_ranges = False
    with Daemon(tmp_path, env=hub.env) as daemon, ThreadPoolExecutor() as pool:
        busy, cut = pool.map(lambda name: daemon.ctl.refusal("plan", speck_job(f"hf://lab/{name}")), ["busy", "cut"])
    assert "answered 503" in busy
    assert "cannot download model.safetensors" in cut
    assert [path for path, _ in hub.requests].count("/lab/busy/resolve/main/config.json") == 5
    assert not list((tmp_path / "hf").rglob("*.safetensors"))


def test_the_reference_moves_only_once_the_new_weights_have_come(alone, hub):
    (hub.cache / "snapshots" / OLD_COMMIT).mkdir(parents=True)  # As timm leaves it, with the weights alone.
    (hub.cache / "snapshots" / OLD_COMMIT / "model.safetensors").write_bytes(OTHER_SPECK)
    (hub.cache / "refs").mkdir()
    (hub.cache / "refs/main").write_text(OLD_COMMIT)
    hub.add("lab/speck", "config.json", b"{}")
    hub.before(WEIGHTS, lambda: (403, {}, b""))
    alone("plan", speck_job(), env=hub.env)
    assert cached(hub.cache) == OTHER_SPECK

    alone("plan", speck_job(), env=hub.env)
    assert ((hub.cache / "refs/main").read_text(), cached(hub.cache)) == (COMMIT, SPECK)


def test_the_config_is_of_the_same_commit_as_the_weights(alone, hub):
    hub.add("lab/speck", "config.json", b'{"new": 1}')
    hub.before("/lab/speck/resolve/main/config.json", lambda: (200, {"X-Repo-Commit": OLD_COMMIT}, b"{}"))
    alone("plan", speck_job(), env=hub.env)
    assert (cached(hub.cache, "config.json"), cached(hub.cache)) == (b'{"new": 1}', SPECK)


@pytest.mark.parametrize("under", ["the unit", "any manager"])
def test_without_a_home_models_are_kept_in_the_state_directory(hub, tmp_path, under):
    if under == "the unit":  # A user that already exists has a home, which the unit makes read-only.
        unit = (ROOT / "deploy/traind.service").read_text().replace("%S/traind", str(tmp_path / "state"))
        variables = dict(re.findall(r"^Environment=(\w+)=(.*)", unit, re.M)) | {"HOME": "/dev/null"}
    else:
        variables = {"HOME": ""}
    with Daemon(tmp_path, env=hub.env | {"HF_HOME": "", "XDG_CACHE_HOME": ""} | variables) as daemon:
        daemon.ctl("plan", speck_job())
    assert cached(tmp_path / "state/cache/huggingface/hub/models--lab--speck") == SPECK
