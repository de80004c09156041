"""The self-test on the stand-ins: it passes the shipped modules, and fails each that has a mistake planted in it."""

import re
import subprocess

import pytest

from harness import BUILD, ROOT
from stand_ins import REFUSAL, StandIns, require_vendor

CUDA = "engine/backends/cuda"
DRIVER = "engine/backends/gpu/vendor/runtime_driver.h"
GRAPH = "engine/backends/gpu/vendor/runtime_graph.h"
CONV, MATMUL, SUM = "bf16 op conv, dilated", "bf16 op matmul, linear layer", "exchange all-reduce"
ATTENTION = "bf16 op attention, packed"


@pytest.fixture
def gpus(tmp_path):
    return StandIns(tmp_path)


@pytest.mark.parametrize("device", ["cuda:0", "hip:0"])
def test_the_shipped_modules_pass(gpus, device):
    output = gpus.selftest(device, "--filter", CONV, MATMUL, SUM, ATTENTION)
    assert "5 passed, 0 failed" in output
    assert REFUSAL not in output


@pytest.mark.parametrize("device", ["cuda:0", "hip:0"])
def test_matrix_kernels_pass_unless_the_instructions_differ_from_the_manuals(gpus, device):
    check = "bf16 matrix matmul, linear layer"
    assert "2 passed, 0 failed and 0 skipped" in gpus.selftest(device, "--filter", check)
    gpus.set(layout=1)
    assert re.search(f"FAILED +{check}.*traind-matrix.*disagrees", gpus.selftest(device, "--filter", check, status=1))
    assert "0 failed" in gpus.selftest(device, "--filter", MATMUL, "--gpu-disable", "matrix")


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_every_layer_passes_on_the_libraries(gpus, precision):
    layers = [f"{precision} op {layer}" for layer in ("conv", "matmul", "attention")]
    assert REFUSAL not in gpus.selftest("cuda:0", "--filter", *layers)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_rounding_alone_fails_no_models_check(gpus, precision):
    assert "6 passed, 0 failed" in gpus.selftest("cuda:0", "--filter", f"{precision} train")


def build_module(folder, vendor, path, right, wrong):
    """Builds the vendor's module into `folder` with one edit to one file, from the commands of the real build."""
    text = (ROOT / path).read_text()
    assert text.count(right) == 1
    (edited := folder / path).parent.mkdir(parents=True)
    edited.write_text(text.replace(right, wrong))

    module = f"lib/libtraind-{vendor}.so"
    *steps, link = subprocess.check_output(["ninja", "-t", "commands", module], cwd=BUILD, text=True).splitlines()
    source = path if path.endswith(".cpp") else f"engine/backends/{vendor}/platform.cpp"
    (step,) = (step for step in steps if step.endswith(source))
    product = re.search(r" -o (\S+)", step)[1]
    step = step.replace(" -I", f" -I{folder} -w -I", 1).replace(str(ROOT / path), str(edited))
    for command in (step, link):
        command = command.replace(product, f"{folder}/edited.o").replace(module, f"{folder}/libtraind-{vendor}.so")
        subprocess.run(command, shell=True, cwd=BUILD, check=True)


# Each is a file, its right text, the wrong one, the check that must fail, and what that must say.
MISTAKES = {
    "swapped tensor strides": (
        f"{CUDA}/cudnn_convolution.cpp",
        "Dims{0, 3, 1, 2}",
        "Dims{0, 3, 2, 1}",
        CONV,
        "axis 2 of y",
    ),
    "flipped filter": (
        f"{CUDA}/cudnn_convolution.cpp",
        "CUDNN_CROSS_CORRELATION",
        "CUDNN_CONVOLUTION",
        CONV,
        "disagrees",
    ),
    "adding to the output": (f"{CUDA}/cudnn_convolution.cpp", "FLOAT, 0.0F", "FLOAT, 1.0F", CONV, "has -?nan"),
    "engine beyond its grant": (
        f"{CUDA}/cudnn.cpp",
        "WORKSPACE_SIZE) > limit",
        "WORKSPACE_SIZE) < 0",
        CONV,
        "workspace|allocation",
    ),
    "cuDNN on another stream": (
        f"{CUDA}/cudnn.cpp",
        "handle_.get(), stream);",
        "handle_.get(), nullptr);",
        "libraries",
        "stream",
    ),
    "workspace over the row sums": (
        f"{CUDA}/cudnn.cpp",
        "workspace + graph_.reserved_bytes",
        "workspace",
        ATTENTION,
        "overlaps",
    ),
    "unscaled attention": (
        f"{CUDA}/cudnn_attention.cpp",
        "bind_scalar(graph, launch.get<AttentionAttributes>().scale)",
        "bind_scalar(graph, 1)",
        ATTENTION,
        "disagrees",
    ),
    "short workspace": (
        f"{CUDA}/cublas.cpp",
        "choice_.workspaceSize,",
        "choice_.workspaceSize / 2,",
        MATMUL,
        "smaller than",
    ),
    "swapped transposes": (
        f"{CUDA}/cublas.cpp",
        "CUBLAS_OP_N : CUBLAS_OP_T",
        "CUBLAS_OP_T : CUBLAS_OP_N",
        MATMUL,
        "do not agree",
    ),
    "missing stream wait": (
        DRIVER,
        "if (recorded_) CALL(RUNTIME(StreamWaitEvent)",
        "if (false) CALL(RUNTIME(StreamWaitEvent)",
        SUM,
        "races with",
    ),
    "missing host wait": (
        DRIVER,
        "if (recorded_) CALL(RUNTIME(EventSynchronize)",
        "if (false) CALL(RUNTIME(EventSynchronize)",
        SUM,
        "before it had run|sum \\d+ is",
    ),
    "wait during a capture": (
        GRAPH,
        "      queue_work();",
        "queue_work(); cudaDeviceSynchronize();",
        MATMUL,
        "being captured",
    ),
    "graph used after release": (
        GRAPH,
        "    CALL(RUNTIME(GraphInstantiateWithFlags)",
        "cudaGraphDestroy(graph.get()); CALL(RUNTIME(GraphInstantiateWithFlags)",
        MATMUL,
        "has been released",
    ),
    "unweighted all-reduce": (
        f"{CUDA}/nccl.cpp",
        "ncclFloat32, operation_,",
        "ncclFloat32, ncclSum,",
        SUM,
        "sum 0 is 1, not 2",
    ),
    "short all-reduce": (
        f"{CUDA}/nccl.cpp",
        "values.size(), ncclFloat32",
        "values.size() - 1, ncclFloat32",
        SUM,
        "sum \\d+ is",
    ),
    "HIP's blocks for threads": (
        "engine/backends/hip/platform.cpp",
        "grid.threads, 1, 1,",
        "grid.blocks[0], 1, 1,",
        MATMUL,
        REFUSAL,
    ),
}
QUICK = ["missing stream wait", "unweighted all-reduce"]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in MISTAKES]
)
def test_a_planted_mistake_is_caught(gpus, tmp_path, name):
    path, right, wrong, check, words = MISTAKES[name]
    vendor = "hip" if "/hip/" in path else "cuda"
    require_vendor(vendor)
    build_module(modules := tmp_path / "modules", vendor, path, right, wrong)
    gpus.variables["TRAIND_GPU_MODULES"] = str(modules)
    output = gpus.selftest(f"{vendor}:0", "--filter", check, status=1)
    assert re.search(f"FAILED +{check}", output)
    assert re.search(words, output)
