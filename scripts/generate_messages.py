"""Writes the Python client's dataclasses from proto/traind/v1/job.proto. With --check, fails if they are stale."""

import argparse
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

ROOT = Path(__file__).resolve().parents[1]
SOURCE = "traind/v1/job.proto"
OUTPUT = ROOT / "client/python/traind/messages.py"

HEADER = f'''"""The daemon's replies. scripts/generate_messages.py writes this file from proto/{SOURCE}."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum, auto
from typing import Any
'''

SCALARS = {
    Field.TYPE_BOOL: "bool",
    Field.TYPE_BYTES: "bytes",
    Field.TYPE_DOUBLE: "float",
    Field.TYPE_FLOAT: "float",
    Field.TYPE_INT32: "int",
    Field.TYPE_INT64: "int",
    Field.TYPE_UINT32: "int",
    Field.TYPE_UINT64: "int",
    Field.TYPE_STRING: "str",
}
# A spec is a dict, as a job file gives it.
SPEC = "dict[str, Any]"
FOREIGN_MESSAGES = {
    ".google.protobuf.Timestamp": "datetime",
    ".google.protobuf.Value": "Any",
    ".traind.v1.JobSpec": SPEC,
}
# These fields hold whole documents. Like specs and bytes, they are left out of a repr.
DOCUMENTS = {"Plan.picture", "Validation.report"}
METHODS = {
    "Job": """
    @property
    def has_ended(self) -> bool:
        return self.state in (JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED)
"""
}

# A place in a .proto file is a path of field numbers and indices into its descriptor.
Comments = dict[tuple[int, ...], str]
MESSAGES, ENUMS = FileDescriptorProto.MESSAGE_TYPE_FIELD_NUMBER, FileDescriptorProto.ENUM_TYPE_FIELD_NUMBER
MEMBERS = 2  # Of a message and of an enum alike.


def docstring(comment: str) -> str:
    text = " ".join(comment.split()).replace("\\", "\\\\")
    if len(text) <= 110:
        return f'    """{text}"""\n'
    return textwrap.fill(f'"""{text}', 120, initial_indent="    ", subsequent_indent="    ") + '\n    """\n'


def element_type(field: Any) -> str:
    if not field.type_name:
        return SCALARS[field.type]
    return FOREIGN_MESSAGES.get(field.type_name) or str(field.type_name.removeprefix(".traind.v1."))


def field_type(message: Any, field: Any) -> str:
    element = element_type(field)
    for entry in message.nested_type:
        if entry.options.map_entry and element == f"{message.name}.{entry.name}":
            return f"dict[{', '.join(map(element_type, entry.field))}]"
    if field.label == Field.LABEL_REPEATED:
        return f"list[{element}]"
    may_be_unset = field.HasField("oneof_index") or (field.type == Field.TYPE_MESSAGE and element != SPEC)
    return f"{element} | None" if may_be_unset else element


def enum_class(enum: Any, place: tuple[int, ...], comments: Comments) -> Iterator[str]:
    prefix = enum.value[0].name.removesuffix("UNSPECIFIED")
    yield f"\n\nclass {enum.name}(StrEnum):\n{docstring(comments[place])}\n"
    for index, value in enumerate(enum.value[1:], 1):
        yield f"    {value.name.removeprefix(prefix)} = auto()\n{docstring(comments[*place, MEMBERS, index])}"


def message_class(message: Any, place: tuple[int, ...], comments: Comments) -> Iterator[str]:
    yield f"\n\n@dataclass(frozen=True)\nclass {message.name}:\n{docstring(comments[place])}\n"
    for index, field in enumerate(message.field):
        kind = field_type(message, field)
        is_long = (
            field.type_name == ".traind.v1.JobSpec" or kind == "bytes" or f"{message.name}.{field.name}" in DOCUMENTS
        )
        yield f"    {field.name}: {kind}{' = field(repr=False)' if is_long else ''}\n"
        yield docstring(comments[*place, MEMBERS, index])
    yield METHODS.get(message.name, "")


def generate() -> str:
    command = ["protoc", f"-I{ROOT / 'proto'}", "--include_source_info", "-o/dev/stdout", SOURCE]
    (file,) = FileDescriptorSet.FromString(subprocess.check_output(command)).file
    comments = {tuple(place.path): place.leading_comments for place in file.source_code_info.location}
    parts = [HEADER]
    for index, enum in enumerate(file.enum_type):
        parts += enum_class(enum, (ENUMS, index), comments)
    for index, message in enumerate(file.message_type):
        parts += message_class(message, (MESSAGES, index), comments)
    return "".join(parts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    if not parser.parse_args().check:
        OUTPUT.write_text(generate())
    elif OUTPUT.read_text() != generate():
        sys.exit(f"{OUTPUT.relative_to(ROOT)} is stale; run scripts/generate_messages.py")
