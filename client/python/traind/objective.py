"""How a module and its loss are called with a batch, as one module whose inputs and outputs have names."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from inspect import Parameter
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .batches import TARGET_NAMES, Arrays, Form, Key, describe

BATCH_NAMES = ("batch", "inputs", "data", "sample")
MODULE_NAMES = ("model", "module", "net")
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
NAMED = (*POSITIONAL, Parameter.KEYWORD_ONLY)


@dataclasses.dataclass(frozen=True)
class _Whole:
    """An argument that is no field of the batch."""

    what: str


BATCH, MODULE, OUTPUTS = _Whole("the batch"), _Whole("the module"), _Whole("the module's outputs")


@dataclasses.dataclass
class _Call:
    """What each argument of a function is."""

    args: list[Key | _Whole] = dataclasses.field(default_factory=list)
    kwargs: dict[str, Key | _Whole] = dataclasses.field(default_factory=dict)
    # The name of the parameter that takes each field.
    takers: dict[Key, str] = dataclasses.field(default_factory=dict)

    def add(self, parameter: Parameter, source: Key | _Whole) -> None:
        """Parameters come in their order. A required one is given by position, as a module's hooks expect."""
        if parameter.kind in POSITIONAL and parameter.default is Parameter.empty:
            self.args.append(source)
        else:
            self.kwargs[parameter.name] = source
        if not isinstance(source, _Whole):
            self.takers[source] = parameter.name

    def has(self, source: Key | _Whole) -> bool:
        return source in self.args or source in self.kwargs.values()

    def __call__(self, function: Callable[..., Any], values: Mapping[Any, Any]) -> Any:
        return function(*[values[one] for one in self.args], **{name: values[one] for name, one in self.kwargs.items()})

    def __str__(self) -> str:
        def text(source: Key | _Whole) -> str:
            return source.what if isinstance(source, _Whole) else describe(source)

        return ", ".join([*map(text, self.args), *(f"{name}={text(one)}" for name, one in self.kwargs.items())])


def _parameters_of(function: Any) -> list[Parameter]:
    if isinstance(function, torch.nn.Module):
        function = getattr(function, "_orig_mod", function)  # What torch.compile wraps.
        function = function.get_base_model() if hasattr(function, "get_base_model") else function  # And PEFT.
        function = function.forward
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # PyTorch's built-in losses have no signature.
        return [Parameter(name, Parameter.POSITIONAL_ONLY) for name in ("input", "target")]


def _is_required(parameter: Parameter) -> bool:
    return parameter.kind in NAMED and parameter.default is Parameter.empty


def _field_named(name: str, keys: Sequence[Key]) -> Key | None:
    """Data sets say `label` where Transformers' models say `labels`."""
    return next((one for one in (name, {"labels": "label", "label": "labels"}.get(name)) if one in keys), None)


def _call_with_mapping(parameters: list[Parameter], keys: Sequence[Key], reserved: Iterable[Key | None]) -> _Call:
    """A parameter takes the field of its name. A required one without such a field takes the one that is left."""
    named = {one.name: _field_named(one.name, keys) for one in parameters if one.kind in NAMED}
    spare = [key for key in keys if key not in (*named.values(), *reserved, *TARGET_NAMES)]
    unmatched = [one.name for one in parameters if _is_required(one) and named[one.name] is None]
    call = _Call()
    for parameter in parameters:
        if (key := named.get(parameter.name)) is not None:
            call.add(parameter, key)
        elif parameter.name not in unmatched:
            continue
        elif parameter.name in BATCH_NAMES and (parameter.name == "batch" or len(spare) != 1):
            call.add(parameter, BATCH)
        elif len(unmatched) == len(spare) == 1:
            call.add(parameter, spare[0])
        else:
            has = ", ".join(map(describe, keys))
            raise ValueError(f"the module's forward takes {parameter.name}, and the batch has only {has}")
    takes_inputs = call.has(BATCH) or any(key not in TARGET_NAMES for key in call.takers)
    if not takes_inputs and not named:
        call.kwargs |= {str(key): key for key in spare}
    elif not takes_inputs and len(spare) == 1 and parameters[0].kind in POSITIONAL:
        call.add(parameters[0], spare[0])
    return call


def _call_with_sequence(parameters: list[Parameter], keys: Sequence[Key], count: int) -> _Call:
    """The module takes the first `count` items, or as many as it must or can."""
    if parameters and parameters[0].name == "batch":
        return _Call([BATCH])
    positional = [one for one in parameters if one.kind in POSITIONAL]
    if (least := sum(map(_is_required, positional))) > len(keys):
        raise ValueError(f"the module's forward takes {positional[len(keys)].name}, and the batch has no item for it")
    most = len(keys) if any(one.kind is Parameter.VAR_POSITIONAL for one in parameters) else len(positional)
    taken = keys[: min(max(count, least, 1), most)]
    return _Call(list(taken), takers={key: one.name for key, one in zip(taken, positional, strict=False)})


def _call_of_loss(parameters: list[Parameter], keys: Sequence[Key], module_call: _Call) -> _Call:
    """The first parameter takes the outputs. The others take what they name, or else the fields that are left."""
    if not parameters or parameters[0].kind is Parameter.VAR_POSITIONAL:
        return _Call([OUTPUTS, *(key for key in keys if not module_call.has(key))])
    named: dict[str, Key | _Whole] = {}
    shared = {name: key for key, name in module_call.takers.items()}
    for index, parameter in enumerate(one for one in parameters if one.kind in NAMED):
        if parameter.name in MODULE_NAMES:
            named[parameter.name] = MODULE
        elif index == 0 and parameter.name != "batch":
            named[parameter.name] = OUTPUTS
        elif (key := _field_named(parameter.name, keys)) is not None:
            named[parameter.name] = key
        elif parameter.name in shared and _is_required(parameter):
            named[parameter.name] = shared[parameter.name]
        elif _is_required(parameter) and parameter.name in BATCH_NAMES:
            named[parameter.name] = BATCH
        elif _is_required(parameter) and parameter.name in ("outputs", "output"):
            named[parameter.name] = OUTPUTS
    unmatched = [one.name for one in parameters if _is_required(one) and one.name not in named]
    calls_module = OUTPUTS in named.values()
    free = [key for key in keys if key not in named.values()]
    spare = [key for key in free if not calls_module or not module_call.has(key) or key in TARGET_NAMES]
    if len(unmatched) == 1 and unmatched[0] in TARGET_NAMES:
        spare = [key for key in spare if key in TARGET_NAMES] or spare
    elif len(keys) == 1 and unmatched == ["x"]:  # An autoencoder's target is its input.
        spare = free
    is_by_position = len(unmatched) == 1 or all(isinstance(key, int) for key in keys)
    if len(unmatched) == len(spare) and is_by_position:
        named |= dict(zip(unmatched, spare, strict=True))
    elif len(unmatched) == 1 < len(keys) and unmatched[0] not in TARGET_NAMES and BATCH not in named.values():
        named[unmatched[0]] = BATCH
    elif unmatched:
        raise ValueError(
            f"the loss takes {' and '.join(unmatched)}, and the batch has {', '.join(map(describe, keys))}; name its "
            "parameters after the fields of a dict, or take them all as `batch`"
        )
    call = _Call()
    for parameter in parameters:
        if parameter.name in named:
            call.add(parameter, named[parameter.name])
    return call


class Objective(torch.nn.Module):  # type: ignore[misc]
    """Takes the fields of a batch in the order of `keys`, and returns a dict of tensors, with any `loss` first.

    `inputs` are the fields that the module is known to take, if any are. With `wants_loss` false, a built-in task has
    the labels, so the module does not get them.
    """

    def __init__(
        self,
        module: Any,
        loss: Callable[..., Any] | None,
        form: Form,
        keys: Sequence[Key],
        inputs: Sequence[Key] | None,
        wants_loss: bool,
    ) -> None:
        super().__init__()
        self.module, self.loss = module, loss
        self.form, self.keys, self.wants_loss = form, list(keys), wants_loss
        of_module, of_loss = _parameters_of(module), [] if loss is None else _parameters_of(loss)
        required = [one.name for one in of_loss if _is_required(one)]
        self.module_call = _Call()
        if not required or required[0] not in (*MODULE_NAMES, "batch") or {"outputs", "output"} & set(required):
            if form is Form.MAPPING:
                given = [key for key in keys if wants_loss or key not in TARGET_NAMES]
                reserved = [_field_named(name, keys) for name in required[1:]]
                reserved += [key for key in keys if inputs and key not in inputs]
                self.module_call = _call_with_mapping(of_module, given, reserved)
            else:
                known = (*MODULE_NAMES, *(one.name for one in of_module if _is_required(one)))
                targets = 1 if not required else sum(name not in known for name in required[1:])
                takes_labels = any(one.name in TARGET_NAMES for one in of_module[len(keys) - 1 : len(keys)])
                if loss is None and wants_loss and takes_labels:
                    inputs, targets = None, 0
                count = len(inputs) if inputs else len(keys) - targets
                self.module_call = _call_with_sequence(of_module, keys, count)
        self.loss_call = None if loss is None else _call_of_loss(of_loss, keys, self.module_call)

    def forward(self, *tensors: Any) -> dict[str, Any]:
        fields = dict(zip(self.keys, tensors, strict=True))
        batch = {Form.MAPPING: _Batch(fields), Form.SEQUENCE: tensors, Form.ARRAY: tensors[0]}[self.form]
        values: dict[Any, Any] = {**fields, BATCH: batch, MODULE: self.module}
        outputs: dict[str, Any] = {}
        if self.loss_call is None or self.loss_call.has(OUTPUTS):
            values[OUTPUTS] = self.module_call(self.module, values)
            outputs = _tensors_in(
                values[OUTPUTS], any(name in TARGET_NAMES for name in self.module_call.takers.values())
            )
        if self.loss_call is not None and self.loss is not None:
            own = {name: tensor for name, tensor in outputs.items() if tensor.ndim > 0}
            outputs = own | _losses_in(self.loss_call(self.loss, values))
        loss = outputs.pop("loss", None)
        if loss is not None and self.wants_loss:
            return {"loss": loss.reshape(()) if loss.ndim > 1 else loss} | _for_samples(outputs, tensors[0])
        return outputs

    def calls(self) -> str:
        """For a message, when one of them fails."""
        calls = [f"model({self.module_call})"] if self.loss_call is None or self.loss_call.has(OUTPUTS) else []
        return " and ".join(calls + ([f"loss({self.loss_call})"] if self.loss_call else []))

    def name_of(self, key: Key) -> str:
        """A field's name in the graph. An item of a tuple is named after the parameter that takes it."""
        if isinstance(key, str):
            return key
        if len(self.keys) <= 2 and len(self.module_call.args) <= 1:
            return "xy"[self.keys.index(key)]
        takers = (self.loss_call.takers if self.loss_call else {}) | self.module_call.takers
        return takers[key] if list(takers.values()).count(takers.get(key, "")) == 1 else f"item_{key}"


class _Batch(dict[Key, Any]):
    """Its fields are attributes too, as a named tuple's and a tokeniser's are."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def _tensors_in(outputs: Any, had_labels: bool = False) -> dict[str, Any]:
    """A module's tensors, by name. Among nameless ones, the loss is a single number that comes first.

    A later one may be just a penalty, unless the module `had_labels`.
    """
    if dataclasses.is_dataclass(outputs) and not isinstance(outputs, Mapping):
        outputs = vars(outputs)
    elif hasattr(outputs, "_asdict"):
        outputs = outputs._asdict()
    if isinstance(outputs, Mapping):
        return {str(name): value for name, value in outputs.items() if torch.is_tensor(value)}
    tensors = [one for one in tree_leaves(outputs) if torch.is_tensor(one)]
    numbers = [index for index, one in enumerate(tensors) if one.ndim == 0 and (had_labels or index == 0)]
    loss = {"loss": tensors.pop(numbers[0])} if numbers else {}
    return loss | {f"output_{index}" if index else "output": tensor for index, tensor in enumerate(tensors)}


def _losses_in(result: Any) -> dict[str, Any]:
    if isinstance(result, tuple) and len(result) == 2:
        result = _tensors_in(result[1]) | {"loss": result[0]}
    outputs = {"loss": result} if torch.is_tensor(result) else _tensors_in(result)
    if "loss" not in outputs:
        raise TypeError(f'the loss must return a tensor, or a dict with one as "loss", not {type(result).__name__}')
    if isinstance(result, Mapping) and (plain := [name for name in result if isinstance(result[name], int | float)]):
        raise TypeError(f"the loss returns {plain[0]} as a Python number; leave it a tensor, without item()")
    if outputs["loss"].ndim > 1:
        raise ValueError(f"the loss has the shape {tuple(outputs['loss'].shape)}; return its mean")
    return outputs


def _for_samples(outputs: Mapping[str, Any], field: Any) -> dict[str, Any]:
    """The scores, and what `predict` can give for each sample."""
    return {name: one for name, one in outputs.items() if one.ndim == 0 or one.shape[0] == field.shape[0]}


def samples_from(arrays: Arrays, count: int) -> tuple[Any, ...]:
    """A batch for each field, in the types that PyTorch's layers and losses take."""
    tensors = [torch.from_numpy(array[[index % len(array) for index in range(count)]]) for array in arrays.values()]
    return tuple(one if one.dtype == torch.bool else one.float() if _is_real(one) else one.long() for one in tensors)


def _is_real(tensor: Any) -> bool:
    """Pixels count too."""
    return bool(tensor.is_floating_point() or (tensor.dtype == torch.uint8 and tensor.ndim >= 4))
