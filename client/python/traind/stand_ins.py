"""Stands in for those of PyTorch's functions, mostly losses, that its ONNX exporter gets wrong."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

# PyTorch's binary cross-entropy takes no logarithm below this.
LEAST_LOG = -100.0


def _reduced(losses: Any, reduction: str) -> Any:
    return losses.mean() if reduction == "mean" else losses.sum() if reduction == "sum" else losses


def _reduction_in(options: dict[str, Any]) -> str:
    """The two older options come first, where they are given."""
    size_average, reduce = options.get("size_average"), options.get("reduce")
    if size_average is None and reduce is None:
        return str(options["reduction"])
    return "none" if reduce is False else "sum" if size_average is False else "mean"


def _nll_loss(logs: Any, target: Any, **options: Any) -> Any:
    """The exporter takes unreduced losses for one number, and so leaves out a later sum of them."""
    if _reduction_in(options) != "none":
        return functional.nll_loss(logs, target, **options)
    counts, axis = target != options["ignore_index"], min(logs.ndim - 1, 1)
    classes = torch.where(counts, target, 0)
    losses = -_gather(logs, axis, classes.unsqueeze(axis)).squeeze(axis)
    return torch.where(counts, losses if options["weight"] is None else losses * options["weight"][classes], 0)


def _cross_entropy(logits: Any, target: Any, **options: Any) -> Any:
    """The exporter drops `label_smoothing` without a word, and makes an invalid graph of soft targets."""
    smoothing, weight, reduction = options["label_smoothing"], options["weight"], _reduction_in(options)
    if not smoothing and not target.is_floating_point() and reduction != "none":
        return functional.cross_entropy(logits, target, **options)
    axis = min(logits.ndim - 1, 1)
    logs = logits.log_softmax(axis)
    terms = -logs.movedim(axis, -1) if weight is None else -logs.movedim(axis, -1) * weight
    if target.is_floating_point():
        shares = target.movedim(axis, -1) * (1 - smoothing) + smoothing / logits.shape[axis]
        return _reduced((terms * shares).sum(-1), reduction)
    counts = target != options["ignore_index"]
    losses = _nll_loss(logs, target, weight=weight, ignore_index=options["ignore_index"], reduction="none")
    if smoothing:
        losses = (1 - smoothing) * losses + smoothing * torch.where(counts, terms.mean(-1), 0)
    if reduction != "mean":
        return _reduced(losses, reduction)
    return losses.sum() / (counts if weight is None else counts * weight[torch.where(counts, target, 0)]).sum()


def _binary_cross_entropy(probabilities: Any, target: Any, **options: Any) -> Any:
    """As exported, a probability of 0 or 1 would have a gradient of NaN, and `weight` would fix the batch."""

    def log(values: Any) -> Any:
        return torch.where(values > 0, torch.where(values > 0, values, 1).log(), LEAST_LOG)

    losses = -(target * log(probabilities) + (1 - target) * log(1 - probabilities))
    return _reduced(losses if options["weight"] is None else losses * options["weight"], _reduction_in(options))


def _log_sigmoid(input: Any) -> Any:
    """The exporter's log(sigmoid(x)) is infinite below about -88."""
    return -functional.softplus(-input)


def _with_logits(logits: Any, target: Any, **options: Any) -> Any:
    positives = target if options.get("pos_weight") is None else target * options["pos_weight"]
    losses = -(positives * _log_sigmoid(logits) + (1 - target) * _log_sigmoid(-logits))
    return _reduced(losses if options["weight"] is None else losses * options["weight"], _reduction_in(options))


def _multilabel_soft_margin(logits: Any, target: Any, **options: Any) -> Any:
    losses = _with_logits(logits, target, weight=options["weight"], reduction="none")
    return _reduced(losses.mean(-1), _reduction_in(options))


def _embedding_bag(indices: Any, table: Any, **options: Any) -> Any:
    """The exporter makes a loop, which bags of one size do not need."""
    if indices.ndim != 2 or options["mode"] == "max" or options["scale_grad_by_freq"]:
        return functional.embedding_bag(indices, table, **options)
    padding = options["padding_idx"]
    counts = torch.ones_like(indices) if padding is None else indices != padding % table.shape[0]
    weights = counts if options["per_sample_weights"] is None else counts * options["per_sample_weights"]
    sums = (functional.embedding(indices, table) * weights.unsqueeze(-1)).sum(1)
    return sums if options["mode"] == "sum" else sums / counts.sum(1, keepdim=True).clamp(min=1)


def _gather(input: Any, dim: int, index: Any, **options: Any) -> Any:
    """ONNX would count a negative label from the end. Only labels are moved out of range, as that takes a pass."""
    if index.ndim and isinstance(count := index.shape[dim], int) and count == 1:
        index = torch.where(index < 0, input.shape[dim], index)
    return torch.gather(input, dim, index, **options)


def _one_hot(input: Any, num_classes: int = -1) -> Any:
    """As exported, a class that is out of range would give zeros. A job checks the indices of an embedding."""
    rows = functional.one_hot(input, num_classes)
    return rows * functional.embedding(input, torch.ones(rows.shape[-1], 1)).long()


def _fill_diagonal(input: Any, fill_value: float, wrap: bool = False) -> Any:
    if input.ndim != 2 or wrap:
        return input.fill_diagonal_(fill_value, wrap)
    return input.masked_fill_(torch.arange(input.shape[0])[:, None] == torch.arange(input.shape[1]), fill_value)


def _distances(first: Any, second: Any, p: float, **_: Any) -> Any:
    return torch.linalg.vector_norm(first.unsqueeze(-2) - second.unsqueeze(-3), p, dim=-1)


# A torch function mode gets the options of functions that are written in Python by name, and all of them.
STAND_INS: dict[Any, Callable[..., Any]] = {
    torch.cdist: _distances,
    torch.gather: _gather,
    torch.Tensor.gather: _gather,
    torch.Tensor.fill_diagonal_: _fill_diagonal,
    functional.one_hot: _one_hot,
    functional.embedding_bag: _embedding_bag,
    functional.nll_loss: _nll_loss,
    functional.cross_entropy: _cross_entropy,
    functional.binary_cross_entropy: _binary_cross_entropy,
    functional.logsigmoid: _log_sigmoid,
    functional.binary_cross_entropy_with_logits: _with_logits,
    functional.multilabel_soft_margin_loss: _multilabel_soft_margin,
}
