"""From a PyTorch module to the ONNX file that a job trains. Only this file and `tracing` need PyTorch."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir
import torch

from . import tracing

OPSET = 18
# What safetensors can hold.
DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
DTYPES |= {torch.uint16, torch.uint32, torch.uint64, torch.float16, torch.bfloat16, torch.float32, torch.float64}


def export_module(module: Any, example: Any, path: Path, *, any_size: bool = False) -> None:
    """Writes one file of the module in training mode, for any batch. The module itself is left as it is.

    `example` is a batch of its input. With `any_size`, its size stays open too, as far as the module allows. That can
    make the export take minutes. The file has the whole state_dict, and notes on what is trained. Raises ValueError for
    a module that would train otherwise than in PyTorch.
    """
    if not isinstance(module, torch.nn.Module) or not isinstance(example, torch.Tensor) or example.ndim < 2:
        raise TypeError("`model` must be a torch.nn.Module, and `example` a tensor with a batch of its input")
    for key, tensor in module.state_dict().items():
        if not isinstance(tensor, torch.Tensor) or tensor.dtype not in DTYPES or tensor.layout != torch.strided:
            raise ValueError(f"{key} in the module's state_dict is no plain tensor, so its export could not have it")
    tracing.check_hooks(module)
    with torch.inference_mode(False), torch.enable_grad():
        _export(module, example, path, any_size)


def _export(module: Any, example: Any, path: Path, any_size: bool) -> None:
    given = module.state_dict()
    samples = example.detach()[:1].cpu().float().repeat_interleave(2, dim=0)  # An extent of 1 would become fixed.
    trainee = tracing.training_copy(module)
    state = trainee.state_dict(keep_vars=True)
    trainee = getattr(trainee, "_orig_mod", trainee)  # What torch.compile wraps.
    changed = tracing.rehearse(trainee, samples)
    tracing.name_parts_once(trainee, changed)
    tracing.detach_without_grad(trainee)
    open_axes = {axis: torch.export.Dim.AUTO for axis in range(samples.ndim if any_size else 1) if axis != 1}
    program = torch.onnx.export(
        trainee,
        (samples,),
        dynamo=True,
        dynamic_shapes=(open_axes,),
        opset_version=OPSET,
        optimize=False,  # It would fold the batch norms away, and merge parameters that happen to be equal.
        verbose=False,
    )
    model = program.model
    mutated = program.exported_program.graph_signature.buffers_to_mutate.values()
    changed |= {id(trainee.get_buffer(name)) for name in mutated}
    _check_changed_buffers(model.graph, trainee, changed)
    notes = _name_as_in_state_dict(model.graph, trainee, state, changed)
    for key in notes["state_dict"]:
        if key not in model.graph.initializers:
            model.graph.register_initializer(onnx_ir.Value(name=key, const_value=_tensor_of(key, given[key])))
    model.metadata_props["traind.notes"] = json.dumps(notes)
    if normalisation := _normalisation_of(trainee):
        model.metadata_props["preprocessing"] = json.dumps(normalisation)
    onnx_ir.save(model, path)


def _tensor_of(name: str, tensor: Any) -> Any:
    return onnx_ir.tensor(tensor.detach().cpu().contiguous(), name=name)


def _tensors_of(module: Any) -> dict[str, Any]:
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))


def _is_running_statistic(value: Any) -> bool:
    return any(node.op_type == "BatchNormalization" and index >= 3 for node, index in value.uses())


def _check_changed_buffers(graph: Any, module: Any, changed: set[int]) -> None:
    """A job updates the running statistics of batch norms. Any other counter must have no effect."""
    tensors, persistent = _tensors_of(module), {id(each) for each in module.state_dict(keep_vars=True).values()}
    read = {id(tensors[name]): value for name, value in graph.initializers.items() if name in tensors and value.uses()}
    for name, tensor in tensors.items():
        value = read.get(id(tensor))
        is_tracked = value is not None and _is_running_statistic(value) and id(tensor) in persistent
        if id(tensor) in changed and not is_tracked and (value is not None or tensor.is_floating_point()):
            raise ValueError(
                f"the module's forward pass changes its buffer {name}, and only the running statistics of a batch norm "
                "can change like that; put the layer in eval mode, or remove it"
            )


def _name_as_in_state_dict(graph: Any, module: Any, state: Mapping[str, Any], changed: set[int]) -> dict[str, Any]:
    """Gives each initialiser its first key in `state`, and no other value a key. Returns the notes for the worker."""
    first_keys: dict[int, str] = {}
    for key, tensor in state.items():
        first_keys.setdefault(id(tensor), key)
    tensors, initializers = _tensors_of(module), list(graph.initializers.values())
    taken = {*state, *graph.initializers}
    for value in [*graph.inputs, *(output for node in graph for output in node.outputs)]:
        if value.name in taken:
            value.name += "/result"

    roles: dict[str, list[str]] = {"parameters": [], "buffers": [], "constants": [], "frozen": []}
    graph.initializers.clear()
    for value in initializers:
        tensor = tensors.get(value.name)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        is_trained = isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad
        if id(tensor) in first_keys:
            value.name = first_keys[id(tensor)]
            roles["parameters" if is_parameter else "buffers"].append(value.name)
            if not is_trained and id(tensor) not in changed:
                roles["frozen"].append(value.name)
        elif is_trained:
            raise ValueError(f"the parameter {value.name} is not in the module's state_dict, so it could not load back")
        else:
            value.name += "/constant" if value.name in state else ""
            roles["constants"].append(value.name)
        graph.register_initializer(value)
    tied = {key: first_keys[id(tensor)] for key, tensor in state.items() if first_keys[id(tensor)] != key}
    return roles | {"state_dict": list(first_keys.values()), "tied": tied}


def _normalisation_of(module: Any) -> dict[str, list[float]]:
    """How a timm model's photos were normalised, if the module is or has one."""
    for part in module.modules():
        config = getattr(part, "pretrained_cfg", None)
        if isinstance(config, Mapping) and config.get("mean") and config.get("std"):
            return {key: [float(number) for number in config[key]] for key in ("mean", "std")}
    return {}
