"""Fails if a folder of worker/ includes one that comes after it in the list in worker/CMakeLists.txt."""

import re
import sys
from pathlib import Path

WORKER = Path(__file__).resolve().parents[1] / "worker"


def backward_includes() -> list[str]:
    layers = re.findall(r"set\(layers (.*)\)", (WORKER / "CMakeLists.txt").read_text())[0].split()
    found = []
    for path in sorted(WORKER.glob("*/**/*.[ch]*")):
        own = path.relative_to(WORKER).parts[0]
        allowed = layers[: layers.index(own) + 1] if own in layers else []
        for header in re.findall(r'#include "worker/(.*)"', path.read_text()):
            if header.split("/")[0] not in allowed:
                found.append(f"{path.relative_to(WORKER.parent)} includes worker/{header}, which is above it")
    return found


if __name__ == "__main__":
    sys.exit("\n".join(backward_includes()) or None)
