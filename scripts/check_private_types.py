"""Fails if a .cpp file defines a type outside an anonymous namespace, where another file's could share its name.

It relies on clang-format, which indents all but what is at namespace scope. tests/definitions checks the headers.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("base", "bench", "client", "engine", "proto", "server", "tests", "worker")
ANONYMOUS_NAMESPACE = re.compile(r"^namespace \{$.*?^\}  // namespace$", re.MULTILINE | re.DOTALL)
# Neither a nested class nor a specialisation matches, as a header has declared those.
DEFINITION = re.compile(
    r"^(?:struct|class|union|enum(?: class)?) (?:alignas\(\w+\) |\[\[\w+\]\] )*(\w+)(?: final)?\s+[:{]", re.MULTILINE
)


def exposed_types(path: Path) -> Iterator[str]:
    for name in DEFINITION.findall(ANONYMOUS_NAMESPACE.sub("", path.read_text())):
        header = path.with_suffix(".h")
        if not (header.exists() and re.search(rf"^(struct|class) {name};", header.read_text(), re.MULTILINE)):
            yield f"{path.relative_to(ROOT)} defines {name}; put it in an anonymous namespace or in a header"


if __name__ == "__main__":
    sources = sorted(path for folder in FOLDERS for path in (ROOT / folder).rglob("*.cpp"))
    sys.exit("\n".join(finding for path in sources for finding in exposed_types(path)) or None)
