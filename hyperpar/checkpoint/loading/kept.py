"""Finds what a load leaves as it is because it is never saved."""

import msgspec

from hyperpar.checkpoint.loading.planning import RankLoad
from hyperpar.formats.rank_records import RECORD_KEY
from hyperpar.state.nodes import KeptNode


def kept_nodes(load: RankLoad) -> list[KeptNode]:
    """Those within a `PerRank` count too. A tensor that was loaded under another of its names does not."""
    nodes = list(load.state.leaves.kept)
    for name, record_load in load.record_loads.items():
        for node in record_load.state.leaves.kept:
            nodes.append(msgspec.structs.replace(node, name=name + node.name.removeprefix(RECORD_KEY)))
    if not nodes:
        return nodes

    loaded_ids = {id(load.state.leaves.originals[name]) for name in load.match.bindings}
    for record_load in load.record_loads.values():
        loaded_ids.update(map(id, record_load.state.leaves.originals.values()))
    return [node for node in nodes if id(node.original) not in loaded_ids]
