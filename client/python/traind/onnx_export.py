"""From a PyTorch module to the ONNX file that a job trains."""

import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir
import torch

from . import tracing
from .batches import Arrays, Data, Key
from .modes import keep_eval_mode
from .objective import Objective, samples_from

OPSET = 18
# The job's default.
USUAL_BATCH = 32
# An open batch has no limit, or one from the range of an index.
LEAST_OPEN_BATCH = 2**12
# What safetensors can hold.
DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
DTYPES |= {torch.uint16, torch.uint32, torch.uint64, torch.float16, torch.bfloat16, torch.float32, torch.float64}


@dataclass
class Exported:
    # The graph's name for each field of the batch that it reads.
    inputs: dict[Key, str]
    has_loss: bool


def export_module(
    module: Any,
    example: Any,
    path: Path,
    *,
    loss: Callable[..., Any] | None = None,
    inputs: Sequence[Key] | None = None,
    wants_loss: bool = True,
    any_size: bool = False,
    batch_size: int | None = None,
) -> Exported:
    """Writes one file of the module in training mode, and its loss, for any batch. The module is left as it is.

    `example` is a batch, or a Data. `inputs` and `wants_loss` are Objective's. With `any_size`, the size of images
    stays open too, as far as the module allows. That can make the export take minutes. Code that fixes the batch, as a
    loop over its samples does, is exported for `batch_size`. The file has the whole state_dict, and notes on what is
    trained. Raises ValueError for a module that would train otherwise than in PyTorch.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, not {type(module).__name__}")
    if loss is not None and (not callable(loss) or isinstance(loss, type)):
        raise TypeError(f"`loss` must be a function or a module, not {loss!r}; a built-in one is the job's loss.name")
    batch = example if isinstance(example, Data) else Data.of_batch(example, "`example`")
    for key, tensor in module.state_dict().items():
        if not isinstance(tensor, torch.Tensor) or tensor.dtype not in DTYPES or tensor.layout != torch.strided:
            raise ValueError(f"{key} in the module's state_dict is no plain tensor, so its export could not have it")
    tracing.check_hooks(module)
    with torch.inference_mode(False), torch.enable_grad():
        trainee, own_loss = tracing.training_copy(module, loss)
        objective = Objective(_unwrapped(trainee), own_loss, batch.form, list(batch.first), inputs, wants_loss)
        if loss is not None:
            tracing.redirect_to_copy(objective, _unwrapped(module))
        return _export(objective, batch.first, module.state_dict(), trainee, path, any_size, batch_size)


def _unwrapped(module: Any) -> Any:
    return getattr(module, "_orig_mod", module)  # What torch.compile wraps.


def _export(
    objective: Objective,
    arrays: Arrays,
    given: Mapping[str, Any],
    trainee: Any,
    path: Path,
    any_size: bool,
    batch_size: int | None,
) -> Exported:
    samples = samples_from(arrays, 2)  # An extent of 1 would become fixed.
    keep_eval_mode(objective, samples_from(arrays, 2))
    state = trainee.state_dict(keep_vars=True)
    trained = {id(weight) for weight in trainee.parameters()}
    try:
        outputs, changed = tracing.rehearse(objective, samples, trained)
    except Exception as error:
        error.add_note(f"traind called {objective.calls()} with samples 0 and 1")
        raise
    if not outputs:
        raise TypeError("the module returns no tensor")
    if "loss" in outputs and not outputs["loss"].requires_grad:
        raise ValueError("the loss has no gradient for any of the module's parameters")
    for weight in objective.parameters():
        weight.requires_grad &= id(weight) in trained
    tracing.name_parts_once(objective, changed)
    tracing.detach_without_grad(objective)
    program = _trace(objective, samples, any_size)
    if _has_fixed_batch(program):
        with tracing.open_len():
            program = _trace(objective, samples, any_size)
    if _has_fixed_batch(program):
        program = _trace(objective, samples_from(arrays, batch_size or USUAL_BATCH), any_size, any_batch=False)
    model = program.model
    mutated = program.exported_program.graph_signature.buffers_to_mutate.values()
    changed |= {id(objective.get_buffer(name)) for name in mutated}
    _check_changed_buffers(model.graph, objective, changed)
    notes = _name_as_in_state_dict(model.graph, objective, state, changed)
    exported = Exported(_name_ports(model.graph, objective, list(outputs), state), "loss" in outputs)
    for key in notes["state_dict"]:
        if key not in model.graph.initializers:
            model.graph.register_initializer(onnx_ir.Value(name=key, const_value=_tensor_of(key, given[key])))
    model.metadata_props["traind.notes"] = json.dumps(notes)
    if normalisation := _normalisation_of(trainee):
        model.metadata_props["preprocessing"] = json.dumps(normalisation)
    onnx_ir.save(model, path)
    return exported


def _trace(objective: Objective, samples: tuple[Any, ...], any_size: bool, any_batch: bool = True) -> Any:
    open_axes = [
        dict.fromkeys([*([0] if any_batch else []), *range(2, one.ndim if any_size else 0)], torch.export.Dim.AUTO)
        for one in samples
    ]
    with warnings.catch_warnings(), tracing.plain_convolutions():
        warnings.filterwarnings("ignore", "Exporting a model while it is in training mode")
        return torch.onnx.export(
            objective,
            samples,
            dynamo=True,
            dynamic_shapes=(tuple(open_axes),),
            opset_version=OPSET,
            optimize=False,  # It would fold the batch norms away, and merge parameters that happen to be equal.
            verbose=False,
        )


def _has_fixed_batch(program: Any) -> bool:
    """The ONNX graph may call an extent open though the trace holds for only one, so this asks the trace."""
    traced = program.exported_program
    for node in traced.graph.find_nodes(op="placeholder"):
        if node.name in traced.graph_signature.user_inputs:
            extent = node.meta["val"].shape[0]
            if isinstance(extent, int) or extent.node.shape_env.bound_sympy(extent.node.expr).upper < LEAST_OPEN_BATCH:
                return True
    return False


def _name_ports(graph: Any, objective: Objective, outputs: list[str], state: Mapping[str, Any]) -> dict[Key, str]:
    """Names the graph's inputs and outputs, and removes the inputs that nothing reads. Returns the others' names."""
    ports = dict(zip(objective.keys, graph.inputs, strict=True))
    names = {key: objective.name_of(key) for key, value in ports.items() if value.uses() or value.is_graph_output()}
    if not names:
        raise ValueError(f"{objective.calls()} reads nothing of the batch")
    if "loss" in outputs and "loss" in (*state, *names.values()):
        raise ValueError("a tensor of the module or a field of the batch is called loss, as the loss is; rename it")
    for key, name in names.items():
        if name in state and isinstance(key, str):
            raise ValueError(f"{name} is both a field of the batch and a tensor of the module; rename the field")
        names[key] = f"{name}_input" if name in state else name
    taken = {*state, *names.values()}
    outputs = [f"{name}_output" if name in taken else name for name in outputs]
    for value in [*graph.initializers.values(), *(output for node in graph for output in node.outputs)]:
        if value.name in (*names.values(), *outputs):
            value.name += "/inner"
    for key, value in ports.items():
        if key in names:
            value.name = names[key]
        else:
            graph.inputs.remove(value)
    for value, name in zip(graph.outputs, outputs, strict=True):
        value.name = name
    return names


def _tensor_of(name: str, tensor: Any) -> Any:
    return onnx_ir.tensor(tensor.detach().cpu().contiguous(), name=name)


def _is_running_statistic(value: Any) -> bool:
    return any(node.op_type == "BatchNormalization" and index >= 3 for node, index in value.uses())


def _check_changed_buffers(graph: Any, module: Any, changed: set[int]) -> None:
    """A job updates the running statistics of batch norms. Any other counter must have no effect."""
    tensors, persistent = tracing.tensors_of(module), {id(each) for each in module.state_dict(keep_vars=True).values()}
    read = {id(tensors[name]): value for name, value in graph.initializers.items() if name in tensors and value.uses()}
    for name, tensor in tensors.items():
        value = read.get(id(tensor))
        is_tracked = value is not None and _is_running_statistic(value) and id(tensor) in persistent
        if id(tensor) in changed and not is_tracked and (value is not None or tensor.is_floating_point()):
            raise ValueError(
                f"the module's forward pass changes its buffer {name.removeprefix('module.')}, and only the running "
                "statistics of a batch norm can change like that; put the layer in eval mode, or remove it"
            )


def _name_as_in_state_dict(graph: Any, module: Any, state: Mapping[str, Any], changed: set[int]) -> dict[str, Any]:
    """Gives each initialiser its first key in `state`, and no other value a key. Returns the notes for the worker."""
    first_keys: dict[int, str] = {}
    for key, tensor in state.items():
        first_keys.setdefault(id(tensor), key)
    tensors, initializers = tracing.tensors_of(module), list(graph.initializers.values())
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
