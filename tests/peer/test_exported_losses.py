"""Graphs with their own inputs and loss, as torch.onnx.export writes them without the client's help."""

import copy

import numpy as np
import onnxruntime
import pytest
import torch
from exported_models import MODELS, SAMPLES, OwnLoss, answering_bert, padded_bert
from safetensors.torch import load
from torch import nn
from torch.nn import functional

from harness import Daemon

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore")]

BATCH, RATE = SAMPLES // 2, 0.01
ATTENTIONS = {"t5": 6, "clip": 4, "mae": 4, "indexing": 0}
# Names of tied tensors that no module uses them under, so that the file does not tell them.
UNCALLED = {"model.shared.weight", "model.cls.predictions.bias", "model.lm_head.bias"}


def export(module, data, path, **options):
    inputs = tuple(field[:BATCH] for field in data.values())
    torch.onnx.export(copy.deepcopy(module), inputs, path, input_names=list(data), output_names=["loss"], **options)


def by_tracing(module, data, path, **options):
    options = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False} | options
    export(module, data, path, dynamo=False, dynamic_axes={name: {0: "batch"} for name in data}, **options)


def by_dynamo(module, data, path, opset=18):
    shapes = tuple({0: torch.export.Dim.AUTO} for _ in data)
    shapes = (shapes,) if isinstance(module, OwnLoss) else shapes
    export(module, data, path, dynamic_shapes=shapes, opset_version=opset, optimize=False, verbose=False)


def with_attention_operator(module, data, path):
    by_dynamo(module, data, path, opset=23)


def with_constants_folded(module, data, path):
    by_tracing(module, data, path, training=torch.onnx.TrainingMode.EVAL, do_constant_folding=True)


@pytest.fixture(scope="module")
def ctl(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("exported losses")) as daemon:
        yield daemon.ctl


def trained_by_pytorch(module, data):
    module = copy.deepcopy(module).double()
    optimizer, losses = torch.optim.SGD(module.parameters(), RATE, momentum=0.9), []
    for batch in zip(*(field.split(BATCH) for field in data.values()), strict=True):
        optimizer.zero_grad()
        (loss := module(*(field.double() if field.is_floating_point() else field for field in batch))).backward()
        optimizer.step()
        losses.append(loss.item())
    return module, losses


def assert_trains_like(ctl, make, exporter):
    """Returns the trained module, the data, the job and the exported weights."""
    torch.manual_seed(0)
    module, data = make()
    folder = ctl.folder / f"set {len(list(ctl.folder.iterdir()))}"
    folder.mkdir()
    for name, field in data.items():
        np.save(folder / f"{name}.npy", field.numpy())
    exporter(module.train(), data, ctl.folder / "net.onnx")
    frozen = [name for name, weight in module.named_parameters() if not weight.requires_grad]
    job = {
        "model": {"onnx": "net.onnx", "freeze": frozen},
        "data": {"train": str(folder), "shuffle": False},
        "batch": BATCH,
        "epochs": 1,
        "optimizer": {"name": "sgd", "lr": RATE},
        "schedule": {"name": "constant", "warmup_epochs": 0},
    }
    result = ctl.train(job)
    exact, losses = trained_by_pytorch(module, data)
    assert [loss for _, loss in ctl.losses(result["id"])] == pytest.approx(losses, rel=1e-4)

    # The TorchScript exporter keeps one name of a tied weight, and none of an unused one.
    found, ours = load(ctl.weights(result["id"])), copy.deepcopy(module)
    assert not ours.load_state_dict(found, strict=False).unexpected_keys
    triples = list(zip(module.named_parameters(), ours.parameters(), exact.parameters(), strict=True))
    largest = max((expected - start).norm() for (_, start), _, expected in triples)
    for (name, start), ended, expected in triples:
        allowed = 1e-3 * ((expected - start).norm() + 1e-4 * largest) + 2**-23 * start.norm()
        assert (ended - expected).norm() <= allowed, name
    return ours, data, result, found


@pytest.mark.parametrize("exporter", [by_tracing, by_dynamo, with_attention_operator])
@pytest.mark.parametrize("name", MODELS)
def test_two_steps_match_float64_and_the_export_runs(ctl, name, exporter):
    ours, data, result, found = assert_trains_like(ctl, MODELS[name], exporter)
    if exporter is not by_tracing:
        assert ours.state_dict().keys() - found.keys() <= UNCALLED
    kernels = [kernel["op"] for kernel in ctl.json("profile", result["id"])["kernels"]]
    assert kernels.count("attention") == ATTENTIONS.get(name, 2)
    ctl("export", result["id"], "-o", path := ctl.folder / f"{result['id']}.onnx")
    data = {key: field[:BATCH] for key, field in data.items()}
    (loss,) = onnxruntime.InferenceSession(path).run(None, {key: field.numpy() for key, field in data.items()})
    assert loss == pytest.approx(ours(*data.values()).item(), rel=1e-4)


@pytest.mark.parametrize("name", ["gpt2", "eager bert"])
def test_a_head_that_was_stored_transposed_stays_tied(ctl, name):
    assert_trains_like(ctl, MODELS[name], with_constants_folded)


def test_the_positions_of_an_answer_are_learnt(ctl):
    """The TorchScript exporter cannot write this one."""
    assert_trains_like(ctl, answering_bert, by_dynamo)


def test_the_padding_row_is_not_trained(ctl):
    ours, *_ = assert_trains_like(ctl, padded_bert, by_dynamo)
    assert not ours.model.get_input_embeddings().weight[0].any()


class Smoothed(nn.Linear):
    def forward(self, x, labels, shares):
        logits, weights = super().forward(x), torch.arange(1, 4).to(x.dtype)
        hard = functional.cross_entropy(logits, labels, weights, ignore_index=-1, label_smoothing=0.2)
        each = functional.cross_entropy(
            logits.unsqueeze(-1).expand(-1, -1, 2), labels.relu()[:, None].expand(-1, 2), reduction="none"
        )
        return (
            hard
            + each.sum()
            + each.sum(-1).square().mean()
            + functional.cross_entropy(logits, shares, weights, label_smoothing=0.1)
        )


def test_what_the_dynamo_exporter_drops_from_a_cross_entropy_comes_back(ctl):
    def make():
        data = {"x": torch.randn(SAMPLES, 5), "labels": torch.arange(SAMPLES) % 4 - 1}
        return Smoothed(5, 3), data | {"shares": torch.randn(SAMPLES, 3).softmax(1)}

    assert_trains_like(ctl, make, by_dynamo)
