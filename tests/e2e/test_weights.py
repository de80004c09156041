"""Where a job's weights come from: files, the hub and other jobs."""

import json
import shutil
import ssl
import subprocess

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load, load_file, save

from harness import SHARED, Daemon, Trainctl
from mock_hub import COMMIT, MockHub, hub_environment
from sample_data import write_image_folder

VIT = "vit_tiny_patch16_224"
TOKEN = "hf_secret"
CONFIG = {
    "label_names": ["ant", "bee", "cow", "doe", "eel"],
    "pretrained_cfg": {
        "input_size": [3, 32, 32],
        "interpolation": "bicubic",
        "crop_pct": 0.9,
        "mean": [0.5, 0.4, 0.3],
        "std": [0.2, 0.3, 0.4],
    },
}
# The smallest model that there is, for tests of how a file arrives.
SPECK = save(
    {f"down.0.conv{n}.weight": np.ones((1, 1, 3, 3, 3), np.float32) for n in (1, 2)}
    | {f"down.0.norm{n}.{name}": np.ones(1, np.float32) for n in (1, 2) for name in ("weight", "bias")}
)


def speck_job(weights="hf://lab/speck"):
    model = {"name": "unet3d", "filters": [1], "weights": weights}
    return {"model": model, "data": {"format": "synthetic"}, "size": 4}


def vit_job(weights, model=None, **fields):
    return {
        "model": {"name": VIT, "weights": weights} | (model or {}),
        "data": {"train": "photos"},
        "batch": 4,
    } | fields


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    """The tensors of a ViT for 32 pixels and 5 classes."""
    ctl = Trainctl(tmp_path_factory.mktemp("vit"))
    job = {"model": {"name": VIT, "num_classes": 5}, "data": {"format": "synthetic"}, "size": 32, "max_steps": 0}
    ctl("run", job, "-o", "vit.safetensors")
    return load_file(ctl.folder / "vit.safetensors")


@pytest.fixture
def hub(tmp_path):
    with MockHub() as hub:
        hub.add("lab/speck", "model.safetensors", SPECK)
        hub.env = hub_environment(tmp_path / "hf", hub.url)
        yield hub


def test_a_model_is_downloaded_once_and_its_token_stays_with_the_hub(alone, hub, tmp_path):
    with MockHub() as storage:
        storage.answers["/blob"] = (200, {}, SPECK)
        hub.add("lab/speck", "model.safetensors", b"moved", status=302, Location=f"{storage.url}/blob")
        first = alone("plan", speck_job(), "--json", env=hub.env | {"HF_TOKEN": TOKEN})
    assert {authorization for _, authorization in hub.requests} == {f"Bearer {TOKEN}"}
    assert storage.requests == [("/blob", None)]
    assert TOKEN not in first.stdout + first.stderr
    assert not any(TOKEN.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert (tmp_path / "hf/hub/models--lab--speck/snapshots" / COMMIT / "model.safetensors").read_bytes() == SPECK

    hub.requests.clear()
    assert alone("plan", speck_job(), "--json", env=hub.env).stdout == first.stdout
    assert hub.requests == []


def test_refusals_name_the_cause_and_cache_nothing(hub, tmp_path):
    hub.add("lab/private", "config.json", b"", status=401)
    hub.add("lab/speck", "config.json", b"", status=404, revision="v2", X_Error_Code="RevisionNotFound")
    hub.add("lab/pickled", "config.json", b"{}")
    hub.add("lab/portal", "model.safetensors", b"<html>Please log in</html>")
    causes = {
        "lab/private": "set HF_TOKEN",
        "lab/absent": "no such model",
        "lab/speck@v2": "no revision v2",
        "lab/pickled": "has no model.safetensors",
        "lab/portal": "damaged",
        "speck": "must be hf://owner/name",
        "lab/speck@../v2": "must be hf://owner/name",
    }
    with Daemon(tmp_path, env=hub.env) as daemon:
        for name, cause in causes.items():
            assert cause in daemon.ctl.refusal("plan", speck_job(f"hf://{name}"))
        assert not [*(tmp_path / "hf").rglob("*.safetensors"), *(tmp_path / "hf").rglob("*.incomplete")]
        hub.add("lab/portal", "model.safetensors", SPECK)
        daemon.ctl("plan", speck_job("hf://lab/portal"))


def test_offline_only_the_cache_of_huggingface_hub_is_read(alone, hub, tmp_path):
    env = hub.env | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "cache")}
    assert "HF_HUB_OFFLINE" in alone.refusal("plan", speck_job(), env=env)
    folder = tmp_path / "cache/models--lab--speck"
    for part in ("refs", "blobs", f"snapshots/{COMMIT}"):
        (folder / part).mkdir(parents=True)
    (folder / "refs/main").write_text(COMMIT)
    (folder / "blobs/abc").write_bytes(SPECK)
    (folder / "snapshots" / COMMIT / "model.safetensors").symlink_to("../../blobs/abc")
    alone("plan", speck_job(), env=env)
    alone("plan", speck_job(f"hf://lab/speck@{COMMIT}"), env=env)
    assert hub.requests == []


def test_the_proxy_is_used(alone, hub):
    with MockHub() as behind:
        alone("plan", speck_job(), env=hub.env | {"HF_ENDPOINT": behind.url, "http_proxy": hub.url})
    assert hub.requests[-1][0] == f"{behind.url}/lab/speck/resolve/main/model.safetensors"
    assert behind.requests == []


def test_a_certificate_is_trusted_only_if_a_variable_names_it(alone, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=hub"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with MockHub(tls) as hub:
        hub.add("lab/speck", "model.safetensors", SPECK)
        assert "SSL_CERT_FILE" in alone.refusal("plan", speck_job(), env=hub_environment(tmp_path / "hf", hub.url))
        for name in ("SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"):
            alone("plan", speck_job(), env=hub_environment(tmp_path / name, hub.url, **{name: str(certificate)}))


def test_the_hubs_config_gives_the_preprocessing_and_an_untrained_head_keeps_its_classes(hub, vit, tmp_path):
    hub.add("lab/vit", "config.json", json.dumps(CONFIG).encode())
    hub.add("lab/vit", "model.safetensors", save(vit))
    write_image_folder(tmp_path / "photos", 9)
    with Daemon(tmp_path, env=hub.env) as daemon:
        ctl = daemon.ctl
        tuned = ctl.json("plan", vit_job("hf://lab/vit"))
        data = tuned["spec"]["data"]
        assert {key: data[key] for key in ("interpolation", "crop_pct", "mean", "std")} | {
            "input_size": [3, tuned["spec"]["size"], 32]
        } == CONFIG["pretrained_cfg"]
        assert tuned["warnings"] == [
            "the head (head) of hf://lab/vit was made for 5 classes, not 3, so it starts afresh"
        ]

        answers = []
        for job in (
            vit_job("hf://lab/vit", max_steps=0),
            vit_job("hf://lab/vit", max_steps=0, data={"format": "synthetic"}),
            vit_job("hf://lab/vit", {"num_classes": 5}, max_steps=1, optimizer={"lr": 0}),
        ):
            job_id = ctl.train(job)["id"]
            assert all(np.array_equal(vit[name], tensor) for name, tensor in load(ctl.weights(job_id)).items())
            answers.append(ctl.json("predict", job_id, "photos/red/2.jpg"))
    assert answers[0]["classes"] == CONFIG["label_names"]
    assert all(answer["predictions"] == answers[0]["predictions"] for answer in answers)


def test_a_vit_is_adapted_to_another_size_and_pooling(ctl, vit, tmp_path):
    write_image_folder(tmp_path / "photos", 9)
    rows = np.array([7, 1, 1, 3, 3], np.float32)[None, :, None].repeat(192, 2)
    (tmp_path / "vit.safetensors").write_bytes(save(vit | {"pos_embed": rows, "norm.weight": vit["norm.weight"] * 2}))
    job = ctl.train(vit_job("vit.safetensors", {"global_pool": "avg"}, size=48, max_steps=0))
    assert any("from 2 x 2 patches to 3 x 3" in warning for warning in job["warnings"])
    assert any("fc_norm starts afresh" in warning for warning in job["warnings"])
    tuned = load(ctl.weights(job["id"]))
    assert "norm.weight" not in tuned
    assert (tuned["fc_norm.weight"] == 1).all()
    assert tuned["pos_embed"][0, [0, 4, 5, 6], 0] == pytest.approx([7, 2, 2, 2])  # The token, and the middle row.

    (tmp_path / "extra.safetensors").write_bytes(save(vit | {"mask_token": vit["cls_token"]}))
    assert "it has mask_token, which the model lacks" in ctl.refusal("plan", vit_job("extra.safetensors"))
    assert "model.in_channels must be" in ctl.refusal("plan", vit_job("vit.safetensors", {"in_channels": 1}))


def test_a_job_starts_from_the_weights_classes_and_preprocessing_of_another(ctl, tmp_path):
    write_image_folder(tmp_path / "photos", 9)
    data = {"train": "photos", "mean": [0.1, 0.2, 0.3], "crop_pct": 1}
    first = ctl.train({"model": {"name": VIT}, "data": data, "size": 16, "batch": 4, "max_steps": 0})
    second = ctl.train(vit_job(f"job://{first['id']}", max_steps=0, seed=1))
    assert second["warnings"] == []
    assert ctl.weights(second["id"]) == ctl.weights(first["id"])
    with safe_open(tmp_path / "exported.safetensors", "np") as file:
        assert json.loads(file.metadata()["preprocessing"])["mean"] == data["mean"]

    for folder in list((tmp_path / "photos").iterdir()):
        folder.rename(folder.with_name(f"dark {folder.name}"))
    third = ctl.train(vit_job(f"job://{first['id']}", max_steps=0))
    assert "other classes" in third["warnings"][0]
    assert load(ctl.weights(third["id"]))["head.weight"].std() == pytest.approx(0.02 / 100, rel=0.2)


@pytest.mark.slow
@pytest.mark.skipif(not (SHARED / "data/pets").exists(), reason="needs ../shared/data/pets")
def test_the_defaults_fine_tune_a_real_resnet_on_pets(alone):
    pets = SHARED.resolve() / "data/pets"
    job = {
        "model": {"name": "resnet18", "weights": "hf://timm/resnet18.a1_in1k"},
        "data": {"train": str(pets / "train"), "validation": str(pets / "val")},
        "epochs": 2,
    }
    assert alone.train(job)["validation"]["top1"] >= 0.95


def test_a_class_that_keeps_its_name_keeps_its_row_of_the_head(ctl, tmp_path):
    write_image_folder(tmp_path / "photos", 9)
    first = ctl.train({"model": {"name": VIT}, "data": {"train": "photos"}, "size": 16, "batch": 4, "max_steps": 1})
    before = load(ctl.weights(first["id"]))
    shutil.copytree(tmp_path / "photos/red", tmp_path / "photos/crimson")
    more = ctl.train(vit_job(f"job://{first['id']}", max_steps=0))
    assert any("3 classes keep their rows, and 1 start afresh" in warning for warning in more["warnings"])
    after = load(ctl.weights(more["id"]))
    for name in ("head.weight", "head.bias"):
        assert np.array_equal(after[name][[0, 2, 3]], before[name])
        np.testing.assert_allclose(after[name][1], before[name].mean(0), atol=1e-3)
    assert "leave the new one untrained" in ctl.refusal("plan", vit_job(f"job://{first['id']}", {"freeze": ["head"]}))

    for name in ("crimson", "blue"):
        shutil.rmtree(tmp_path / "photos" / name)
    fewer = ctl.train(vit_job(f"job://{first['id']}", max_steps=1, optimizer={"lr": 0}))
    assert np.array_equal(load(ctl.weights(fewer["id"]))["head.weight"], before["head.weight"][1:])


def test_a_head_that_is_kept_is_scored_only_on_its_own_classes(ctl, tmp_path):
    write_image_folder(tmp_path / "photos", 12)
    first = ctl.train({"model": {"name": VIT}, "data": {"train": "photos"}, "size": 16, "batch": 4, "epochs": 2})
    shutil.rmtree(tmp_path / "photos/blue")
    kept = ctl.train(vit_job(f"job://{first['id']}", data={"train": "photos", "validation": "photos"}, max_steps=0))
    assert "validation" not in kept
    assert any("keeps its 3 classes" in warning for warning in kept["warnings"])
    assert ctl.json("evaluate", kept["id"], "photos")["loss"] == ctl.json("evaluate", first["id"], "photos")["loss"]
    (tmp_path / "photos/red").rename(tmp_path / "photos/rust")
    assert '"rust"' in ctl.refusal("evaluate", kept["id"], "photos")


def test_local_weights_get_their_architectures_normalisation(alone, vit, tmp_path):
    write_image_folder(tmp_path / "photos", 9)
    (tmp_path / "vit.safetensors").write_bytes(save(vit))
    data = alone.json("plan", vit_job("vit.safetensors", size=32))["spec"]["data"]
    assert data["mean"] == data["std"] == [0.5, 0.5, 0.5]


def test_a_hub_configs_architecture_and_pooling_count(hub, vit, tmp_path):
    pooled = {name.replace("norm", "fc_norm") if name.startswith("norm") else name: vit[name] for name in vit}
    configs = {
        "lab/other": {"architecture": "vit_tiny_patch16_clip_224"},
        "lab/changed": {"architecture": VIT, "model_args": {"act_layer": "relu", "img_size": 32}},
        "lab/pooled": {"architecture": "deit_tiny_patch16_224", "global_pool": "max"},
    }
    for name, config in configs.items():
        hub.add(name, "config.json", json.dumps(config).encode())
    for name in (*configs, "timm/vit_tiny_patch16_gap_224.in1k"):
        hub.add(name, "model.safetensors", save(pooled))

    def job(name):
        return vit_job(f"hf://{name}", size=32, data={"format": "synthetic"})

    with Daemon(tmp_path, env=hub.env) as daemon:
        ctl = daemon.ctl
        assert "architecture vit_tiny_patch16_clip_224" in ctl.refusal("plan", job("lab/other"))
        assert "architecture vit_tiny_patch16_gap_224" in ctl.refusal("plan", job("timm/vit_tiny_patch16_gap_224.in1k"))
        assert "model_args act_layer," in ctl.refusal("plan", job("lab/changed"))
        assert ctl.json("plan", job("lab/pooled"))["spec"]["model"]["global_pool"] == "max"
