"""A module trains as it does in PyTorch, whatever it freezes, detaches, shares or leaves unused."""

import copy
from functools import partial

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load, save_file, save_model
from torch import nn
from torch.nn import functional

import traind
from harness import Daemon
from sample_data import write_image_folder
from traind.onnx_export import export_module

pytestmark = pytest.mark.full

BATCH, STEPS, CLASSES, SHAPE = 4, 3, 3, (2, 6, 6)
OPTIMIZER = {"name": "sgd", "lr": 0.1, "momentum": 0, "weight_decay": 0.1, "decay_norm_and_bias": True}


class Net(nn.Module):
    """Its activations are smooth, so that rounding stays small."""

    def __init__(self):
        super().__init__()
        self.stem, self.bn = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4)
        self.mix, self.out = nn.Linear(4, 4), nn.Linear(4, CLASSES)
        self.bn.running_mean.normal_()
        self.bn.num_batches_tracked += 7

    def pooled(self, x):
        return self.bn(self.stem(x)).tanh().mean((2, 3))

    def forward(self, x):
        return self.out(self.mix(self.pooled(x)).tanh())


class PartlyFrozen(Net):
    def __init__(self):
        super().__init__()
        self.bn.eval()
        self.stem.weight.requires_grad_(False)


class Gated(Net):
    """No gradient reaches `gate`, and only a part of theirs reaches the others."""

    def __init__(self):
        super().__init__()
        self.gate, self.share = nn.Linear(4, 4), nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        y = self.pooled(x)
        return self.out(self.mix(y) * self.gate(y).detach() + y * y.detach() * self.share)


class Taught(Net):
    def forward(self, x):
        y = self.pooled(x)
        with torch.no_grad():
            scale = self.mix(y).sigmoid()
            scale *= 2
        return self.out(self.mix(y) * scale)


class Inferring(Net):
    def forward(self, x):
        with torch.inference_mode():
            y = self.stem(x).tanh()
        return self.out(self.mix(self.bn(y.clone()).mean((2, 3))))


class Padded(Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, 4, padding_idx=1)
        self.register_buffer("rows", torch.tensor([0, 1, 1, 2]))

    def pooled(self, x):
        return super().pooled(x) + self.table(self.rows).sum(0)


class Hooking(Net):
    def pooled(self, x):
        y = super().pooled(x)
        if y.requires_grad:
            y.register_hook(torch.neg)
        return y


class Buffered(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.3, -0.2]).view(2, 1, 1))
        self.register_buffer("smooth", torch.rand(2, 1, 2, 2), persistent=False)
        self.register_buffer("order", torch.tensor([1, 0]))
        self.register_buffer("keep", torch.tensor([True, False, True, True]))
        self.register_buffer("barred", torch.tensor([0, 0, -torch.inf, 0]))
        self.plain = torch.rand(4, 4)

    def forward(self, x):
        y = self.pooled(functional.conv2d((x - self.mean)[:, self.order], self.smooth, groups=2))
        return self.out(self.mix(functional.linear(y, self.plain) * self.keep) + (y + self.barred).softmax(1))


class Cluttered(Net):
    """It has tied weights, a second output, and tensors of several types that it never uses."""

    def __init__(self):
        super().__init__()
        self.again, self.side, self.spare, self.same_bn = nn.Linear(4, 4), nn.Linear(4, 2), nn.BatchNorm1d(5), self.bn
        self.again.weight = self.mix.weight
        for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.uint8, torch.int32):
            self.register_buffer(str(dtype).removeprefix("torch.") + "_table", (torch.rand(3) * 100).to(dtype) + 1)
        self.register_buffer("huge", torch.tensor(2**60 + 1))
        self.register_buffer("nothing", torch.empty(0))

    def forward(self, x):
        y = self.pooled(x) + self.same_bn(self.stem(-x)).mean((2, 3))
        return self.out(self.again(self.mix(y).tanh())), self.side(y)


class Siamese(Net):
    def pooled(self, x):
        return super().pooled(x) * super().pooled(x.flip(1) * 2)


class OddlyNormed(Net):
    def __init__(self):
        super().__init__()
        self.bn = nn.BatchNorm2d(4, eps=0.1, momentum=0.4, affine=False)
        self.untracked, self.fixed_scale = nn.BatchNorm1d(4, track_running_stats=False), nn.BatchNorm1d(4)
        self.fixed_scale.requires_grad_(False)

    def pooled(self, x):
        y = super().pooled(x)
        return self.untracked(y) + self.fixed_scale(y * y)


class Reparametrised(Net):
    """Its weight is normalised, its pooling has a learnt power, and its sign has a straight-through gradient."""

    def __init__(self):
        super().__init__()
        self.mix = nn.utils.parametrizations.weight_norm(self.mix)
        self.power = nn.Parameter(torch.tensor([3.0]))

    def pooled(self, x):
        y = self.stem(x).sigmoid().pow(self.power).mean((2, 3)).pow(1 / self.power)
        return y + (y.sign() - y).data * 0.5


class Encoding(Net):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, activation="gelu", batch_first=True)

    def pooled(self, x):
        return self.encoder(self.stem(x).flatten(2).transpose(1, 2))[:, 0]


class SpectrallyNormed(Net):
    def __init__(self):
        super().__init__()
        self.mix = nn.utils.parametrizations.spectral_norm(self.mix)
        self.mix.parametrizations.weight[0]._u.normal_()


class Clamping(Net):
    def forward(self, x):
        self.mix.weight.data.clamp_(-1, 1)
        return super().forward(x)


class Renorming(Net):
    def forward(self, x):
        self.mix.weight.data = self.mix.weight.data.renorm(2, 0, 10)
        return super().forward(x)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return -gradient


class Adversarial(Net):
    def pooled(self, x):
        return Reversal.apply(super().pooled(x))


class Attending(Net):
    def pooled(self, x):
        tokens = self.stem(x).flatten(2).transpose(1, 2).unsqueeze(1)
        return functional.scaled_dot_product_attention(tokens, tokens, tokens, dropout_p=0.3).mean((1, 2))


def by_dynamo(module, path):
    shapes = ({0: torch.export.Dim.AUTO},)
    torch.onnx.export(module, (torch.randn(2, *SHAPE),), path, optimize=False, dynamic_shapes=shapes, verbose=False)


def by_tracing(module, path):
    options = {"training": torch.onnx.TrainingMode.PRESERVE, "do_constant_folding": False, "input_names": ["x"]}
    torch.onnx.export(module, (torch.randn(2, *SHAPE),), path, dynamo=False, dynamic_axes={"x": {0: "n"}}, **options)


def by_client(module, path):
    export_module(module, torch.randn(1, *SHAPE), path)


@pytest.fixture(scope="module")
def ctl(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("modules")
    np.save(folder / "x.npy", torch.randn(BATCH * STEPS, *SHAPE).numpy())
    np.save(folder / "y.npy", np.arange(BATCH * STEPS) % CLASSES)
    with Daemon(folder) as daemon:
        yield daemon.ctl


def job_for(ctl, path, **fields):
    data = {"format": "npy", "train": str(ctl.folder), "shuffle": False}
    plain = {"batch": BATCH, "epochs": 1, "optimizer": OPTIMIZER, "schedule": {"name": "constant", "warmup_epochs": 0}}
    return plain | {"model": {"onnx": str(path)}, "data": data} | fields


def trained_by_pytorch(ctl, module):
    module = copy.deepcopy(module)
    optimizer = torch.optim.SGD(module.parameters(), OPTIMIZER["lr"], weight_decay=OPTIMIZER["weight_decay"])
    x, y = (torch.from_numpy(np.load(ctl.folder / name)).split(BATCH) for name in ("x.npy", "y.npy"))
    for samples, labels in zip(x, y, strict=True):
        outputs = module(samples)
        optimizer.zero_grad()
        functional.cross_entropy(outputs[0] if isinstance(outputs, tuple) else outputs, labels).backward()
        optimizer.step()
    return module.state_dict()


@pytest.mark.parametrize(
    "make", [PartlyFrozen, Gated, Taught, Inferring, Padded, Buffered, Cluttered, OddlyNormed, Reparametrised, Encoding]
)
def test_the_clients_export_gives_pytorchs_whole_state_dict(ctl, make):
    torch.manual_seed(0)
    module, path = make(), ctl.folder / f"{make.__name__}.onnx"
    before = copy.deepcopy(module.state_dict())
    by_client(module, path)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    job = ctl.train(job_for(ctl, path))
    assert len(job["warnings"]) == (make is Cluttered)
    found, expected = load(ctl.weights(job["id"])), trained_by_pytorch(ctl, module)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    for name, tensor in before.items():
        assert torch.equal(found[name], tensor) == torch.equal(expected[name], tensor), name
    module.load_state_dict(found)


@pytest.mark.parametrize("make", [Gated, Buffered])
def test_the_dynamo_exporters_own_file_tells_buffers_and_detach(ctl, make):
    torch.manual_seed(0)
    module, path = make(), ctl.folder / f"dynamo {make.__name__}.onnx"
    by_dynamo(module, path)
    found, expected = load(ctl.weights(ctl.train(job_for(ctl, path))["id"])), trained_by_pytorch(ctl, module)
    expected["bn.num_batches_tracked"] = torch.tensor(STEPS)  # The file lacks the count.
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("export", [by_client, by_dynamo, by_tracing])
def test_a_norm_that_is_called_twice_trains_both_times(ctl, export):
    torch.manual_seed(0)
    module, path = Siamese(), ctl.folder / f"siamese {export.__name__}.onnx"
    module.bn.num_batches_tracked.zero_()
    export(module, path)
    module.bn.num_batches_tracked.zero_()  # Tracing counts a batch.
    found, expected = load(ctl.weights(ctl.train(job_for(ctl, path))["id"])), trained_by_pytorch(ctl, module)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("export", [by_dynamo, by_tracing])
def test_a_norm_in_eval_mode_beside_dropout_keeps_its_statistics(ctl, export):
    module, path = nn.Sequential(Net(), nn.Dropout(0.1)), ctl.folder / f"eval {export.__name__}.onnx"
    module[0].bn.eval()
    export(module, path)
    found = load(ctl.weights(ctl.train(job_for(ctl, path))["id"]))
    assert torch.equal(found["0.bn.running_mean"], module[0].bn.running_mean)
    assert not torch.equal(found["0.bn.weight"], module[0].bn.weight)


@pytest.mark.parametrize("export", [by_client, by_tracing])
def test_attention_drops_in_training(ctl, export):
    path = ctl.folder / f"attention {export.__name__}.onnx"
    export(Attending(), path)
    job = ctl.train(job_for(ctl, path, batch=BATCH * STEPS, epochs=4, optimizer={"lr": 0}))
    assert job["warnings"] == []
    assert len({loss for _, loss in ctl.losses(job["id"])}) == 4


def test_weights_replace_the_tied_and_the_unused_tensors_too(ctl):
    path, other = ctl.folder / "cluttered.onnx", Cluttered()
    by_client(Cluttered(), path)
    save_model(other, ctl.folder / "other.safetensors")  # It keeps one name of each tied tensor.
    job = job_for(ctl, path, max_steps=0)
    job["model"]["weights"] = "other.safetensors"
    torch.testing.assert_close(load(ctl.weights(ctl.train(job)["id"])), other.state_dict(), rtol=0, atol=0)

    by_client(Buffered(), path)
    save_file(Buffered().state_dict() | {"order": torch.tensor([0, 1])}, ctl.folder / "other.safetensors")
    assert "its order differs from the graph's" in ctl.refusal("plan", job)


@pytest.mark.parametrize(
    "wrap", [nn.Module.half, nn.Module.double, nn.Module.eval, partial(torch.compile, backend="eager")]
)
def test_a_module_of_another_type_or_in_a_wrapper_loads_back(ctl, wrap):
    module, client = wrap(Net()), traind.Client(state_dir=ctl.state)
    spec = job_for(ctl, "") | {"model": {}}
    with torch.no_grad():
        job = client.run(spec, model=module, example=torch.randn(1, *SHAPE), progress=False)
    module.load_state_dict(load(ctl.weights(job.id)))
    assert module.bn.num_batches_tracked == 7 + STEPS


def test_what_no_export_keeps_is_refused(ctl):
    path = ctl.folder / "refused.onnx"
    with pytest.raises(ValueError, match="Reversal has a backward pass of its own"):
        by_client(Adversarial(), path)
    for module in (Clamping(), Renorming()):
        with pytest.raises(ValueError, match=r"changes its parameter mix\.weight"):
            by_client(module, path)
    with pytest.raises(ValueError, match="0 has momentum=None"):
        by_client(nn.Sequential(nn.BatchNorm2d(2, momentum=None), Net()), path)
    masked = Net()
    masked.mix.weight.register_hook(torch.triu)
    with pytest.raises(ValueError, match=r"mix\.weight has a backward hook"):
        by_client(masked, path)
    with pytest.raises(ValueError, match="puts a backward hook on a tensor"):
        by_client(Hooking(), path)
    tracked = nn.Sequential(nn.InstanceNorm2d(2, track_running_stats=True), Net())
    for module, buffer, cause in ((SpectrallyNormed(), "_u", "changes its buffer"), (tracked, "running_mean", "norm")):
        with pytest.raises(ValueError, match=f"changes its buffer .*{buffer}"):
            by_client(module, path)
        by_dynamo(module, path)
        assert cause in ctl.refusal("plan", job_for(ctl, path))


@pytest.mark.slow
def test_a_pretrained_module_gets_the_defaults_for_fine_tuning(ctl):
    client, spec = traind.Client(state_dir=ctl.state), {"data": {"train": write_image_folder(ctl.folder / "a", 60)}}
    specs = []
    for pretrained in (False, True):
        module = timm.create_model("resnet18.a1_in1k", pretrained=pretrained, num_classes=3)
        module.pretrained_cfg["mean"] = (0.1, 0.2, 0.3)
        specs.append(client.plan(spec, model=module, example=torch.randn(1, 3, 64, 64)).spec)
    assert [each["model"]["pretrained"] for each in specs] == [False, True]
    assert [each["data"]["augment"]["crop_scale"][0] for each in specs] == [0.08, 0.7]
    assert specs[1]["data"]["mean"] == [0.1, 0.2, 0.3]
