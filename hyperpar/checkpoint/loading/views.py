"""Chooses between the names under which a format offers one checkpoint, such as hyperpar's and the tool's own."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import msgspec

from hyperpar.checkpoint.loading.request import LoadOptions, captured, choose_load_rules
from hyperpar.formats.reader import Reader
from hyperpar.metadata import Metadata
from hyperpar.platform.collectives import Collectives
from hyperpar.platform.optimizers import FIRST_MOMENT, MOMENTUM
from hyperpar.platform.registry import unwrap_name
from hyperpar.rules import Cast, Rules
from hyperpar.rules.choosing import Choice
from hyperpar.rules.mapping import apply_rules, name_leaf, unmapped_leaves
from hyperpar.rules.routes import MappedLeaf
from hyperpar.state.capture import Captured
from hyperpar.state.optimizers.sites import OptimizerSite

ListViews = Callable[[], Sequence[Reader]]

_MOMENTS = (FIRST_MOMENT, MOMENTUM)


class _Fit(NamedTuple):
    """How well a view suits one rank's state. Greater is better, and an earlier field counts for more."""

    same_names: int
    same_dtypes: int
    finds_optimizer: int
    may_have_optimizer: int
    """Under its tool's own names, which only the load can match."""
    minus_moved: int
    """Without regard to keys, `"auto"` may fit a model to several views. The one that needs the least is meant."""
    minus_chosen_rules: int
    minus_unused: int
    same_moment_dtypes: float
    """As a share of the view's moments, since an export's own tool may have been given more of them."""


class _Wanted(NamedTuple):
    """A state under its stored names. Each tool has its own names for slots, so an optimizer is only a prefix here."""

    leaves: Sequence[MappedLeaf]
    optimizer_prefixes: tuple[str, ...]
    has_optimizer: bool
    moment_dtypes: Collection[str]


def views_of(reader: Reader) -> list[Reader]:
    return [reader, *reader.other_views()]


def choose_view(ranks: Collectives, list_views: ListViews, state: Any, options: LoadOptions) -> tuple[Reader, Any]:
    """Finds the view that suits the ranks' states best. It is collective, and the first view wins a tie.

    Returns:
        The view, and the state to go on with. That is captured if it had to be, so that it is asked only once.
    """

    def measure() -> tuple[tuple[Sequence[Reader], Any], bytes]:
        views = list_views()
        if len(views) == 1:
            return (views, state), b""
        target = captured(state, options)
        wanted = cache(partial(_wanted, target, options))
        fits = []
        for view in views:
            choice = _without_chosen_casts(choose_load_rules(target, view.metadata, options))
            fits.append(_fit(view.metadata, wanted(choice.rules), choice, options))
        return (views, target), msgspec.msgpack.encode(fits)

    (views, target), messages = ranks.exchange(measure)
    fits_by_rank = [msgspec.msgpack.decode(message, type=list[_Fit]) for message in messages if message]
    # Ranks that have opened different checkpoints are refused later, with a message that says so.
    if not fits_by_rank or any(len(fits) != len(views) for fits in fits_by_rank):
        return views[0], target
    totals = [tuple(map(sum, zip(*fits, strict=True))) for fits in zip(*fits_by_rank, strict=True)]
    return views[totals.index(max(totals))], target


def _without_chosen_casts(choice: Choice) -> Choice:
    """A view that has the state's own dtypes is more exact than one that `"auto"` would widen."""
    casts = {rule for rule in choice.chosen if isinstance(rule, Cast)}
    rules = tuple(rule for rule in choice.rules if rule not in casts)
    return choice._replace(rules=rules, chosen=tuple(rule for rule in choice.chosen if rule not in casts))


def _wanted(target: Captured, options: LoadOptions, rules: Rules) -> _Wanted:
    leaves = [leaf for leaf in unmapped_leaves(target.leaves) if not options.ignore(leaf.name)]
    optimizers = apply_rules([name_leaf(name) for name in target.sites if name], rules).leaves
    prefixes = tuple(f"{leaf.name}." for leaf in optimizers)
    moment_dtypes = {dtype for site in target.sites.values() for dtype in _moment_dtypes(site)}
    return _Wanted(apply_rules(leaves, rules).leaves, prefixes, bool(target.sites), moment_dtypes)


def _moment_dtypes(site: OptimizerSite) -> Iterator[str]:
    """An optimizer that has no moments yet will make them like its parameters."""
    for state in site.view.parameters:
        moment = next((state.slots[key] for key in _MOMENTS if key in state.slots), None)
        view = state.parameter if moment is None else site.dispatcher.view_tensor(moment)
        if view is not None:
            yield view.dtype


def _fit(metadata: Metadata, wanted: _Wanted, choice: Choice, options: LoadOptions) -> _Fit:
    stored_names = {unwrap_name(name): name for name in metadata.names}
    of_optimizers = {name for name in metadata.names if name.startswith(wanted.optimizer_prefixes)}
    used = set()
    same_dtypes = 0
    for leaf in wanted.leaves:
        stored = leaf.name if leaf.name in metadata else stored_names.get(unwrap_name(leaf.name))
        if stored is not None:
            used.add(stored)
            same_dtypes += stored in metadata.tensors and metadata.tensors[stored].dtype == leaf.dtype
    spare = set(metadata.names) - used - of_optimizers - metadata.optional
    unused_count = sum(not options.skips(name) for name in spare)
    may_have_optimizer = wanted.has_optimizer and bool(metadata.optimizer_conventions)
    moment_prefixes = tuple(f"{prefix}{key}." for prefix in wanted.optimizer_prefixes for key in _MOMENTS)
    moments = [tensor for name, tensor in metadata.tensors.items() if name.startswith(moment_prefixes)]
    same_moments = sum(tensor.dtype in wanted.moment_dtypes for tensor in moments) / max(len(moments), 1)
    return _Fit(
        same_names=len(used),
        same_dtypes=same_dtypes,
        finds_optimizer=int(bool(of_optimizers)),
        may_have_optimizer=int(may_have_optimizer),
        minus_moved=-sum(map(_leaves_its_key, wanted.leaves)) if choice.chosen else 0,
        minus_chosen_rules=-len(choice.chosen),
        minus_unused=-unused_count,
        same_moment_dtypes=same_moments,
    )


def _leaves_its_key(leaf: MappedLeaf) -> bool:
    return leaf.name.partition(".")[0] != leaf.routes[0].state_name.partition(".")[0]
