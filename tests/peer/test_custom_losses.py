"""PyTorch's losses keep their options through an export, which its ONNX exporter alone does not see to."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import traind

pytestmark = pytest.mark.full

BATCH, CLASSES = 6, 4
RANDOM = torch.Generator().manual_seed(0)
X, VALUES = torch.randn(2, BATCH, CLASSES, generator=RANDOM)
WEIGHTS = torch.rand(CLASSES, generator=RANDOM) + 0.5
LABELS = torch.tensor([0, 3, 1, 1, 2, 3])
SOME = torch.tensor([0, -100, 1, 1, -100, 3])
SIGNS = torch.tensor([1.0, -1, 1, 1, -1, -1])
BITS, SHARES = (VALUES > 0).float(), VALUES.softmax(1)
entropy, with_logits = functional.cross_entropy, functional.binary_cross_entropy_with_logits

LOSSES = {
    "weighted and ignored": (nn.CrossEntropyLoss(WEIGHTS), SOME),
    "a class ignored": (partial(entropy, ignore_index=1), LABELS),
    "for each sample": (lambda out, y: entropy(out, y, reduction="none").sum() / 6, SOME),
    "focal": (lambda out, y: ((1 - (-(each := entropy(out, y, reduction="none"))).exp()) ** 2 * each).mean(), LABELS),
    "smoothed": (nn.CrossEntropyLoss(label_smoothing=0.2), LABELS),
    "smoothed, weighted and ignored": (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.2), SOME),
    "smoothed, for each sample": (partial(entropy, label_smoothing=0.2, reduction="none"), SOME),
    "dense": (lambda out, y: entropy(out.T[None], y[None], WEIGHTS, label_smoothing=0.1, reduction="sum"), SOME),
    "soft targets": (entropy, SHARES),
    "soft, smoothed and weighted": (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.2), SHARES),
    "nll": (lambda out, y: functional.nll_loss(out.log_softmax(1), y, WEIGHTS), SOME),
    "nll for each": (lambda out, y: functional.nll_loss(out, y, WEIGHTS, reduction="none").sum() / 6, SOME),
    "bce": (lambda out, y: functional.binary_cross_entropy(out.sigmoid(), y, WEIGHTS), BITS),
    "bce, saturated": (lambda out, y: functional.binary_cross_entropy((out > 0).float(), y) + out.mean(), BITS),
    "logits": (nn.BCEWithLogitsLoss(WEIGHTS, pos_weight=WEIGHTS.flip(0)), BITS),
    "huge logits": (lambda out, y: with_logits(out * 300, y) / 300, BITS),
    "logits of zero": (lambda out, y: with_logits(out - out.detach(), y), BITS),
    "huge log-sigmoid": (lambda out, y: -functional.logsigmoid(out * y * 300).mean() / 300, VALUES),
    "softplus": (lambda out, y: functional.softplus(out * y * 100, beta=2).mean() / 100, VALUES),
    "kl with zeros": (lambda out, y: functional.kl_div(out.log_softmax(1), y, reduction="batchmean"), BITS),
    "logsumexp": (lambda out, y: (out * y * 100).logsumexp(1).mean() / 100, VALUES),
    "mse": (nn.MSELoss(), VALUES),
    "l1": (nn.L1Loss(), VALUES),
    "smooth l1": (nn.SmoothL1Loss(beta=0.5), VALUES),
    "huber": (nn.HuberLoss(delta=0.5), VALUES),
    "poisson": (nn.PoissonNLLLoss(), BITS),
    "soft margin": (nn.SoftMarginLoss(), BITS * 2 - 1),
    "multilabel": (nn.MultiLabelSoftMarginLoss(WEIGHTS), BITS),
    "ranking": (lambda out, y: functional.margin_ranking_loss(out[:, 0], out[:, 1], y, margin=0.5), SIGNS),
    "cosine": (lambda out, y: functional.cosine_embedding_loss(out[:, :2], out[:, 2:], y), SIGNS),
    "similarity": (lambda out, y: 1 - functional.cosine_similarity(out, y).mean(), VALUES),
    "triplet": (lambda out, y: functional.triplet_margin_loss(out, y, y.flip(1)), VALUES),
    "one-hot": (lambda out, y: (out.softmax(1) * functional.one_hot(y, CLASSES)).mean(), LABELS),
    "variance": (lambda out, y: (out.std(0) + (out * y).var(0)).mean(), VALUES),
    "off the diagonal": (lambda out, y: (out @ y.T * (1 - torch.eye(len(out)))).square().mean(), VALUES),
    "a filled diagonal": (lambda out, y: (out @ y.T).fill_diagonal_(-torch.inf).logsumexp(1).mean(), VALUES),
    "distances": (lambda out, y: (torch.cdist(out, out) + torch.cdist(out, y, p=1)).mean(), VALUES),
    "gathered": (lambda out, y: -out.log_softmax(1).gather(dim=1, index=y[:, None]).mean(), LABELS),
    "a loop": (lambda out, y: sum(row.square().sum() * place for place, row in enumerate(out)) / 10, VALUES),
}


@pytest.mark.filterwarnings("ignore:neither the module nor the loss")
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_and_its_gradient_are_pytorchs(client, name):
    torch.manual_seed(0)
    (loss, targets), module = LOSSES[name], nn.Linear(CLASSES, CLASSES)
    (expected := loss(module(X), targets).mean()).backward()
    stepped = module.weight.detach() - module.weight.grad
    spec = {"batch": BATCH, "epochs": 1, "data": {"shuffle": False}, "optimizer": {"name": "sgd", "lr": 1}}
    spec["schedule"] = {"name": "constant", "warmup_epochs": 0}
    job = client.run(spec, model=module, loss=loss, data=(X, targets), progress=False)
    assert job.loss == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(client.load_into(job, module).weight, stepped, rtol=0, atol=1e-5)


@pytest.mark.parametrize("label", [-1, CLASSES])
@pytest.mark.parametrize("name", ["one-hot", "gathered", "for each sample"])
def test_a_label_that_pytorch_refuses_fails_the_job(client, name, label):
    labels = LABELS.index_fill(0, torch.tensor(4), label)
    own = {"model": nn.Linear(CLASSES, CLASSES), "loss": LOSSES[name][0], "data": (X, labels)}
    with pytest.raises(traind.JobFailed, match='sample "4" has an index outside'):
        client.run({"batch": BATCH, "epochs": 1}, progress=False, **own)
