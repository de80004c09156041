"""From a job's weights to a PyTorch module."""

from pathlib import Path
from typing import Any

from safetensors.torch import load_file


def load_file_into(path: Path, module: Any) -> None:
    """PyTorch's own strict load copies what fits before it raises, so this compares first."""
    found, own = load_file(path), module.state_dict()
    faults = [f"the job lacks {key}" for key in own if key not in found]
    faults += [f"the module lacks {key}" for key in found if key not in own]
    faults += [
        f"{key} has the shape {tuple(found[key].shape)} in the job, and {tuple(tensor.shape)} in the module"
        for key, tensor in own.items()
        if key in found and found[key].shape != tensor.shape
    ]
    if faults:
        more = f", and {len(faults) - 3} more differences" if faults[3:] else ""
        raise ValueError(f"the job's weights are not this module's: {'; '.join(faults[:3])}{more}")
    module.load_state_dict(found)
