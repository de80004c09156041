"""Prepares a copy of a PyTorch module, so that its export shows all that decides how it trains."""

import builtins
import copy
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from . import stand_ins

# Their own backward passes give the gradient that autograd would.
PLAIN_FUNCTIONS = ("timm.", "torch.nn.")


def check_hooks(module: Any) -> None:
    """Raises ValueError if a hook could change a gradient. No copy or export keeps one."""
    hooked = [name for name, weight in module.named_parameters() if weight.requires_grad and weight._backward_hooks]
    hooked += [name for name, part in module.named_modules() if part._backward_hooks or part._backward_pre_hooks]
    if hooked:
        raise ValueError(f"{hooked[0] or 'the module'} has a backward hook, which an export loses; remove it")


def training_copy(module: Any, loss: Any) -> tuple[Any, Any]:
    """In float32 on the CPU, and in training mode. If the module is in that already, its parts in eval mode stay so.

    Also copies a loss that is a module or a method of one.
    """
    # deepcopy refuses a tensor that is computed from parameters, such as weight_norm's.
    computed = [each for part in module.modules() for each in vars(part).values() if torch.is_tensor(each)]
    copies = {id(each): each.detach().clone() for each in computed if not each.is_leaf}
    trainee = copy.deepcopy(module, copies)
    if isinstance(getattr(loss, "__self__", loss), torch.nn.Module):
        loss = copy.deepcopy(loss, copies)
        getattr(loss, "__self__", loss).cpu().float()
    in_eval_mode = [part for part in trainee.modules() if not part.training] if trainee.training else []
    trainee.cpu().float().train()
    for part in in_eval_mode:
        part.training = False
    for name, part in trainee.named_modules():
        if part.training and getattr(part, "track_running_stats", False) and getattr(part, "momentum", 0) is None:
            raise ValueError(f"{name} has momentum=None, which PyTorch cannot export; give it one, such as 0.1")
        # Transformers' cache is for generating, and the planner decides what to recompute.
        if getattr(getattr(part, "config", None), "use_cache", None) is True:
            part.config.use_cache = False
        if getattr(part, "gradient_checkpointing", None) is True:
            part.gradient_checkpointing = False
    return trainee, loss


def rehearse(module: Any, samples: Sequence[Any], trained: Collection[int]) -> tuple[dict[str, Any], set[int]]:
    """Runs the module once, and returns its outputs and the ids of the buffers that changed, which are restored.

    Raises ValueError if it writes to a parameter or has a backward pass of its own, which no export keeps, or if its
    first output has a gradient for a tensor whose id is not among `trained`.
    """
    before = {name: buffer.clone() for name, buffer in module.named_buffers()}
    versions = {name: (weight.data_ptr(), weight._version) for name, weight in module.named_parameters()}
    with torch.random.fork_rng(devices=[]), _DataAsDetach():
        # Noise moves even the statistics that zeros would not. A probability stays one.
        outputs = module(*((one + torch.rand_like(one)) / 2 if one.is_floating_point() else one for one in samples))
    for name, weight in module.named_parameters():
        if versions.get(name) != (weight.data_ptr(), weight._version):
            name = name.removeprefix("module.")
            raise ValueError(f"the module's forward pass changes its parameter {name}, which only the optimiser can")
    _check_backward([output.grad_fn for output in outputs.values()][:1], trained)
    changed = set()
    for name, buffer in module.named_buffers():
        if name in before and not torch.equal(buffer, before[name]):
            changed.add(id(buffer))
            buffer.data = before[name]
    return outputs, changed


def _check_backward(pending: list[Any], trained: Collection[int]) -> None:
    seen = set()
    while pending:
        step = pending.pop()
        if step is None or step in seen:
            continue
        seen.add(step)
        pending += [earlier for earlier, _ in step.next_functions]
        if isinstance(leaf := getattr(step, "variable", None), torch.nn.Parameter) and id(leaf) not in trained:
            raise ValueError(
                f"the loss has a gradient for a parameter of the shape {tuple(leaf.shape)} that is not the module's, "
                "so it could not load back; make it a part of the module, or freeze it"
            )
        function = getattr(step, "_forward_cls", None)
        if function is not None and not function.__module__.startswith(PLAIN_FUNCTIONS):
            raise ValueError(
                f"{function.__name__} has a backward pass of its own, which an export loses; write it with plain "
                "operations and detach()"
            )


class _Alias(torch.nn.Module):  # type: ignore[misc]
    """Stands for a module without making it a child."""

    def __init__(self, target: Any) -> None:
        super().__init__()
        self.__dict__["_target"] = target

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_target"], name)

    def __getitem__(self, key: Any) -> Any:
        return self._target[key]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._target(*args, **kwargs)


def name_parts_once(module: Any, changed: set[int]) -> None:
    """PyTorch cannot export a module in which a buffer that changes has two names, as a shared batch norm's has."""
    seen = set()
    for parent in list(module.modules()):
        for name, part in parent._modules.items():
            if part in seen and any(id(buffer) in changed for buffer in part.buffers()):
                parent._modules[name] = _Alias(part)
            elif part is not None:
                seen.add(part)


class _DataAsDetach(TorchFunctionMode):  # type: ignore[misc]
    """`x.data` is `x.detach()` unseen: no export follows it, and a write through it leaves no trace."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is torch.Tensor.register_hook:
            raise ValueError(
                "the module's forward pass puts a backward hook on a tensor, which an export loses; remove it"
            )
        return args[0].detach() if func == vars(torch._C.TensorBase)["data"].__get__ else func(*args, **kwargs or {})


class _DetachWithoutGrad(_DataAsDetach):
    def __init__(self) -> None:
        super().__init__()
        self._has_grad = True

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is torch._C._set_grad_enabled:
            self._has_grad = args[0]
        result = super().__torch_function__(stand_ins.STAND_INS.get(func, func), types, args, kwargs)
        if func is torch.nn.functional.scaled_dot_product_attention:
            # Its layout changes in the course of an export if its bias has a gradient, and a later view then fails.
            result = result.clone(memory_format=torch.contiguous_format)
        if func is torch.nn.functional.embedding and kwargs and kwargs.get("padding_idx") is not None:
            is_padding = args[0] == kwargs["padding_idx"] % args[1].shape[0]  # That row gets no gradient.
            result = torch.where(is_padding.unsqueeze(-1), result.detach(), result)
        if self._has_grad and not torch.is_inference_mode_enabled():
            return result
        return tree_map_only(torch.Tensor, lambda tensor: tensor.detach(), result)


def run_within(module: Any, mode: Callable[[], Any]) -> None:
    """Makes each of the module's forward passes run within a new `mode()`."""
    forward = module.forward

    @functools.wraps(forward)
    def within(*args: Any, **kwargs: Any) -> Any:
        with mode():
            return forward(*args, **kwargs)

    module.forward = within


def detach_without_grad(module: Any) -> None:
    """Makes the module detach what it computes under `torch.no_grad()` or `inference_mode()`, which an export loses."""
    run_within(module, _DetachWithoutGrad)


class _Redirect(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, copies: Mapping[int, Any]) -> None:
        super().__init__()
        self._copies = copies

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        args, named = tree_map_only(torch.Tensor, lambda one: self._copies.get(id(one), one), (args, kwargs or {}))
        return func(*args, **named)


def tensors_of(module: Any) -> dict[str, Any]:
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))


def redirect_to_copy(objective: Any, original: Any) -> None:
    """A loss may reach the user's own module, as a weight penalty does. It then gets the tensors of the copy."""
    names = {id(tensor): name for name, tensor in tensors_of(original).items()}

    def redirect() -> _Redirect:
        copies = tensors_of(objective.module)  # An export swaps them for stand-ins.
        return _Redirect({key: copies[name] for key, name in names.items() if name in copies})

    run_within(objective, redirect)


@contextmanager
def plain_convolutions() -> Iterator[None]:
    """PyTorch chooses a convolution's library by the size of the batch, which would limit an export to below 16."""
    had_mkldnn, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
    try:
        with torch.backends.nnpack.flags(enabled=False):
            yield
    finally:
        torch.backends.mkldnn.enabled = had_mkldnn


@contextmanager
def open_len() -> Iterator[None]:
    """Python's len() must give an int, which fixes the batch of an export. Within this, it gives the open extent."""
    plain = builtins.len

    def extent(sized: Any) -> Any:
        return sized.shape[0] if isinstance(sized, torch.Tensor) and sized.ndim else plain(sized)

    builtins.len = extent
    try:
        yield
    finally:
        builtins.len = plain
