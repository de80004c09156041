"""Models that Transformers saved, beside what it computes with them."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load, save_file
from twin import write_set

from harness import SHARED, Trainctl

pytestmark = pytest.mark.full

PETS = SHARED.resolve() / "data/pets"
needs_pets = pytest.mark.skipif(not PETS.exists(), reason="needs ../shared/data/pets")
LABELS = ["cow", "ant", "bee"]
# An epsilon this large shows in the outputs wherever it is applied.
VIT = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768, "image_size": 48, "layer_norm_eps": 1e-2}
DINOV2 = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 70, "layer_norm_eps": 1e-2}
RESNET = {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512], "depths": [2, 2, 2, 2]}

# Each is a model_type and its config, an image processor and its config, and a photo's size that it need not resize.
CASES = {
    "vit": ("vit", VIT, "ViT", {"size": 48, "do_rescale": False, "image_mean": 90, "image_std": 70}, (48, 48)),
    "vit-resized": ("vit", VIT, "DeiT", {"size": 80, "crop_size": 64, "do_normalize": False}, (80, 80)),
    "dinov2": ("dinov2", DINOV2, "Bit", {"size": {"shortest_edge": 45}, "crop_size": 42}, (61, 45)),
    "resnet": ("resnet", RESNET, "ConvNext", {"size": {"shortest_edge": 64}, "crop_pct": 0.9}, (71, 99)),
    "convnext": ("convnext", {"layer_norm_eps": 1e-2}, "ConvNext", {"size": {"shortest_edge": 70}}, (80, 93)),
}


def create_model(model_type, config):
    """No two of its vectors are alike, so that a mix-up of names shows."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, id2label=dict(enumerate(LABELS)), **config)
    model = transformers.AutoModelForImageClassification.from_config(config).eval()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and (tensor.ndim == 1 or "position" in name):
            tensor += torch.rand_like(tensor) * 0.2
    return model


def serve(ctl, weights):
    return ctl.train({"model": {"weights": weights}, "data": {"format": "synthetic"}, "max_steps": 0})


def log_probabilities(answer):
    return np.log([one["probabilities"] for one in answer["predictions"]])


def inputs_of(processor, paths):
    return processor([Image.open(path) for path in paths], return_tensors="pt")["pixel_values"]


@pytest.mark.parametrize("name", CASES)
def test_a_saved_folder_predicts_as_in_transformers(tmp_path, name):
    model_type, config, kind, settings, size = CASES[name]
    model, processor = create_model(model_type, config), getattr(transformers, f"{kind}ImageProcessor")(**settings)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "saved")
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)).save(tmp_path / "photo.png")
    with torch.no_grad():
        options = {"interpolate_pos_encoding": True} if model_type == "vit" else {}
        theirs = model.double()(inputs_of(processor, [tmp_path / "photo.png"]).double(), **options).logits

    ctl = Trainctl(tmp_path)
    answer = ctl.json("predict", serve(ctl, "saved")["id"], "photo.png")
    assert answer["classes"] == LABELS
    np.testing.assert_allclose(log_probabilities(answer), theirs.log_softmax(1), rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("name", ["vit", "dinov2"])
def test_a_state_dict_loads_as_the_saved_file_does(tmp_path, name):
    model = create_model(*CASES[name][:2])
    model.save_pretrained(tmp_path / "saved")
    model.config.save_pretrained(tmp_path / "dumped")
    save_file(model.state_dict(), tmp_path / "dumped/model.safetensors")
    ctl = Trainctl(tmp_path)
    job = {"data": {"format": "synthetic"}, "size": model.config.image_size, "max_steps": 0}
    saved, dumped = (ctl.weights(ctl.train(job | {"model": {"weights": one}})["id"]) for one in ("saved", "dumped"))
    assert saved == dumped


def test_dinov2_changes_size_between_phases_as_in_transformers(tmp_path):
    model = create_model("dinov2", DINOV2)
    model.save_pretrained(tmp_path / "saved")
    start = model.dinov2.embeddings.position_embeddings.detach().clone()
    optimizer = torch.optim.SGD(model.double().parameters(), 0.01)
    phases, losses = [], []
    for index, shape in enumerate([(28, 56), (70, 70), (98, 84)]):
        x, y = torch.randn(3, 3, *shape), torch.arange(3)
        write_set(tmp_path / f"set{index}", x, y)
        phases.append({"epochs": 1, "data": {"train": f"set{index}"}})
        loss = torch.nn.functional.cross_entropy(model(x.double()).logits, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    ctl = Trainctl(tmp_path)
    job = {
        "model": {"weights": "saved"},
        "data": {"train": "set0", "validation_fraction": 0},
        "batch": 3,
        "phases": phases,
        "optimizer": {"name": "sgd", "lr": 0.01, "momentum": 0},
        "schedule": {"name": "constant", "warmup_epochs": 0},
    }
    job_id = ctl.train(job)["id"]
    assert [loss for _, loss in ctl.losses(job_id)] == pytest.approx(losses, rel=1e-4)
    theirs = model.dinov2.embeddings.position_embeddings.detach()
    assert (load(ctl.weights(job_id))["pos_embed"] - theirs).norm() < 1e-3 * (theirs - start).norm()


@needs_pets
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "google/vit-base-patch16-224", "microsoft/resnet-50"])
def test_a_model_from_the_hub_gives_transformers_outputs(tmp_path, name):
    is_classifier = "dinov2" not in name
    loader = transformers.AutoModelForImageClassification if is_classifier else transformers.AutoModel
    model, processor = loader.from_pretrained(name).eval(), transformers.AutoImageProcessor.from_pretrained(name)
    # Each photo is taken as it is, and then as a file that neither side needs to resize.
    photos = sorted(PETS.glob("val/*/*"))[::50]
    resized = [tmp_path / f"{index}.png" for index in range(len(photos))]
    for index, (photo, path) in enumerate(zip(photos, resized, strict=True)):
        size = (224, 224) if "vit" in name else (300 + index, 256)
        Image.open(photo).convert("RGB").resize(size).save(path)

    ctl = Trainctl(tmp_path)
    job_id = serve(ctl, f"hf://{name}")["id"]
    with torch.no_grad():
        outputs = model(inputs_of(processor, resized + photos))
    if is_classifier:
        answer = ctl.json("predict", job_id, *resized, *photos)
        assert answer["classes"] == list(model.config.id2label.values())
        ours, theirs = log_probabilities(answer), outputs.logits.log_softmax(1).numpy()
    else:
        answer = ctl.json("predict", job_id, *resized, *photos, "--embeddings")
        ours, theirs = np.array([one["embedding"] for one in answer["predictions"]]), outputs.pooler_output.numpy()
    exact, rounded = np.split(np.abs(ours - theirs), 2)
    print(f"\n{name}: off by {exact.max():.1e}, and by {rounded.max():.1e} with decoding and resizing")
    assert exact.max() < 1e-3
    assert rounded.mean() < 0.05 * theirs.std()
