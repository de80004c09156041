"""Weights that name their own model, in Transformers' files and others, and ViTs that change their size."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load, save_file

from harness import SHARED, TIMEOUT, Daemon, Trainctl
from mock_hub import MockHub, hub_environment
from sample_data import write_image_folder

VIT = "vit_tiny_patch16_224"
CONFIG = {
    "model_type": "vit",
    "hidden_size": 192,
    "num_attention_heads": 3,
    "intermediate_size": 768,
    "image_size": 32,
    "id2label": {"1": "green", "0": "blue", "2": "red"},
}
PROCESSOR = {"image_processor_type": "BitImageProcessor", "size": 40, "crop_size": 32, "image_mean": [0.1, 0.2, 0.3]}
# From timm's names to Transformers'.
NAMES = {
    r"^(cls_token)": r"vit.embeddings.\1",
    r"^pos_embed": "vit.embeddings.position_embeddings",
    r"^patch_embed.proj": "vit.embeddings.patch_embeddings.projection",
    r"^blocks": "vit.encoder.layer",
    r"norm1": "layernorm_before",
    r"norm2": "layernorm_after",
    r"attn.proj": "attention.output.dense",
    r"mlp.fc1": "intermediate.dense",
    r"mlp.fc2": "output.dense",
    r"^norm": "vit.layernorm",
    r"^head": "classifier",
}


def serving(weights, **model):
    return {"model": {"weights": str(weights)} | model, "data": {"format": "synthetic"}, "max_steps": 0}


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    """A folder with a ViT as traind exports it, timm.safetensors, and as Transformers names it, model.safetensors."""
    ctl = Trainctl(tmp_path_factory.mktemp("vit"))
    job = {"model": {"name": VIT, "num_classes": 3}, "data": {"format": "synthetic"}, "size": 32, "max_steps": 0}
    ctl("run", job, "-o", "timm.safetensors")
    tensors = {"vit.pooler.dense.bias": np.zeros(192, np.float32)}
    for name, tensor in load((ctl.folder / "timm.safetensors").read_bytes()).items():
        for pattern, replacement in NAMES.items():
            name = re.sub(pattern, replacement, name)
        parts = ["query", "key", "value"] if "qkv" in name else [""]
        for part, rows in zip(parts, np.split(tensor, len(parts)), strict=True):
            tensors[name.replace("attn.qkv", f"attention.attention.{part}")] = rows
    save_file(tensors, ctl.folder / "model.safetensors")
    return ctl.folder


def write_folder(folder, vit, config=CONFIG, processor=PROCESSOR):
    folder.mkdir()
    (folder / "model.safetensors").hardlink_to(vit / "model.safetensors")
    for name, content in (("config.json", config), ("preprocessor_config.json", processor)):
        if content is not None:
            (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


def test_a_hub_model_brings_its_name_options_classes_and_preprocessing(vit, tmp_path):
    write_image_folder(tmp_path / "photos", 9)
    with MockHub() as hub, Daemon(tmp_path, env=hub_environment(tmp_path / "hf", hub.url)) as daemon:
        for path in write_folder(tmp_path / "saved", vit).iterdir():
            hub.add("lab/vit", path.name, path.read_bytes())
        ctl = daemon.ctl
        first = ctl.train(serving("hf://lab/vit"))
        assert (first["warnings"], len(hub.requests)) == ([], 3)
        loaded, expected = load(ctl.weights(first["id"])), load((vit / "timm.safetensors").read_bytes())
        assert loaded.keys() == expected.keys()
        assert all(np.array_equal(loaded[name], expected[name]) for name in expected)

        for weights in ("hf://lab/vit", "saved", f"job://{first['id']}", "exported.safetensors"):
            plan = ctl.json("plan", {"model": {"weights": weights}, "data": {"train": "photos"}, "batch": 4})
            model, data = plan["spec"]["model"], plan["spec"]["data"]
            assert (model["name"], model["layer_norm_eps"], model["position_antialias"]) == (VIT, 1e-12, False)
            assert (plan["spec"]["size"], data["crop_pct"], data["crop_mode"]) == (32, 0.8, "center_floor")
            assert (data["mean"], data["interpolation"]) == (PROCESSOR["image_mean"], "bicubic")
            assert not any("head" in warning for warning in plan["warnings"])
        assert ctl.json("predict", first["id"], "photos/red/2.jpg")["classes"] == ["blue", "green", "red"]


def test_a_config_that_no_built_in_model_computes_is_refused_by_name(ctl, vit, tmp_path):
    causes = {
        'hidden_act is "quick_gelu", not "gelu"': CONFIG | {"hidden_act": "quick_gelu"},
        f"{VIT}: num_attention_heads is 6, not 3": CONFIG | {"num_attention_heads": 6},
        'model_type is "swin"': CONFIG | {"model_type": "swin"},
        "use_swiglu_ffn is true": {"model_type": "dinov2", "use_swiglu_ffn": True},
        "downsample_in_bottleneck is true": {"model_type": "resnet", "downsample_in_bottleneck": True},
        "has quantization_config": CONFIG | {"quantization_config": {"bits": 4}},
        'layer_norm_eps is "1e-6", and must be a number': CONFIG | {"layer_norm_eps": "1e-6"},
        "none for 1": CONFIG | {"id2label": {"0": "a", "2": "b"}},
        "config.json is not JSON": b"{",
        "levels deep": b'{"a": ' + b"[" * 100_000 + b"]" * 100_000 + b"}",
        "need its config.json": None,
    }
    for index, (cause, config) in enumerate(causes.items()):
        assert cause in ctl.refusal("plan", serving(write_folder(tmp_path / str(index), vit, config)))
    saved = write_folder(tmp_path / "saved", vit)
    assert "name the folder" in ctl.refusal("plan", serving(saved / "model.safetensors"))
    assert f"is for the architecture {VIT}" in ctl.refusal("plan", serving(saved, name="resnet18"))
    save_file({"weight": np.zeros(1)}, tmp_path / "plain.safetensors")
    assert "model.name or model.onnx is required" in ctl.refusal("plan", serving("plain.safetensors"))


def test_preprocessing_that_a_job_does_otherwise_gives_a_warning(ctl, vit, tmp_path):
    causes = {
        "without a preprocessor_config.json": None,
        "the filter 1": PROCESSOR | {"resample": 1},
        "no job resizes and crops as": PROCESSOR | {"do_center_crop": False},
        '"OwnImageProcessor", is read as': {"image_processor_type": "OwnImageProcessor"},
    }
    for index, (cause, processor) in enumerate(causes.items()):
        job = serving(write_folder(tmp_path / str(index), vit, processor=processor)) | {"size": 32}
        assert [cause in warning for warning in ctl.json("plan", job)["warnings"]] == [True]


def test_a_frozen_trunk_gets_the_rate_of_new_layers(ctl, vit, tmp_path):
    saved = write_folder(tmp_path / "saved", vit)
    for freeze, rate in ([], 1e-4), (["blocks"], 1e-4), (["[!h]*"], 1e-3), (["blocks", "*_embed", "cls_token"], 1e-3):
        assert ctl.json("plan", serving(saved, freeze=freeze))["spec"]["optimizer"]["lr"] == rate


def test_a_vit_changes_its_size_between_phases_and_keeps_its_weights_grid(ctl, vit, tmp_path):
    write_image_folder(tmp_path / "photos", 9)
    job = {
        "model": {"weights": str(write_folder(tmp_path / "saved", vit))},
        "data": {"train": "photos", "validation_fraction": 0},
        "batch": 8,
        "phases": [{"epochs": 1, "size": 16}, {"epochs": 1, "shape": [48, 64]}],
    }
    whole = ctl.train(job)
    assert whole["spec"]["model"]["position_grid"] == [2, 2]
    weights = load(ctl.weights(whole["id"]))
    assert weights["pos_embed"].shape == (1, 5, 192)

    half = ctl.train(job | {"max_steps": 1})
    resumed = ctl.train(job | {"resume_from": f"job://{half['id']}", "memory": {"budget": "min"}})
    assert all(np.array_equal(weights[name], one) for name, one in load(ctl.weights(resumed["id"])).items())

    # A job of one size resamples them once, as it loads them.
    served = ctl.train(serving(f"job://{whole['id']}"))
    assert load(ctl.weights(served["id"]))["pos_embed"].shape == (1, 13, 192)
    first, second = (ctl.json("predict", one["id"], "photos/red/2.jpg")["predictions"][0] for one in (whole, served))
    assert first["probabilities"] == pytest.approx(second["probabilities"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.skipif(not (SHARED / "data/pets").exists(), reason="needs ../shared/data/pets")
def test_a_frozen_dinov2_learns_the_pets_with_no_tuning(alone):
    pets = SHARED.resolve() / "data/pets"
    job = {
        "model": {"weights": "hf://facebook/dinov2-small", "freeze": ["[!h]*"]},
        "data": {"train": str(pets / "train"), "validation": str(pets / "val")},
    }
    with alone.start("run", job, "--json") as process:
        stdout, stderr = process.communicate(timeout=6 * TIMEOUT)  # Two cores may take longer than the usual limit.
    assert process.returncode == 0, stderr
    assert json.loads(stdout)["validation"]["top1"] >= 0.985
