"""The first half of a save: the ranks tell one another what they hold, and agree on who writes what."""

import logging
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from hyperpar.checkpoint.saving.ignoring import find_omitted, without
from hyperpar.checkpoint.saving.owners import standings_digest, without_outranked
from hyperpar.checkpoint.saving.plain_state import encode_plain_state, merge_plain_states
from hyperpar.checkpoint.saving.request import CommitHooks, SaveRequest
from hyperpar.errors import HyperparError, InvalidValueError, bullet_list
from hyperpar.formats.rank_records import pack_record, record_features, record_view
from hyperpar.formats.writer import Save, Writer
from hyperpar.platform import TensorView
from hyperpar.platform.collectives import Collectives, digest
from hyperpar.platform.lifecycle import slow_work
from hyperpar.reshard.census import take_census
from hyperpar.reshard.holdings import Holdings, describe_holdings
from hyperpar.reshard.write_plan import WritePlan, plan_writes
from hyperpar.rules.mapping import idle_rule_notes
from hyperpar.rules.stored import stored_leaves
from hyperpar.state.leaves import Leaves
from hyperpar.state.names import NameFilter

_CACHED_PLANS = 4
_recent_plans: dict[Hashable, WritePlan] = {}
_log = logging.getLogger("hyperpar")


@dataclass(frozen=True)
class AgreedSave:
    """All that is needed to write and commit, apart from the data. It keeps none of the program's objects alive."""

    ranks: Collectives
    writer: Writer
    save: Save
    hooks: CommitHooks | None


class PreparedSave(NamedTuple):
    agreed: AgreedSave
    views: Mapping[str, TensorView]
    """This rank's tensors, by their stored names."""


class Offer(msgspec.Struct, frozen=True, array_like=True):
    """What every rank sends to every other. Long parts go as digests, since most ranks have the same ones."""

    inventory_digest: bytes
    plain_state_digest: bytes
    shards: bytes
    options_digest: bytes
    save_id: str
    """Rank 0's is the one that counts."""
    record_features: Sequence[str] = ()


class _Opening(msgspec.Struct, frozen=True, array_like=True):
    """What the ranks need to know of one another before they can describe their tensors."""

    record_lengths: dict[str, int]
    standings_digest: bytes


class _Local(NamedTuple):
    """A rank's state after the rules."""

    request: SaveRequest
    leaves: Leaves
    records: dict[str, bytes]
    """Its record of each `PerRank`."""


class _Described(NamedTuple):
    views: dict[str, TensorView]
    inventory: bytes
    plain_state: bytes


@slow_work()
def prepare_save(ranks: Collectives, make_request: Callable[[], SaveRequest]) -> PreparedSave:
    """Agrees on a save, and makes room for it. It is collective, and reads no tensor's data.

    Args:
        ranks: The ranks that save.
        make_request: Describes this rank's part. If it raises on one rank, this raises on all.
    """
    local, opening_messages = ranks.exchange(lambda: _apply_rules(make_request(), ranks.rank))
    openings = [msgspec.msgpack.decode(message, type=_Opening) for message in opening_messages]
    digests = [opening.standings_digest for opening in openings]
    local = local._replace(leaves=without_outranked(ranks, local.leaves, digests))
    request = local.request
    record_lengths = {**_record_lengths(openings), **request.record_lengths}

    described, offer_messages = ranks.exchange(lambda: _describe(local, record_lengths, ranks.rank))
    offers = [msgspec.msgpack.decode(message, type=Offer) for message in offer_messages]
    if len({offer.options_digest for offer in offers}) > 1:
        raise InvalidValueError(
            "the ranks passed different step, overwrite or first_replica arguments, or different patterns to ignore; "
            "pass the same"
        )
    inventories = ranks.share(described.inventory, [offer.inventory_digest for offer in offers])
    plain_states = ranks.share(described.plain_state, [offer.plain_state_digest for offer in offers])

    def agree() -> Save:
        options = request.options
        plan = _plan(offers, inventories, options.first_replica, ranks)
        save = Save(
            save_id=offers[0].save_id,
            rank=ranks.rank,
            world_size=ranks.size,
            overwrite=options.overwrite,
            step=options.step,
            platform_name=request.platform_name or ranks.platform.name,
            plan=plan,
            plain_state=merge_plain_states(plain_states, plan, options.first_replica, ranks.job_ranks),
            record_lengths=record_lengths,
            optimizer_conventions=request.optimizer_conventions,
            optional=request.optional,
            guessed_ties=request.guessed_ties,
            record_features=set(request.record_features).union(*(offer.record_features for offer in offers)),
        )
        if ranks.rank == 0:
            request.writer.prepare(save)
        return save

    agreed = AgreedSave(ranks, request.writer, ranks.together(agree), request.options.hooks)
    return PreparedSave(agreed, described.views)


def _apply_rules(request: SaveRequest, rank: int) -> tuple[_Local, bytes]:
    """Also returns this rank's opening, for the others."""
    omitted = find_omitted(request.leaves, request.options.rules, request.options.ignore)
    _check_readable(without(request.leaves, omitted.state_names).tensors)
    leaves, usage = stored_leaves(request.leaves, request.options.rules)
    leaves = without(leaves, omitted.stored_names)
    on_patterns = [f"the ignore pattern {pattern!r} matches nothing in the state" for pattern in omitted.idle_patterns]
    for note in [*idle_rule_notes([usage]), *on_patterns]:
        _log.info("rank %d: %s", rank, note)  # not a warning, since the rule may be meant for another rank's tensors
    records = {name: pack_record(name, per_rank.value) for name, per_rank in leaves.per_rank.items()}
    lengths = {name: len(record) for name, record in records.items()}
    return _Local(request, leaves, records), msgspec.msgpack.encode(_Opening(lengths, standings_digest(leaves)))


def _check_readable(tensors: Mapping[str, TensorView]) -> None:
    problems = []
    for name, view in tensors.items():
        try:
            view.check_readable()
        except HyperparError as error:
            problems.append(f"{name}: {error}")
        if view.may_be_shard:
            problems.append(f"{name}: {view.may_be_shard}")
    if problems:
        raise InvalidValueError(f"these tensors cannot be saved:{bullet_list(problems)}")


def _record_lengths(openings: Sequence[_Opening]) -> dict[str, list[int]]:
    """For each `PerRank`, the length of every rank's record, which is 0 where a rank has none."""
    lengths: dict[str, list[int]] = {}
    for rank, opening in enumerate(openings):
        for name, length in opening.record_lengths.items():
            if name not in lengths:
                lengths[name] = [0] * len(openings)
            lengths[name][rank] = length
    return lengths


def _describe(local: _Local, record_lengths: Mapping[str, Sequence[int]], rank: int) -> tuple[_Described, bytes]:
    """Also returns this rank's offer."""
    views = dict(local.leaves.tensors)
    for name, record in local.records.items():
        views[name] = record_view(record, record_lengths[name], rank)
    holdings = describe_holdings(views)
    plain_state = encode_plain_state(local.leaves)
    options = local.request.options
    offer = Offer(
        inventory_digest=digest(holdings.inventory),
        plain_state_digest=digest(plain_state),
        shards=holdings.shards,
        options_digest=digest(repr(options.shared()).encode()),
        save_id=os.urandom(8).hex(),
        record_features=[feature for record in local.records.values() for feature in record_features(record)],
    )
    return _Described(views, holdings.inventory, plain_state), msgspec.msgpack.encode(offer)


def _plan(
    offers: Sequence[Offer], inventories: Sequence[bytes], first_replica: NameFilter, ranks: Collectives
) -> WritePlan:
    """Training saves the same tensors again and again, so the most recently used plans are kept."""
    all_holdings = digest(msgspec.msgpack.encode([(offer.inventory_digest, offer.shards) for offer in offers]))
    key = (all_holdings, first_replica.patterns, ranks.rank)
    plan = _recent_plans.pop(key, None)
    if plan is None:
        holdings = [Holdings(inventory, offer.shards) for inventory, offer in zip(inventories, offers, strict=True)]
        plan = plan_writes(take_census(holdings, first_replica, ranks.job_ranks), ranks.rank, ranks.size)
    _recent_plans[key] = plan
    if len(_recent_plans) > _CACHED_PLANS:
        del _recent_plans[next(iter(_recent_plans))]
    return plan
