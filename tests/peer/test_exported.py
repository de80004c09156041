"""Modules that PyTorch's two exporters have made ONNX files of, beside the modules themselves."""

import copy

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from kinks import clear_of_kinks
from safetensors.torch import load
from torch import nn
from twin import floats_of, full_except, loss_of, write_set

import traind
from harness import Daemon
from traind.onnx_export import export_module

BATCH, CLASSES, LR = 4, 5, 1e-3


class UNet2d(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inputs, outputs):
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.LeakyReLU())

        self.top, self.middle, self.bottom = block(3, 8), block(8, 16), block(16, 16)
        self.up, self.merge = nn.ConvTranspose2d(16, 8, 2, 2), block(24, 8)
        self.head = nn.Conv2d(16, CLASSES, 1)

    def forward(self, x):
        top = self.top(x)
        middle = self.middle(nn.functional.max_pool2d(top, 2))
        bottom = self.bottom(nn.functional.avg_pool2d(middle, 2))
        merged = self.merge(torch.cat([middle, self.up(bottom)], 1))
        return self.head(torch.cat([top, nn.functional.interpolate(merged, scale_factor=2, mode="bilinear")], 1))


def perceptron():
    return nn.Sequential(nn.Linear(12, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, CLASSES))


def from_timm(name, size=64, **options):
    return lambda: timm.create_model(name, num_classes=CLASSES, **options), (3, size, size)


CORE = {
    "convnext_atto": from_timm("convnext_atto", ls_init_value=0.5),
    "mobilenetv3_small_050": from_timm("mobilenetv3_small_050"),
    "regnety_002": from_timm("regnety_002", zero_init_last=False),
    "vit_tiny_patch16_224": from_timm("vit_tiny_patch16_224", img_size=64),
    "unet2d": (UNet2d, (3, 16, 24)),
    "perceptron": (perceptron, (12,)),
}
FAMILIES = {
    "swin_tiny_patch4_window7_224": from_timm(
        "swin_tiny_patch4_window7_224", 224, embed_dim=24, depths=(2, 2, 2, 2), drop_path_rate=0
    ),
    "mixer_s32_224": from_timm("mixer_s32_224", img_size=64),
    "mobilevit_xxs": from_timm("mobilevit_xxs", 128),
    "poolformer_s12": from_timm("poolformer_s12"),
    "ghostnet_050": from_timm("ghostnet_050", 96, drop_rate=0),
    "resnest14d": from_timm("resnest14d", zero_init_last=False),
    "nf_resnet26": from_timm("nf_resnet26"),
    "hrnet_w18_small": from_timm("hrnet_w18_small", 96),
    "tf_efficientnetv2_b0": from_timm("tf_efficientnetv2_b0"),
    "pvt_v2_b0": from_timm("pvt_v2_b0"),
    "cait_xxs24_224": from_timm("cait_xxs24_224", img_size=64, depth=2),
    "edgenext_xx_small": from_timm("edgenext_xx_small"),
}


def export_by_tracing(module, example, path):
    """Tracing runs the module once, which moves its running statistics before they are saved."""
    options = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(module, (example,), path, dynamo=False, **axes, **options)


def export_plainly(module, example, path):
    torch.onnx.export(copy.deepcopy(module), (example,), path, dynamo=True, verbose=False)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("exported")) as daemon:
        yield daemon


def random_job(folder, module, shape):
    x = torch.randn(2 * BATCH, *shape)
    outputs = copy.deepcopy(module).eval()(x[:1])
    y = torch.randn(len(x), CLASSES) if len(shape) == 1 else torch.randint(CLASSES, (len(x), *outputs.shape[2:]))
    job = {
        "data": {"format": "npy", "train": str(folder), "shuffle": False},
        "batch": BATCH,
        "epochs": 1,
        "precision": "fp32",
        "loss": {"name": "mse" if len(shape) == 1 else "cross_entropy"},
        "optimizer": {"name": "sgd", "lr": LR},
        "schedule": {"name": "constant", "warmup_epochs": 0},
    }
    return x, y, job


def trained_by_pytorch(module, x, y, loss):
    """In float64 and in fp32. Moves each batch of `x` clear of the kinks of the model that meets it."""
    dtypes = (torch.float64, torch.float32)
    peers = [copy.deepcopy(module).to(dtype) for dtype in dtypes]
    optimizers = [torch.optim.SGD(peer.parameters(), LR, momentum=0.9) for peer in peers]
    for samples, targets in zip(x.split(BATCH), y.split(BATCH), strict=True):
        samples.copy_(clear_of_kinks(samples, *peers))
        for peer, optimizer, dtype in zip(peers, optimizers, dtypes, strict=True):
            optimizer.zero_grad()
            loss_of(peer(samples.to(dtype)), targets, **loss).backward()
            optimizer.step()
    return peers


def distance(one, other):
    first, second = floats_of(one), floats_of(other)
    return torch.cat([(first[name] - second[name]).flatten() for name in first]).norm().item()


def assert_trains_like(daemon, make, shape, export, name):
    torch.manual_seed(0)
    module, ctl, folder = make(), daemon.ctl, daemon.ctl.folder / f"{name} {export.__name__}"
    x, y, job = random_job(folder, module, shape)
    export(module, x[:BATCH], ctl.folder / "net.onnx")
    exact, single = trained_by_pytorch(module, x, y, job["loss"])
    write_set(folder, x, y)
    result = ctl.train(job | {"model": {"onnx": str(ctl.folder / "net.onnx")}})
    ours = copy.deepcopy(module)
    ours.load_state_dict(load(ctl.weights(result["id"])))

    update, error, rounding = (distance(each, exact) for each in (module, ours, single))
    print(f"\n{name}, {export.__name__}: ours {error / update:.1e}, PyTorch's {rounding / update:.1e} of the update")
    assert rounding < update / 100, "it is too chaotic to tell anything"
    assert error <= 1e-3 * update + 4 * rounding

    ctl("export", result["id"], "-o", folder / "trained.onnx")
    session = onnxruntime.InferenceSession(folder / "trained.onnx")
    (found,) = session.run(None, {session.get_inputs()[0].name: x[:BATCH].numpy()})
    expected = ours.eval()(x[:BATCH]).detach().numpy()
    np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())
    if found.ndim == 2:
        predictions = ctl.json("predict", result["id"], folder / "x.npy")["predictions"][:BATCH]
        theirs = found if len(shape) == 1 else torch.from_numpy(found).softmax(1)
        np.testing.assert_allclose([one["probabilities"] or one["values"] for one in predictions], theirs, atol=1e-4)
    ctl("delete", result["id"])


@pytest.mark.parametrize("export", [export_by_tracing, export_module])
@pytest.mark.parametrize(
    "name",
    [
        *full_except(CORE, "unet2d"),
        *(pytest.param(name, marks=[pytest.mark.full, pytest.mark.slow]) for name in FAMILIES),
    ],
)
def test_two_steps_match_float64(daemon, name, export):
    assert_trains_like(daemon, *(CORE | FAMILIES)[name], export, name)


@pytest.mark.full
@pytest.mark.parametrize("name", ["unet2d", "perceptron"])
def test_parameters_that_the_default_options_merge_or_drop_come_back(daemon, name):
    assert_trains_like(daemon, *CORE[name], export_plainly, name)


def assert_is_refused_as_folded(ctl, path, cause):
    job = {"model": {"onnx": path}, "data": {"format": "synthetic"}}
    assert cause in ctl.refusal("plan", job)
    ctl("plan", job, "--set", "model.allow_folded=true")


@pytest.mark.full
def test_parameters_that_were_folded_for_good_are_refused(daemon):
    export_plainly(CORE["vit_tiny_patch16_224"][0](), torch.randn(2, 3, 64, 64), daemon.ctl.folder / "token.onnx")
    assert_is_refused_as_folded(daemon.ctl, "token.onnx", "such as cls_token, which would not be trained")


@pytest.mark.full
@pytest.mark.parametrize("dynamo", [False, True])
def test_batch_norms_that_were_folded_away_are_refused(daemon, dynamo):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, CLASSES)).eval()
    torch.onnx.export(module, (torch.randn(2, 3, 4, 4),), daemon.ctl.folder / "folded.onnx", dynamo=dynamo)
    assert_is_refused_as_folded(daemon.ctl, "folded.onnx", "batch norms folded")


@pytest.mark.full
def test_a_module_becomes_a_job_in_one_call(daemon):
    module = timm.create_model("resnet10t", num_classes=CLASSES, drop_rate=0.2, drop_path_rate=0.2).eval()
    client = traind.Client(state_dir=daemon.ctl.state)
    phases = [{"epochs": 1, "size": 32, "batch": 4}, {"epochs": 1, "size": 64, "batch": 3}]
    spec = {"data": {"format": "synthetic", "samples": 12, "validation_fraction": 0.25}, "phases": phases}
    job = client.run(spec, model=module, example=torch.randn(1, 3, 48, 48), progress=False)
    assert (job.step, job.validation.samples, module.training) == (5, 3, False)
    module.load_state_dict(load(client.export(job, daemon.ctl.folder / "module.safetensors").read_bytes()))
