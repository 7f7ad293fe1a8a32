"""What one rank asks a load to do."""

from dataclasses import dataclass
from typing import Any

from hyperpar.formats.reader import Reader
from hyperpar.platform.collectives import Collectives
from hyperpar.rules import Rules
from hyperpar.state.capture import Captured, capture
from hyperpar.state.names import NO_NAMES, NamePredicate


@dataclass(frozen=True)
class LoadOptions:
    strict: bool = True
    ignore: NamePredicate = NO_NAMES
    """Names to leave out, in the state and in the checkpoint."""
    rules: Rules = ()
    ignore_stored: NamePredicate = NO_NAMES
    """More stored names that the load has no interest in. A rule may still lead to one."""

    def skips(self, stored_name: str) -> bool:
        """Whether a stored name may go unused."""
        return self.ignore(stored_name) or self.ignore_stored(stored_name)


@dataclass(frozen=True)
class LoadRequest:
    reader: Reader
    state: Captured
    options: LoadOptions


def request_load(ranks: Collectives, reader: Reader, state: Any, options: LoadOptions) -> LoadRequest:
    """The request to load whole tensors into a state, which may have been captured already. It uses no collective."""
    reader.check_files(ranks.rank, ranks.size)
    joined = reader.joined(options.rules, options.skips)
    return LoadRequest(joined, captured(state, options), options)


def captured(state: Any, options: LoadOptions) -> Captured:
    return state if isinstance(state, Captured) else capture(state, options.ignore)
