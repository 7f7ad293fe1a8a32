"""What one rank asks a load to do."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from hyperpar.formats.files import Files
from hyperpar.formats.optimizers import TRAINER
from hyperpar.formats.reader import Reader
from hyperpar.formats.run_names import MODEL, OPTIMIZER
from hyperpar.metadata import Metadata
from hyperpar.platform.collectives import Collectives
from hyperpar.rules import Rename, Rules
from hyperpar.rules.choosing import Choice, Situation, choose_rules
from hyperpar.rules.weights_only import WeightsOnly
from hyperpar.state.capture import Captured, capture
from hyperpar.state.names import NO_NAMES, NamePredicate
from hyperpar.state.optimizers.record import RECORD
from hyperpar.storage import open_storage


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


def choose_load_rules(state: Captured, stored: Metadata, options: LoadOptions) -> Choice:
    """The rules for loading this checkpoint into this state, with those that `"auto"` stands for."""
    situation = Situation(lambda: state.leaves, stored, partial(_read_beside, stored.location))
    choice = choose_rules(options.rules, situation)
    if choice.chosen and TRAINER in stored.optimizer_conventions:
        return _for_unconverted_optimizer(choice, stored)
    return choice


def _for_unconverted_optimizer(choice: Choice, stored: Metadata) -> Choice:
    """The Trainer converts the weights as it saves them, but not the optimizer, whose tensors stay as in memory.

    Its entries may still have the weights' names, if the reader took them from there.
    """
    prefix = f"{OPTIMIZER}.{RECORD}."
    parameters = [name.removeprefix(prefix) for name in stored.values if name.startswith(prefix)]
    has_their_names = bool(parameters) and all(f"{MODEL}.{name}" in stored.tensors for name in parameters)
    unfollowed = {rule for rule in choice.chosen if not (has_their_names and isinstance(rule, Rename))}
    return choice._replace(rules=tuple(WeightsOnly(rule) if rule in unfollowed else rule for rule in choice.rules))


def _read_beside(location: str, name: str) -> bytes | None:
    checkpoint = open_storage(location)
    folder = checkpoint if checkpoint.kind() == "directory" else open_storage(location.rpartition("/")[0] or ".")
    return Files(folder).whole(name) if folder.child(name).kind() == "file" else None
