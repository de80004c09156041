"""From a user's arrays or data set to the .npy files of an upload. It needs NumPy, and PyTorch only for its tensors."""

import io
import itertools
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .files import MAX_DATA_GIB
from .transport import PIECE_BYTES

Key = str | int
Arrays = dict[Key, NDArray[Any]]

TARGET_NAMES = ("labels", "label", "y", "targets", "target")
FILE_NAME = re.compile(r"\w[\w .+-]{0,127}")


class Form(Enum):
    """What holds a batch's fields. Their keys are names in a mapping, and positions otherwise."""

    MAPPING = auto()
    SEQUENCE = auto()
    ARRAY = auto()


def fields_of(batch: Any) -> tuple[Form, dict[Key, Any]]:
    if isinstance(batch, Mapping):
        return Form.MAPPING, dict(batch)
    if isinstance(batch, tuple) and hasattr(batch, "_asdict"):
        return Form.MAPPING, batch._asdict()
    return (Form.SEQUENCE, dict(enumerate(batch))) if isinstance(batch, tuple | list) else (Form.ARRAY, {0: batch})


def describe(key: Key) -> str:
    return key if isinstance(key, str) else f"item {key}"


def _numbers(value: Any, what: str) -> NDArray[Any] | None:
    """None for what is not numbers, such as text. Floats become float32, as the job's are."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    elif hasattr(value, "getbands"):
        raise TypeError(f"{what} is a PIL image; give the data set a transform that makes a tensor of it")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{what} has rows of different lengths; pad them to one length") from error
    if array.dtype.kind == "O" and array.size and isinstance(array.flat[0], list | np.ndarray):
        return _numbers(array.tolist(), what)
    if array.dtype.kind not in "biuf":
        return None
    return array.astype(np.float32 if array.dtype.kind == "f" else array.dtype.newbyteorder("="), copy=False)


@dataclass
class _Part:
    """Some samples, in the order of the data."""

    where: str
    fields: dict[Key, Any]
    is_batch: bool = True

    def array(self, key: Key) -> NDArray[Any] | None:
        array = _numbers(self.fields[key], f"{describe(key)} in {self.where}")
        if array is not None and self.is_batch and array.ndim == 0:
            raise ValueError(f"{describe(key)} in {self.where} is one number, and needs an axis for the samples")
        return array if array is None or self.is_batch else array[None]


class Data:
    """Samples that are read once, a few at a time.

    `source` is a mapping or a tuple of arrays, one array, a data set or list of samples, or a DataLoader. `what` names
    it in messages. `first` has its first samples, without the fields that are not numbers.
    """

    def __init__(self, source: Any, what: str) -> None:
        self.what = what
        self._columns: dict[Key, Any] | None = None
        if isinstance(source, Mapping | tuple) or (hasattr(source, "ndim") and hasattr(source, "shape")):
            self.form, self._columns = fields_of(source)
            part = _Part(what, {key: _head_of(column) for key, column in self._columns.items()})
        else:
            self._is_batched = getattr(source, "batch_sampler", None) is not None
            items = _items_of(source, what)
            if not (head := list(itertools.islice(items, 1))):
                raise ValueError(f"{what} has no samples")
            self._items = itertools.chain(head, items)
            self.form = fields_of(head[0])[0]
            part = self._part(0, head[0])
        self.first: Arrays = {key: array for key in part.fields if (array := part.array(key)) is not None}
        if not self.first:
            raise TypeError(f"{what} has no arrays of numbers; tokenise text first")
        if not all(len(array) for array in self.first.values()):
            raise ValueError(f"{what} has no samples")

    @classmethod
    def of_batch(cls, batch: Any, what: str) -> Self:
        """A DataLoader gives a list where its samples are tuples."""
        return cls(tuple(batch) if isinstance(batch, list) else batch, what)

    def plain_names(self) -> dict[Key, str]:
        """The files' names, where no module says how the fields are used."""
        if self.form is not Form.MAPPING and (len(self.first) > 2 or 0 not in self.first):
            raise ValueError(f"{self.what} is no pair of x and y, so its arrays need names; give dicts")
        return {key: key if isinstance(key, str) else "xy"[min(key, 1)] for key in self.first}

    def check_like(self, others: Arrays, whose: str, keys: Iterable[Key]) -> None:
        """Raises ValueError unless this has those fields of `others`, in their shapes."""
        for key in keys:
            if key not in self.first:
                has = ", ".join(map(describe, self.first))
                raise ValueError(f"{self.what} lacks {describe(key)}, which {whose} has; its arrays are {has}")
            if (own := self.first[key].shape[1:]) != others[key].shape[1:]:
                raise ValueError(
                    f"a sample of {describe(key)} has the shape {own} in {self.what}, and {others[key].shape[1:]} in "
                    f"{whose}"
                )

    def files(self, names: Mapping[Key, str], stack: ExitStack) -> dict[str, Iterable[bytes]]:
        """The pieces of NAME.npy for each of those fields. They can be read for as long as `stack` is open."""
        for name in names.values():
            if not FILE_NAME.fullmatch(name):
                raise ValueError(f"{name!r} cannot name a file of {self.what}; use letters, digits and underscores")
        if self._columns is None:
            count, bodies = self._spool(list(names), stack)
        else:
            count = self._same_count({key: len(self._columns[key]) for key in names}, self.what)
            self._check_size(count, names)
            bodies = {key: self._slices(key, self._columns[key]) for key in names}
        return {f"{name}.npy": itertools.chain([self._header(key, count)], bodies[key]) for key, name in names.items()}

    def _part(self, index: int, item: Any) -> _Part:
        where = f"{'batch' if self._is_batched else 'sample'} {index} of {self.what}"
        return _Part(where, fields_of(item)[1], self._is_batched)

    def _slices(self, key: Key, column: Any) -> Iterator[bytes]:
        rows = max(PIECE_BYTES // max(self.first[key][:1].nbytes, 1), 1)
        for start in range(0, len(column), rows):
            part = _Part(f"the samples of {self.what} from {start}", {key: column[start : start + rows]})
            yield self._checked(part, key).tobytes()

    def _spool(self, keys: Sequence[Key], stack: ExitStack) -> tuple[int, dict[Key, Iterator[bytes]]]:
        """A sample's fields come together and may be drawn at random, so they wait in files to be sent one by one."""
        spools = {key: stack.enter_context(tempfile.TemporaryFile()) for key in keys}  # noqa: SIM115
        count = 0
        for index, item in enumerate(self._items):
            part = self._part(index, item)
            arrays = {key: self._checked(part, key) for key in keys}
            count += self._same_count({key: len(array) for key, array in arrays.items()}, part.where)
            self._check_size(count, keys)
            for key, array in arrays.items():
                spools[key].write(array.tobytes())
        for spool in spools.values():
            spool.seek(0)
        return count, {key: iter(partial(spool.read, PIECE_BYTES), b"") for key, spool in spools.items()}

    def _checked(self, part: _Part, key: Key) -> NDArray[Any]:
        first = self.first[key]
        if key not in part.fields or (array := part.array(key)) is None:
            raise ValueError(f"{part.where} has no numbers for {describe(key)}")
        if array.shape[1:] != first.shape[1:]:
            raise ValueError(
                f"{describe(key)} has the shape {array.shape[1:]} in {part.where}, and {first.shape[1:]} in the first "
                "sample; pad or resize all to one shape"
            )
        converted = array.astype(first.dtype, copy=False)
        if first.dtype.kind != "f" and converted is not array and not np.array_equal(converted, array):
            raise ValueError(f"{describe(key)} is {array.dtype} in {part.where}, and {first.dtype} in the first sample")
        return converted

    def _same_count(self, counts: Mapping[Key, int], where: str) -> int:
        if len(set(counts.values())) > 1:
            listed = ", ".join(f"{describe(key)} has {count}" for key, count in counts.items())
            raise ValueError(f"the arrays of {where} differ in their numbers of samples: {listed}")
        return next(iter(counts.values()))

    def _check_size(self, count: int, keys: Iterable[Key]) -> None:
        if count * sum(self.first[key][:1].nbytes for key in keys) > MAX_DATA_GIB << 30:
            raise ValueError(
                f"{self.what} has over {MAX_DATA_GIB} GiB, which is the limit for an upload; put it under a data root"
            )

    def _header(self, key: Key, count: int) -> bytes:
        first, header = self.first[key], io.BytesIO()
        facts = {"descr": first.dtype.str, "fortran_order": False, "shape": (count, *first.shape[1:])}
        np.lib.format.write_array_header_1_0(header, facts)
        return header.getvalue()


def _head_of(column: Any) -> Any:
    """A list has no type of its own, so one float anywhere in it makes it floats."""
    if isinstance(column, list) and any(isinstance(value, float) for value in column):
        return np.asarray(column[:2], np.float32)
    return column[:2] if hasattr(column, "__len__") and getattr(column, "ndim", None) != 0 else column


def _items_of(source: Any, what: str) -> Iterator[Any]:
    """PyTorch's IterableDataset has a __getitem__ that raises, and its Dataset need not end with an IndexError."""
    if isinstance(source, Iterable) and not isinstance(source, str | bytes):
        return iter(source)
    if hasattr(source, "__getitem__") and hasattr(source, "__len__") and not isinstance(source, str | bytes):
        return (source[index] for index in range(len(source)))
    raise TypeError(f"{what} must be a data set or a dict of arrays, not {type(source).__name__}")
