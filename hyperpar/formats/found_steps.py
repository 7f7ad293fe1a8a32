"""How a format tells which entries of a directory are the steps of its tool's run."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from hyperpar.formats.reader import Reader
from hyperpar.storage import Storage


class FoundStep(NamedTuple):
    """A step whose save has finished."""

    step: int
    entry: str
    """Its path within the run's directory. It is empty if the step's files are spread over several entries."""
    open: Callable[[], Reader]
    """Raises `DamagedError` if the step is not whole."""


StepFinder = Callable[[Storage, Sequence[str]], Iterable[FoundStep]]
"""Takes a directory and its listing. Every run is shown to every finder, so it makes no request until a name fits."""


def numbered(names: Iterable[str], prefix: str) -> Iterator[tuple[int, str]]:
    """The names that are a prefix and then a number, each with its number."""
    pattern = re.compile(rf"{re.escape(prefix)}(\d{{1,18}})", re.ASCII)
    for name in names:
        match = pattern.fullmatch(name)
        if match is not None:
            yield int(match[1]), name
