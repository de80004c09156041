"""Pretrained weights, as timm reads and uses them."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load, save_file
from timm.layers import resample_abs_pos_embed

from harness import SHARED, Trainctl

pytestmark = pytest.mark.full

PETS = SHARED.resolve() / "data/pets/val"


def test_position_embeddings_are_resampled_as_in_timm(tmp_path):
    name = "vit_tiny_patch16_224"
    weights = timm.create_model(name).state_dict()
    save_file(weights, tmp_path / "vit.safetensors")
    ctl = Trainctl(tmp_path)
    job = {"model": {"name": name, "weights": "vit.safetensors"}, "data": {"format": "synthetic"}, "max_steps": 0}
    for grid in ([24, 24], [4, 4], [7, 28]):
        resampled = load(ctl.weights(ctl.train(job | {"shape": [16 * side for side in grid]})["id"]))["pos_embed"]
        torch.testing.assert_close(resampled, resample_abs_pos_embed(weights["pos_embed"], grid), atol=1e-6, rtol=0)


@pytest.mark.skipif(not PETS.exists(), reason="needs ../shared/data/pets")
def test_a_resnet_from_the_hub_predicts_as_in_timm(tmp_path):
    photos = sorted(PETS.glob("*/*"))[::20]
    ctl = Trainctl(tmp_path)
    model = {"name": "resnet50", "weights": "hf://timm/resnet50.a1_in1k"}
    job = ctl.train({"model": model, "data": {"format": "synthetic"}, "max_steps": 0})
    ours = np.array([one["probabilities"] for one in ctl.json("predict", job["id"], *photos)["predictions"]])

    peer = timm.create_model("hf-hub:timm/resnet50.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(peer))
    with torch.no_grad():
        theirs = peer(torch.stack([transform(Image.open(path).convert("RGB")) for path in photos])).softmax(1).numpy()
    print("largest difference", np.abs(ours - theirs).max())
    assert list(ours.argmax(1)) == list(theirs.argmax(1))
    assert np.abs(ours - theirs).max() < 0.02  # Pillow rounds to bytes between its two passes.
