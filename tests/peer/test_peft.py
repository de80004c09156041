"""Two steps of model.lora beside PEFT's, from the same factors."""

import copy

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from kinks import clear_of_kinks
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from safetensors.torch import load, load_file, save_file
from torch import nn
from torch.nn import functional
from transformers import BertConfig, BertForSequenceClassification, GPT2Config, GPT2LMHeadModel
from transformers.pytorch_utils import Conv1D
from twin import floats_of, full_except, write_set

import traind
from harness import Daemon
from traind.onnx_export import export_module

BATCH, CLASSES, SIZE, RANK, ALPHA = 4, 5, 32, 4, 8
VIT = "vit_tiny_patch16_224"
SGD = {"name": "sgd", "lr": 0.1, "momentum": 0.9}
ADAMW = {"name": "adamw", "lr": 1e-3, "weight_decay": 0.5}


class WithInputRows(nn.Module):
    """Its projections store their weights as GPT-2's do."""

    def __init__(self):
        super().__init__()
        self.attn = nn.Sequential(Conv1D(24, 3 * SIZE * SIZE), nn.Tanh(), Conv1D(24, 24))
        self.head = nn.Linear(24, CLASSES)

    def forward(self, x):
        return self.head(self.attn(x.flatten(1)))


def vit(**options):
    return timm.create_model(VIT, num_classes=CLASSES, img_size=SIZE, **options)


def resnet():
    return timm.create_model("resnet18", num_classes=CLASSES, zero_init_last=False)


# The module, its built-in name if it is not to be imported, traind's targets, PEFT's, and the rest of the job.
ATTENTION = r".*attn\.(qkv|proj)"
CASES = {
    "vit": (vit, VIT, [], ATTENTION, {"optimizer": ADAMW}),
    "vit-in-slices": (vit, VIT, [], ATTENTION, {"optimizer": SGD, "micro_batch": 3}),
    "vit-mlp-and-patches": (vit, VIT, ["*.mlp", "patch_embed"], r".*(fc\d|embed\.proj)", {"optimizer": SGD}),
    "resnet": (resnet, "resnet18", ["conv1", "layer4"], r"conv1|layer4.*(conv\d|downsample\.0)", {"optimizer": SGD}),
    "imported-vit": (lambda: vit(depth=2), None, [], ATTENTION, {"optimizer": SGD}),
    "imported-resnet": (resnet, None, ["layer4"], r"layer4.*(conv\d|downsample\.0)", {"optimizer": SGD}),
    "imported-input-rows": (WithInputRows, None, [], r"attn\.[02]", {"optimizer": SGD}),
}


# At a rate of 0, the factors stay as they began.
STANDING_STILL = {"optimizer": {"name": "sgd", "lr": 0}, "max_steps": 1}


def factors_of(ctl, job_id):
    (path,) = ctl.state.glob(f"**/{job_id}/**/optimizer.safetensors")
    return load_file(path)


def adapted_by_peft(module, targets, trained_in_full, factors):
    has_input_rows = any(isinstance(layer, Conv1D) for layer in module.modules())
    config = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=targets, fan_in_fan_out=has_input_rows)
    model = get_peft_model(copy.deepcopy(module), config).eval()  # Frozen batch norms keep their statistics.
    for name, layer in model.base_model.model.named_modules():
        if name in trained_in_full:
            layer.requires_grad_(True)
        if isinstance(layer, LoraLayer):
            first = factors[f"{name}.weight.lora_B"].T if has_input_rows else factors[f"{name}.weight.lora_A"]
            theirs = layer.lora_A["default"].weight
            assert first.std().item() == pytest.approx(theirs.std().item(), rel=0.25)
            theirs.data.copy_(first)
    return model


def create_optimizer(model, name, **options):
    trained = [one for one in model.parameters() if one.requires_grad]
    return (torch.optim.SGD if name == "sgd" else torch.optim.AdamW)(trained, **options)


def assert_merges_alike(start, ours, peers):
    """Each tensor may be off by a thousandth of its own update, and a few times what fp32 costs PEFT."""
    exact, single = (floats_of(peer.merge_and_unload()) for peer in peers)
    others = floats_of(ours), floats_of(start), single
    worst = 0
    for name, tensor in exact.items():
        error, update, rounding = ((other[name] - tensor).norm().item() for other in others)
        assert error <= 1e-3 * update + 4 * rounding, f"{name}: {error=:.1e}, {update=:.1e}, {rounding=:.1e}"
        worst = max(worst, error / update) if update else worst
    print(f"\nThe worst tensor is off by {worst:.1e} of its update")


@pytest.mark.parametrize("case", full_except(CASES, "vit"))
def test_two_steps_match_peft(tmp_path, case):
    create, name, targets, peft_targets, fields = CASES[case]
    torch.manual_seed(0)
    module = create()
    x, y = torch.randn(2 * BATCH, 3, SIZE, SIZE), torch.randint(CLASSES, (2 * BATCH,))
    if name:
        save_file(module.state_dict(), tmp_path / "start.safetensors")
    else:
        export_module(module, x[:BATCH], tmp_path / "net.onnx")
    model = {"name": name, "weights": "start.safetensors", "num_classes": CLASSES} if name else {"onnx": "net.onnx"}
    job = {
        "model": model | {"lora": {"rank": RANK, "alpha": ALPHA, "targets": targets}},
        "data": {"train": "train", "shuffle": False},
        "batch": BATCH,
        "epochs": 1,
        "schedule": {"name": "constant", "warmup_epochs": 0},
    } | fields
    write_set(tmp_path / "train", x, y)

    with Daemon(tmp_path) as daemon:
        ctl = daemon.ctl
        factors = factors_of(ctl, ctl.train(job | STANDING_STILL)["id"])
        # The head of the weights has the job's classes, and a graph's own head is trained.
        start = adapted_by_peft(module, peft_targets, [] if name else ["head", "fc"], factors)
        peers = [copy.deepcopy(start).to(dtype) for dtype in (torch.float64, torch.float32)]
        optimizers = [create_optimizer(peer, **job["optimizer"]) for peer in peers]
        losses = []
        for samples, labels in zip(x.split(BATCH), y.split(BATCH), strict=True):
            samples.copy_(clear_of_kinks(samples, *peers))
            for peer, optimizer in zip(peers, optimizers, strict=True):
                optimizer.zero_grad()
                losses.append(functional.cross_entropy(peer(samples.to(next(peer.parameters()).dtype)), labels))
                losses[-1].backward()
                optimizer.step()
        write_set(tmp_path / "smooth", x, y)
        job_id = ctl.train(job | {"data": job["data"] | {"train": "smooth"}})["id"]
        assert [loss for _, loss in ctl.losses(job_id)] == pytest.approx([one.item() for one in losses[::2]], rel=1e-4)
        ours = copy.deepcopy(module)
        ours.load_state_dict(load(ctl.weights(job_id)))
        predictions = ctl.json("predict", job_id, "smooth/x.npy")["predictions"]
        ctl("export", job_id, "-o", "merged.onnx")

    expected = peers[0](x.double()).softmax(1).float().detach()
    session = onnxruntime.InferenceSession(tmp_path / "merged.onnx")
    logits = session.run(None, {session.get_inputs()[0].name: x[:BATCH].numpy()})[0]
    np.testing.assert_allclose([one["probabilities"] for one in predictions], expected, atol=1e-4)
    np.testing.assert_allclose(torch.from_numpy(logits).softmax(1), expected[:BATCH], atol=1e-4)

    assert_merges_alike(module, ours, peers)


def bert():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    dropouts = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    # At the usual scale, the updates of queries and keys would be lost in rounding.
    config = BertConfig(vocab_size=50, num_labels=CLASSES, initializer_range=0.2, **sizes, **dropouts)
    return BertForSequenceClassification(config)


def gpt2():
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=2, use_cache=False, **dropouts))


@pytest.mark.full
@pytest.mark.parametrize(
    ("create", "targets", "heads"),
    [(bert, r".*attention\.(self\.(query|key|value)|output\.dense)", ["classifier"]), (gpt2, r".*attn\.c_\w+", [])],
    ids=["bert", "gpt2"],
)
def test_the_defaults_match_peft_on_a_module_with_its_own_loss(tmp_path, create, targets, heads):
    torch.manual_seed(0)
    module, tokens = create(), torch.randint(1, 50, (2 * BATCH, 7))
    data = {"input_ids": tokens, "labels": torch.randint(CLASSES, (2 * BATCH,)) if heads else tokens}
    job = {
        "model": {"lora": {"rank": RANK, "alpha": ALPHA}, "pretrained": True},
        "data": {"shuffle": False},
        "batch": BATCH,
        "epochs": 1,
        "optimizer": SGD,
        "schedule": {"name": "constant", "warmup_epochs": 0},
    }
    ours = copy.deepcopy(module)
    with Daemon(tmp_path) as daemon:
        client = traind.Client(state_dir=daemon.ctl.state)
        trained = client.run(job, model=module, data=data)
        client.load_into(trained, ours)
        factors = factors_of(daemon.ctl, daemon.ctl.train(trained.spec | STANDING_STILL)["id"])
    start = adapted_by_peft(module, targets, heads, factors)
    peers = [copy.deepcopy(start).to(dtype) for dtype in (torch.float64, torch.float32)]
    for peer in peers:
        optimizer = create_optimizer(peer, **SGD)
        for first in (0, BATCH):
            optimizer.zero_grad()
            peer(**{name: rows[first : first + BATCH] for name, rows in data.items()}).loss.backward()
            optimizer.step()
    assert_merges_alike(module, ours, peers)
