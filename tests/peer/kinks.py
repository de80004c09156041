"""Moves a batch so that rounding cannot change which side of a ReLU or a maximum any value is on.

The gradient jumps at such a kink. A random batch leaves a few of a model's million values within rounding error of one,
and each that lands on the other side makes the error of an fp32 step a thousand times larger, PyTorch's too.
"""

import copy

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

MARGIN = 16  # The least distance from a kink, in units of the layer's rms rounding error in PyTorch's fp32.


def lead_of_largest(candidates):
    """How far the largest along the last axis is above the second."""
    first, second = candidates.topk(2).values.unbind(-1)
    return first - second


def window_leads(x, kernel_size, stride=None, padding=0, *_, **__):
    def per_axis(value):
        return (value, value) if isinstance(value, int) else value

    (height, width), (down, across), (top, left) = map(per_axis, (kernel_size, stride or kernel_size, padding))
    padded = functional.pad(x, (left, left, top, top), value=-torch.inf)
    return lead_of_largest(padded.unfold(2, height, down).unfold(3, width, across).flatten(4))


def global_leads(x, output_size, *_, **__):
    assert output_size in (1, (1, 1))
    return lead_of_largest(x.flatten(2))


def axis_leads(x, dim):
    return lead_of_largest(x.movedim(dim, -1))


# For each function with kinks: its values' distances from the nearest one, given its arguments.
DISTANCES = {
    functional.relu: lambda x, *_, **__: x.clone().abs(),
    functional.leaky_relu: lambda x, *_, **__: x.clone().abs(),
    functional.hardswish: lambda x, *_, **__: (x.clone().abs() - 3).abs(),
    functional.hardsigmoid: lambda x, *_, **__: (x.clone().abs() - 3).abs(),
    functional.max_pool2d: window_leads,
    functional.adaptive_max_pool2d: global_leads,
    torch.Tensor.amax: axis_leads,
}


class DistanceRecorder(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.distances = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in DISTANCES:
            self.distances.append(DISTANCES[function](*args, **kwargs or {}))
        return function(*args, **kwargs or {})


def distances_of(forward, model, x):
    with DistanceRecorder() as recorder:
        forward(model, x)
    return recorder.distances


@torch.no_grad()
def rounding_errors(forward, exact, single, x):
    """The rms error in fp32 of each layer's distances."""
    wanted = distances_of(forward, exact, x.double())
    found = distances_of(forward, single, x) if wanted else []
    return [(one - other).square().mean().sqrt() for one, other in zip(wanted, found, strict=True)]


def clear_of_kinks(x, exact, single, forward=lambda model, x: model(x)):
    """A batch close to `x` in which each value of `exact` keeps the margin, or is exactly on a kink as tied zeros are.

    `exact` and `single` are one model in float64 and in fp32, after the same steps. Neither is changed.
    """
    exact, single = (copy.deepcopy(model).requires_grad_(False) for model in (exact, single))
    errors = rounding_errors(forward, exact, single, x)
    if not errors:
        return x
    for _ in range(30):
        moving = x.double().requires_grad_()
        # Those within two margins are pushed away, so that few come back within one.
        near = []
        for distance, error in zip(distances_of(forward, exact, moving), errors, strict=True):
            is_near = (distance > 0) & (distance < 2 * MARGIN * error)
            near.append(distance[is_near] / (MARGIN * error))
        margins = torch.cat(near)
        if (margins >= 1).all():
            return x
        penalty = (2 - margins).square().sum()
        (slope,) = torch.autograd.grad(penalty, moving)
        x = (moving - 2 * penalty / slope.square().sum() * slope).detach().float()  # Polyak's step.
    raise AssertionError("the model amplifies rounding too much for a batch to be kept clear of its kinks")
