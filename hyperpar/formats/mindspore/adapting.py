"""Shows one of MindSpore's files under the names that a state of MindSpore's Cells and optimizers asks for."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from hyperpar.formats.mindspore.own_optimizers import FlatFile, OwnOptimizer
from hyperpar.formats.mindspore.parameter_names import pair_parameters
from hyperpar.formats.mindspore.slots import UNNAMED_KIND
from hyperpar.formats.optimizers import ForeignOptimizer
from hyperpar.formats.reader import Reader
from hyperpar.metadata import Metadata
from hyperpar.rules import Rules
from hyperpar.state.capture import Captured, site_of
from hyperpar.state.nodes import OptimizerNode
from hyperpar.state.optimizers.extras import named_extras
from hyperpar.state.optimizers.record import RECORD
from hyperpar.state.optimizers.sites import OptimizerSite
from hyperpar.state.paths import Position


@dataclass(frozen=True)
class NativeMatch:
    """What was found by the names that the framework itself gives its tensors."""

    moved: Mapping[str, str] = field(default_factory=dict)
    """For each name that the load will ask for and that stands for another, that stored name."""
    hidden: Collection[str] = ()
    """The stored names that the load would ask for, but that hold something else."""
    optimizers: Mapping[str, ForeignOptimizer] = field(default_factory=dict)
    """By their names in the state. Inner optimizers are among them."""
    notes: Sequence[str] = ()


def match_native_names(reader: Reader, state: Captured, rules: Rules) -> NativeMatch:
    metadata = reader.metadata
    if not metadata.native_names or _comes_from_hyperpar(metadata):
        return NativeMatch()
    pairing = pair_parameters(state.leaves, metadata, rules)
    optimizers: dict[str, ForeignOptimizer] = {}

    def add(file: FlatFile, site: OptimizerSite) -> bool:
        inner_names = [key for key, inner in _inner_sites(state, site).items() if add(file, inner)]
        found = OwnOptimizer(file, site, pairing.stored, rules).find(inner_names)
        if found is not None:
            optimizers[site.name] = found
        return found is not None

    # All optimizers call their counters the same, so a file can have only one's.
    sites = list(state.sites.values())
    if len(sites) == 1 and sites[0].view.kind.startswith("mindspore."):
        add(FlatFile(reader), sites[0])
    return NativeMatch(pairing.moved, pairing.hidden, optimizers, pairing.notes)


def _comes_from_hyperpar(metadata: Metadata) -> bool:
    """Its saves note the native names too. What is converted from one has no platform, but may have its records."""
    records = (text for name, text in metadata.values.items() if f"{RECORD}." in name and isinstance(text, str))
    return metadata.tensor_platform is not None or any(UNNAMED_KIND not in text for text in records)


def _inner_sites(state: Captured, site: OptimizerSite) -> dict[str, OptimizerSite]:
    sites = {}
    for key, value in named_extras(site.view).items():
        view = state.dispatcher.view_optimizer(value)
        if view is not None:
            sites[key] = site_of(state, OptimizerNode(Position(site.child_name(key)), value, view))
    return sites
