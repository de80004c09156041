"""Times the gradient of the dense sums in graph.h beside PyTorch's. Its argument is the path of dense_sums_bench."""

import functools
import subprocess
import sys
import timeit

import torch


def differentiate(first: torch.Tensor) -> None:
    x = [first, first]
    while len(x) < 12:
        x.append(functools.reduce(torch.add, x))
    torch.autograd.grad(x[-1].square().sum(), first)


def main() -> None:
    seconds, tensors = map(float, subprocess.check_output(sys.argv[1:]).split())
    first = torch.rand(128, 128, 128, 10, requires_grad=True)
    theirs = min(timeit.repeat(lambda: differentiate(first), number=1, repeat=3))
    print(
        f"traind {seconds:.3f} s in {tensors:.2f} tensors, PyTorch {theirs:.3f} s: {seconds / theirs:.3f} of its time"
    )


if __name__ == "__main__":
    main()
