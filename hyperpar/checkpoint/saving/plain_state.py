"""Joins the ranks' plain values, and their descriptions of the state's structure, into one."""

from collections.abc import Mapping, Sequence

import msgspec

from hyperpar.checkpoint.saving.replicas import disagreement
from hyperpar.checkpoint.saving.stages import Stage, join_schedulers
from hyperpar.errors import InvalidValueError, name_ranks
from hyperpar.formats.writer import PlainState
from hyperpar.metadata import Container, enclosing_names
from hyperpar.platform import codec
from hyperpar.reshard.write_plan import WritePlan
from hyperpar.state.containers import is_vacant
from hyperpar.state.leaves import Leaves
from hyperpar.state.names import NameFilter
from hyperpar.state.optimizers.record import RECORD, differ_only_in_grouping

_SHOWN_VARIANTS = 3

_Variants = dict[bytes, list[int]]
"""Each distinct encoded value of one name, with the ranks that have it."""


class _Message(msgspec.Struct, frozen=True, array_like=True):
    state: PlainState
    group_counts: dict[str, int]


_decode = msgspec.json.Decoder(_Message).decode


def encode_plain_state(leaves: Leaves) -> bytes:
    values = {}
    for name, value in leaves.values.items():
        try:
            values[name] = codec.encode(value)
        except InvalidValueError as error:
            raise InvalidValueError(f"{name}: {error}") from None
    containers = {name: list(own) for name, own in leaves.containers.items()}
    named = {name: view.native_name for name, view in leaves.tensors.items() if view.native_name}
    native_names = {name: native_name for name, native_name in named.items() if native_name != name}
    configs = {name: dict(files) for name, files in leaves.configs.items()}
    native_optimizers = {name: native for name, native in leaves.native_optimizers.items() if name in values}
    outlines = dict(leaves.outlines)
    state = PlainState(values, dict(leaves.origins), containers, native_names, configs, native_optimizers, outlines)
    return msgspec.json.encode(_Message(state, dict(leaves.group_counts)))


def merge_plain_states(
    by_rank: Sequence[bytes], plan: WritePlan, first_replica: NameFilter, job_ranks: Sequence[int] = ()
) -> PlainState:
    """Where the ranks differ and may, the lowest rank's word counts.

    Args:
        by_rank: Each rank's encoded plain state.
        plan: The plan for the tensors.
        first_replica: The names about which the ranks may differ.
        job_ranks: What errors call the ranks, if they are not the whole job.

    Raises:
        MismatchError: If they differ about a value, and `first_replica` does not allow that.
    """
    ranks_by_message: dict[bytes, list[int]] = {}
    for rank, message in zip(job_ranks or range(len(by_rank)), by_rank, strict=True):
        ranks_by_message.setdefault(message, []).append(rank)
    if len(ranks_by_message) == 1:
        return _without_unknown_containers(_decode(by_rank[0]).state)
    messages = list(map(_decode, ranks_by_message))
    join_schedulers([Stage(message.state.values, message.group_counts) for message in messages])

    merged = PlainState({}, {}, {}, {})
    variants_by_name: dict[str, _Variants] = {}
    containers_by_name: dict[str, list[list[Container]]] = {}
    for own, ranks in zip((message.state for message in messages), ranks_by_message.values(), strict=True):
        for name, value in own.values.items():
            merged.values.setdefault(name, value)
            variants_by_name.setdefault(name, {}).setdefault(msgspec.json.encode(value), []).extend(ranks)
        for name, origin in own.origins.items():
            merged.origins.setdefault(name, origin)
        for name, native_name in own.native_names.items():
            merged.native_names.setdefault(name, native_name)
        for name, native in own.native_optimizers.items():
            merged.native_optimizers.setdefault(name, native)
        for name, files in own.configs.items():
            merged.configs.setdefault(name, files)
        for name, text in own.outlines.items():
            merged.outlines.setdefault(name, text)
        for name, containers in own.containers.items():
            containers_by_name.setdefault(name, []).append(containers)
    for name, described in containers_by_name.items():
        merged.containers[name] = _merge_containers(described)

    for name in _check_values(variants_by_name, {*plan.tensors, *plan.ties}, first_replica):
        del merged.values[name]
    return _without_unknown_containers(merged)


def _without_unknown_containers(state: PlainState) -> PlainState:
    """An empty list stands for a container that some rank's rules took apart."""
    known = {name: containers for name, containers in state.containers.items() if containers}
    return msgspec.structs.replace(state, containers=known)


def _check_values(variants_by_name: Mapping[str, _Variants], tensors: set[str], first_replica: NameFilter) -> list[str]:
    """Returns the names that some ranks left vacant and others filled, as pipeline stages do. Those are no values."""
    filled = {"", *tensors}
    for name in (*tensors, *variants_by_name):
        filled.update(enclosing_names(name.rpartition(".")[0]))

    placeholders = []
    problems = []
    for name, variants in variants_by_name.items():
        if name in filled and all(is_vacant(codec.loads(text)) for text in variants):
            placeholders.append(name)
        elif name in tensors:
            problems.append(f"{name} is a tensor on some ranks and a plain value on others")
        elif len(variants) > 1 and not first_replica(name) and not _are_records_of_one_parameter(name, variants):
            shown = [f"{codec.loads(text)!r:.40} on {name_ranks(ranks)}" for text, ranks in variants.items()]
            problems.append(f"{name} is {', '.join(shown[:_SHOWN_VARIANTS])}")
    if problems:
        raise disagreement(problems)
    return placeholders


def _are_records_of_one_parameter(name: str, variants: _Variants) -> bool:
    return RECORD in name and differ_only_in_grouping(map(codec.loads, variants))


def _merge_containers(by_rank: Sequence[Sequence[Container]]) -> list[Container]:
    """Pipeline stages hold different children of one container. The innermost at a name is the one with the keys."""
    if not all(by_rank):
        return []
    *outer, innermost = by_rank[0]
    if all(containers[-1].keys == innermost.keys for containers in by_rank):
        return [*outer, innermost]
    # A key that is no string may be a list or a dict by now, so keys are told apart by their JSON.
    keys = {msgspec.json.encode(key): key for containers in by_rank for key in containers[-1].keys}
    return [*outer, msgspec.structs.replace(innermost, keys=list(keys.values()))]
