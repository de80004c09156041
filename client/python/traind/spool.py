"""Lists that may be too long for memory."""

import os
import pickle
import tempfile
import weakref
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import IO, Any, TypeVar, overload

T = TypeVar("T")

PAGE_BYTES = 4 << 20  # Of pickled items.


class Spool(Sequence[T]):
    """A sequence that keeps all but two pages of its items in a temporary file, which goes with it."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        # For each page in the file and the one after them: its first item's index, and its first byte's.
        self._starts = [0]
        self._offsets = [0]
        self._last_page: list[T] = []
        self._last_page_bytes = 0
        self._cached: tuple[int, list[T]] = (-1, [])

    def append(self, item: T) -> None:
        self._last_page.append(item)
        self._last_page_bytes += len(pickle.dumps(item))
        if self._last_page_bytes < PAGE_BYTES:
            return
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        pickle.dump(self._last_page, self._file)
        self._file.flush()
        self._starts.append(len(self))
        self._offsets.append(self._file.tell())
        self._last_page, self._last_page_bytes = [], 0

    def plainest(self) -> Sequence[T]:
        """A list of the items, if they are all in memory anyway; else this."""
        return self._last_page if self._file is None else self

    def __len__(self) -> int:
        return self._starts[-1] + len(self._last_page)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        index = range(len(self))[index]
        number = bisect_right(self._starts, index) - 1
        return self._page(number)[index - self._starts[number]]

    def __iter__(self) -> Iterator[T]:
        for number in range(len(self._starts)):
            yield from self._page(number)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Spool | list)
            and len(self) == len(other)
            and all(own == theirs for own, theirs in zip(self, other, strict=True))
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)

    def __repr__(self) -> str:
        return f"<{len(self)} items in a temporary file>"

    def _page(self, number: int) -> list[T]:
        if self._file is None or number == len(self._starts) - 1:
            return self._last_page
        cached_number, page = self._cached
        if cached_number != number:
            start, end = self._offsets[number : number + 2]
            page = pickle.loads(os.pread(self._file.fileno(), end - start, start))
            self._cached = number, page
        return page
