"""What a module draws only in training is on in a job's steps, and off in its validation, predictions and export."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

from traind.onnx_export import export_module

pytestmark = pytest.mark.filterwarnings("ignore:.*validation samples are in the training set")

SPEC = {"batch": 8, "epochs": 1, "data": {"shuffle": False}, "optimizer": {"name": "sgd", "lr": 0.1}}
X = 3 * torch.randn(16, 3, generator=torch.Generator().manual_seed(0))
Y = torch.arange(16) % 3


class DropPath(nn.Module):
    def forward(self, x):
        return x / 0.5 * torch.floor(torch.rand(x.shape[0], 1) + 0.5) if self.training else x


class Noisy(nn.Sequential):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x) if self.training else x)


class Halving(nn.Module):
    def forward(self, x):
        return (x * torch.rand_like(x))[:, :2] if self.training else x


MODULES = {
    "stochastic depth": lambda: nn.Sequential(nn.Linear(3, 3), DropPath(), nn.Linear(3, 3)),
    "noise around other draws": lambda: Noisy(nn.Linear(3, 3), DropPath()),
}


@pytest.mark.full
@pytest.mark.parametrize("name", MODULES)
def test_only_training_draws(client, tmp_path, name):
    torch.manual_seed(0)
    module = MODULES[name]().eval()
    undisturbed = functional.cross_entropy(module(X[:8]), Y[:8]).item()
    own = {"model": module, "loss": functional.cross_entropy, "data": (X, Y), "validation_data": (X[:11], Y[:11])}
    job = client.run(SPEC, **own, progress=False)
    assert client.history(job).steps[0].loss != pytest.approx(undisturbed, rel=1e-3)

    client.load_into(job, module)
    logits = module(X).detach()
    assert job.validation.loss == pytest.approx(functional.cross_entropy(logits[:11], Y[:11]).item(), rel=1e-5)
    np.save(tmp_path / "x.npy", X.numpy())
    predicted = [each.outputs["output"].values for each in client.predict(job, tmp_path / "x.npy").predictions]
    np.testing.assert_allclose(predicted, logits, atol=1e-5)
    client.export(job, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    np.testing.assert_allclose(session.run(["output"], {"x": X.numpy(), "y": Y.numpy()})[0], logits, atol=1e-5)


@pytest.mark.full
def test_a_mask_that_eval_mode_draws_too_is_drawn_in_validation(client):
    def loss(logits, labels):
        masked = torch.bernoulli(torch.full(logits.shape, 0.25)).bool()
        return {"loss": functional.cross_entropy(logits * ~masked, labels), "masked": masked.float().mean()}

    many = (X.repeat(25, 1), Y.repeat(25))
    job = client.run(SPEC, model=nn.Linear(3, 3), loss=loss, data=(X, Y), validation_data=many, progress=False)
    assert job.validation.scores["masked"] == pytest.approx(0.25, abs=0.05)  # Four standard errors.


@pytest.mark.full
@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Noisy(nn.Linear(3, 3), nn.BatchNorm1d(3)), "holds a batch norm"),
        (nn.Sequential(nn.Linear(3, 3), Halving()), "another shape"),
    ],
)
def test_what_one_graph_cannot_hold_is_refused(tmp_path, module, message):
    with pytest.raises(ValueError, match=message):
        export_module(module, (X, Y % 2), tmp_path / "model.onnx", loss=functional.cross_entropy)
