"""Finds out under which names a checkpoint really holds a model, by trying each way in which it may be stored."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from hyperpar.checkpoint.rules import Rule, RuleRequest
from hyperpar.errors import InvalidValueError
from hyperpar.metadata import Metadata, StoredTensor, enclosing_names
from hyperpar.platform.registry import unwrap_name
from hyperpar_transformers.models import Model, as_prefix, tensors_under
from hyperpar_transformers.pairings import INDEX, Pairing
from hyperpar_transformers.patterns import move
from hyperpar_transformers.saving import as_rules, in_state
from hyperpar_transformers.tables import Table

_Outcome = Mapping[str, Mapping[str, StoredTensor]]


class Files:
    """A checkpoint's tensors. As in any load, a name is found past those of wrappers."""

    def __init__(self, metadata: Metadata) -> None:
        self.metadata = metadata

    def spelling(self, name: str) -> str | None:
        """The name that a tensor really has, if it is stored."""
        return name if name in self.metadata.tensors else self._unwrapped.get(unwrap_name(name))

    def get(self, name: str) -> StoredTensor | None:
        spelling = self.spelling(name)
        return None if spelling is None else self.metadata.tensors[spelling]

    def under(self, prefix: str) -> dict[str, StoredTensor]:
        return tensors_under(self._by_unwrapped_name, unwrap_name(prefix))

    @cached_property
    def _unwrapped(self) -> dict[str, str]:
        return {unwrap_name(name): name for name in self.metadata.tensors}

    @cached_property
    def _by_unwrapped_name(self) -> dict[str, StoredTensor]:
        return {name: self.metadata.tensors[spelling] for name, spelling in self._unwrapped.items()}


@dataclass(frozen=True)
class Fit:
    """One way to store a model, and how well the checkpoint agrees.

    Args:
        rules: Those that lead to it, within the model.
        moves: The rule that then takes the model to another prefix, if one is needed.
        pairings: What they are made from.
        stored_prefix: How the model's names would begin in the checkpoint.
        wanted: For each key, the tensors that the load would ask for.
        present: The keys whose tensors are all stored.
        fitting: Those of them that have the right shapes too.
    """

    rules: Sequence[Rule]
    moves: Sequence[Rule]
    pairings: Sequence[Pairing]
    stored_prefix: str
    wanted: _Outcome
    present: set[str]
    fitting: set[str]


def best_fit(model: Model, table: Table, files: Files, request: RuleRequest, may_move: bool) -> Fit:
    """Of ways that fit equally well, the first wins: the published names, under the model's own prefix.

    Raises:
        InvalidValueError: If the checkpoint holds tensors that only an operation without a box form could convert.
    """
    fits = []
    for prefix, stored_prefix in _prefixes(model, files, request, may_move):
        stored = files.under(stored_prefix)
        moves = [] if prefix == model.prefix else [move(model.prefix, prefix)]
        if moves and not stored:
            continue
        for pairings in _ways(model, table, stored):
            rules = _rules_if_possible(model, pairings, stored)
            if rules is not None:
                wanted = _wanted(model, _try(request, [*rules, *moves]))
                fits.append(Fit(rules, moves, pairings, stored_prefix, wanted, *_present_and_fitting(wanted, files)))
                if len(fits[-1].fitting) == len(model.names):
                    return fits[-1]
    return max(fits, key=lambda fit: (len(fit.fitting), len(fit.present)))


def prefix_after_rules(model: Model, request: RuleRequest) -> str:
    """Where the user's later rules take the model."""
    outcome = _try(request, ())
    counts = Counter(
        new_name.removesuffix(name)
        for name in model.tensors
        for new_name in outcome.get(model.prefix + name, ())
        if f".{new_name}".endswith(f".{name}")
    )
    return max(counts, key=counts.__getitem__, default=model.prefix)


def _prefixes(model: Model, files: Files, request: RuleRequest, may_move: bool) -> Iterator[tuple[str, str]]:
    """Each prefix that the model may have, before the user's later rules and after them."""
    yield model.prefix, prefix_after_rules(model, request)

    if may_move and model.prefix:
        # A whole state has other keys at its top, and the model must not be taken from one of those.
        may_lack_key = files.metadata.format == "hf" or any(not name for name, _ in request.objects)
        for place in enclosing_names(model.prefix.removesuffix(".").rpartition(".")[0]):
            if place or may_lack_key:
                yield as_prefix(place), as_prefix(place)


def _ways(model: Model, table: Table, stored: Mapping[str, StoredTensor]) -> Iterator[list[Pairing]]:
    yield in_state(model, table.published(model.all_keys))
    yield []  # as in memory
    # Only this finds legacy names, another prefix of the base model, or a mixture.
    yield in_state(model, _one_for_each_key(table.found(stored, model.all_keys)))


def _one_for_each_key(pairings: Sequence[Pairing]) -> list[Pairing]:
    """Where files have a tensor under two names, the load goes on to report the second as unused."""
    claimed: set[str] = set()
    kept = []
    for pairing in pairings:
        if claimed.isdisjoint(pairing.keys):
            claimed.update(pairing.keys)
            kept.append(pairing)
    return kept


def _rules_if_possible(
    model: Model, pairings: Sequence[Pairing], stored: Mapping[str, StoredTensor]
) -> list[Rule] | None:
    try:
        return as_rules(model, pairings, stored)
    except InvalidValueError:
        # It is no fault that a way is impossible, unless the checkpoint was stored in it.
        in_files = [own for own in pairings if all(key.replace(INDEX, "0") in stored for key in own.stored_keys)]
        as_rules(model, in_files, stored)
        return None


def _wanted(model: Model, outcome: _Outcome) -> _Outcome:
    return {key: outcome.get(model.prefix + name, {}) for key, name in model.names.items()}


def _present_and_fitting(wanted: _Outcome, files: Files) -> tuple[set[str], set[str]]:
    present = set()
    fitting = set()
    for key, tensors in wanted.items():
        shapes = [found.shape for found in map(files.get, tensors) if found is not None]
        if shapes and len(shapes) == len(tensors):
            present.add(key)
            if shapes == [tensor.shape for tensor in tensors.values()]:
                fitting.add(key)
    return present, fitting


def _try(request: RuleRequest, rules: Sequence[Rule]) -> _Outcome:
    try:
        return {name: trial.stored for name, trial in request.trace_rules(rules).items()}
    except InvalidValueError:  # the user's earlier rules are written for another of the ways
        return {}
