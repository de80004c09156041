"""From a PyTorch module to the ONNX file that a job trains. Only this file needs PyTorch."""

import copy
from pathlib import Path
from typing import Any

import torch

OPSET = 18


def export_module(module: Any, example: Any, path: Path, *, any_size: bool = False) -> None:
    """Writes one file of the module in training mode, for any batch. The module itself is left as it is.

    `example` is a batch of its input. With `any_size`, its size stays open too, as far as the module allows. That can
    make the export take minutes.
    """
    if not isinstance(module, torch.nn.Module) or not isinstance(example, torch.Tensor) or example.ndim < 2:
        raise TypeError("`model` must be a torch.nn.Module, and `example` a tensor with a batch of its input")
    samples = example.detach()[:1].cpu().float().repeat_interleave(2, dim=0)  # An extent of 1 would become fixed.
    open_axes = {axis: torch.export.Dim.AUTO for axis in range(samples.ndim if any_size else 1) if axis != 1}
    torch.onnx.export(
        copy.deepcopy(module).cpu().float().train(),
        (samples,),
        path,
        dynamo=True,
        dynamic_shapes=(open_axes,),
        opset_version=OPSET,
        optimize=False,  # It would fold the batch norms away, and merge parameters that happen to be equal.
        external_data=False,
        verbose=False,
    )
