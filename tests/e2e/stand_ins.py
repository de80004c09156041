"""The stand-ins for the GPU vendors' libraries, which docs/gpu-testing.md describes, and jobs that suit them."""

import gzip
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from graphs import model_of, node, save
from harness import BIN, BUILD, Daemon, environment, finish

LIBRARIES = BUILD / "stand-ins"
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
REFUSAL = "the stand-in refuses"
MIB = 1 << 20


class StandIns:
    """Two GPUs of each vendor, for the programs that are given `variables`."""

    def __init__(self, folder):
        self.folder = folder
        self._settings = folder / "stand-ins"
        self._settings.mkdir(parents=True)
        self.variables = {"LD_LIBRARY_PATH": str(LIBRARIES), "STAND_IN_FOLDER": str(self._settings)}

    def daemon(self, devices, *arguments):
        require_vendor(devices)
        return Daemon(self.folder, "--devices", devices, *arguments, env=self.variables)

    def selftest(self, device, *arguments, status=0):
        """What it prints."""
        require_vendor(device)
        command = [BIN / "traind-worker", "--selftest", device, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return finish(subprocess.Popen(command, env=environment(**self.variables), text=True, **pipes), status).stdout

    def shares(self):
        """The bytes that each process holds of a GPU."""
        return [path.stat().st_size for gpu in ("sm_90-?", "gfx90a-?") for path in self._settings.glob(f"{gpu}/*")]

    def set(self, **settings):
        for name, value in settings.items():
            (self._settings / name).write_text(str(value))

    def fail(self, *faults):
        self.set(faults="\n".join(faults))

    def take_calls(self):
        """How often one process has used each function and engine at the most, since this was last called."""
        path = self._settings / "calls"
        uses = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
        path.write_text("")
        return dict(sorted((name, int(use)) for name, use in uses))  # The largest count of a name comes last.

    def take_launches(self):
        """How many kernels have been queued since this was last called."""
        path = self._settings / "launches"
        count = path.stat().st_size if path.exists() else 0
        path.write_text("")
        return count

    def break_library(self, name):
        """Puts a file that cannot be loaded in its place. Taking it away would uncover the real one."""
        (broken := self.folder / "broken").mkdir()
        (broken / name).touch()
        self.variables["LD_LIBRARY_PATH"] = f"{broken}:{LIBRARIES}"


def require_vendor(device):
    if not (BUILD / f"lib/libtraind-{device.partition(':')[0]}.so").exists() or not LIBRARIES.exists():
        pytest.skip("needs the GPU module and its stand-ins, which scripts/setup --gpu-sdks builds")


def forget(state, *shelves):
    """Empties those parts of a daemon's GPU cache."""
    for shelf in shelves:
        shutil.rmtree(state / "cache/gpu" / shelf, ignore_errors=True)


def write_fashion_mnist(folder, part, count):
    """The first images of `part`, which is train or t10k."""

    def read(name, header_bytes, shape):
        with gzip.open(FASHION_MNIST / f"{part}-{name}-ubyte.gz") as file:
            return np.frombuffer(file.read(header_bytes + np.prod(shape))[header_bytes:], np.uint8).reshape(shape)

    folder.mkdir(parents=True)
    np.save(folder / "x.npy", read("images-idx3", 16, (count, 1, 28, 28)).astype(np.float32) / 255)
    np.save(folder / "y.npy", read("labels-idx1", 8, (count,)).astype(np.int64))
    return str(folder)


def small_resnet():
    """A stem, a pool, and a residual block with a strided shortcut."""
    nodes, weights = [], {"fc.weight": (10, 16), "fc.bias": np.zeros(10, np.float32)}

    def conv_norm(name, source, shape, stride):
        norm = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}
        norm = {f"{name}.bn.{key}": np.full(shape[0], value, np.float32) for key, value in norm.items()}
        weights.update(norm | {f"{name}.weight": shape})
        window = {"strides": [stride] * 2, "pads": [shape[2] // 2] * 4}
        nodes.append(node("Conv", f"{source} {name}.weight", f"{name}.conv", **window))
        outputs = f"{name} {name}.mean {name}.variance"
        nodes.append(node("BatchNormalization", " ".join([f"{name}.conv", *norm]), outputs, training_mode=1))

    conv_norm("stem", "x", (8, 1, 3, 3), 2)
    nodes += [node("Relu", "stem", "a"), node("MaxPool", "a", "b", kernel_shape=[2, 2], strides=[2, 2])]
    conv_norm("first", "b", (16, 8, 3, 3), 2)
    nodes.append(node("Relu", "first", "c"))
    conv_norm("second", "c", (16, 16, 3, 3), 1)
    conv_norm("shortcut", "b", (16, 8, 1, 1), 2)
    nodes += [
        node("Add", "second shortcut", "d"),
        node("Relu", "d", "e"),
        node("GlobalAveragePool", "e", "f"),
        node("Flatten", "f", "g"),
        node("Gemm", "g fc.weight fc.bias", "y", transB=1),
    ]
    return model_of(nodes, weights, ("batch", 1, 28, 28), ("batch", 10))


def fashion_job(folder, samples, **fields):
    """The small ResNet on so many real images, at batch 16."""
    return {
        "model": save(small_resnet(), folder / "resnet.onnx"),
        "data": {
            "format": "npy",
            "train": write_fashion_mnist(folder / "train", "train", samples),
            "validation": write_fashion_mnist(folder / "validation", "t10k", 20),
        },
        "batch": 16,
        "epochs": 1,
        "optimizer": {"name": "sgd", "lr": 0.05},
    } | fields


def assert_tracks(losses, expected):
    """The self-test's rule for bf16: to 5% of the losses' fall."""
    (steps, found), (expected_steps, wanted) = np.transpose(losses), np.transpose(expected)
    assert list(steps) == list(expected_steps)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=0.05 * (wanted[0] - wanted[-1]))
