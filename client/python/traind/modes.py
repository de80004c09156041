"""Puts a module's eval mode into its training graph, where it draws random numbers only in training.

A job turns off Dropout in validation and predict, and knows no other difference between the modes. Stochastic depth
or added noise that is written as `if self.training:` would stay on.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from .tracing import run_within

DRAWS: tuple[Any, ...] = (torch.rand, torch.rand_like, torch.Tensor.uniform_)
DRAWS += (torch.randn, torch.randn_like, torch.normal, torch.Tensor.normal_)
# A job takes these for stochastic depth, and gives validation their expected value.
FLIPS = (torch.bernoulli, torch.Tensor.bernoulli, torch.Tensor.bernoulli_)


class _DrawCounter(TorchFunctionMode):  # type: ignore[misc]
    """A draw counts for the innermost part that is running, and only once that part has returned."""

    def __init__(self, counted: Sequence[Any]) -> None:
        super().__init__()
        self._counted = counted
        self.draws: Counter[Any] = Counter()
        self._running: list[int] = []

    def enter(self, *_: Any) -> None:
        self._running.append(0)

    def leave(self, part: Any, *_: Any) -> None:
        self.draws[part] += self._running.pop()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func in self._counted and self._running:
            self._running[-1] += 1
        return func(*args, **kwargs or {})


class _FlipsAsDraws(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func not in FLIPS:
            return func(*args, **kwargs or {})
        like, is_in_place = args[0], func is torch.Tensor.bernoulli_
        chance = args[1] if len(args) > 1 else (kwargs or {}).get("p", 0.5 if is_in_place else like)
        flips = (torch.rand_like(like, dtype=torch.float32) < chance).to(like.dtype)
        return like.copy_(flips) if is_in_place else flips


@contextmanager
def _in_eval_mode(module: Any) -> Iterator[None]:
    training = [part for part in module.modules() if part.training]
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True


def _draws_by_part(module: Any, samples: Sequence[Any], counted: Sequence[Any] = DRAWS) -> Counter[Any]:
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    with ExitStack() as hooks, torch.random.fork_rng(devices=[]), torch.no_grad(), _DrawCounter(counted) as counter:
        for part in module.modules():
            hooks.enter_context(part.register_forward_pre_hook(counter.enter))
            hooks.enter_context(part.register_forward_hook(counter.leave))
        with suppress(Exception):  # The loss may not fit eval mode's results, and the export reports the rest.
            module(*samples)
    for buffer, before in buffers:
        buffer.data = before
    return counter.draws  # type: ignore[no-any-return]


def _run_both_modes(part: Any, name: str) -> None:
    forward = part.forward

    def choose(is_training: Any, trained: Any, evaluated: Any) -> Any:
        if not torch.is_tensor(trained):
            return trained
        if not torch.is_tensor(evaluated) or trained.shape != evaluated.shape:
            raise ValueError(f"{name} gives another shape in eval mode, which one graph cannot; turn its draws off")
        return torch.where(is_training, trained, evaluated.detach())

    def both(*args: Any, **kwargs: Any) -> Any:
        if not part.training:
            return forward(*args, **kwargs)
        with _in_eval_mode(part):  # It goes first, and is copied, as training may change an input in place.
            evaluated = tree_map(lambda one: one.clone() if torch.is_tensor(one) else one, forward(*args, **kwargs))
        is_training = torch.nn.functional.dropout(torch.ones(1), 0.5)[0] != 1  # While it is on, dropout gives 0 or 2.
        return tree_map(lambda *results: choose(is_training, *results), forward(*args, **kwargs), evaluated)

    part.forward = both


def keep_eval_mode(objective: Any, samples: Sequence[Any]) -> None:
    """Each part that draws more in training then computes both modes' results, and a Dropout selects one.

    Raises ValueError if such a part holds a batch norm that trains, whose statistics would move twice.
    """
    if not _draws_by_part(objective, samples, (*DRAWS, *FLIPS)).total():
        return
    with _in_eval_mode(objective):
        if _draws_by_part(objective, samples, FLIPS).total():  # As where a loss masks tokens.
            run_within(objective, _FlipsAsDraws)
        in_eval = _draws_by_part(objective, samples)
    in_training = _draws_by_part(objective, samples)
    for path, part in objective.named_modules():
        if part not in in_eval or in_training[part] <= in_eval[part]:
            continue
        name = {"": "the loss", "module": "the module"}.get(path, path.removeprefix("module."))
        if any(each.training and getattr(each, "track_running_stats", False) for each in part.modules()):
            raise ValueError(
                f"{name} draws random numbers only in training mode, and holds a batch norm; move that step into a "
                "small module of its own, so that validation can leave it out"
            )
        _run_both_modes(part, name)
