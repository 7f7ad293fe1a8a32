"""Replaces `"auto"` with the rules that the plugins propose."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from hyperpar.hooks.plugins import declared_by_name
from hyperpar.metadata import Metadata, StoredTensor
from hyperpar.rules.auto import AUTO, Auto
from hyperpar.rules.mapping import apply_rules, name_leaf, unmapped_leaves
from hyperpar.rules.parsing import Rules, as_rules
from hyperpar.rules.providers import Proposal, RuleProvider, RuleRequest
from hyperpar.rules.routes import MappedLeaf
from hyperpar.rules.tracing import SourceFinder, other_names, trace_rules
from hyperpar.state.leaves import Leaves


class Situation(NamedTuple):
    """What the rules will be applied to."""

    list_leaves: Callable[[], Leaves]
    """Is called only if there is something to choose."""
    stored: Metadata | None = None
    read_file: Callable[[str], bytes | None] = lambda name: None
    source: Metadata | None = None
    """The checkpoint that is being converted."""
    list_like_leaves: Callable[[], Leaves] | None = None
    """Those of `stored`, if a conversion is to be like it."""


class Choice(NamedTuple):
    rules: Rules
    """The user's rules, with the chosen ones in their places."""
    chosen: Rules = ()
    notes: tuple[str, ...] = ()
    # The rest are as in a `Proposal`, but `absent` and `aliases` have the state's own names.
    spare: tuple[str, ...] = ()
    absent: tuple[str, ...] = ()
    omitted_ties: Mapping[str, str] = MappingProxyType({})
    aliases: tuple[str, ...] = ()


def choose_rules(rules: Rules, situation: Situation) -> Choice:
    """Asks each provider in turn. A later one sees the names that the earlier ones' rules make."""
    if Auto() not in rules:
        return Choice(rules)
    position = rules.index(Auto())
    before = rules[:position]
    after = rules[position + 1 :]
    leaves = situation.list_leaves()
    mapped = apply_rules(_without_slots(leaves), before).leaves

    first: Rules = ()
    last: Rules = ()
    notes: list[str] = []
    exceptions = Choice(())
    is_known = False
    for provider in declared_by_name("hyperpar_rule_providers", RuleProvider).values():
        proposal = provider.propose(_request(situation, leaves, mapped, (*before, *first), after))
        if proposal is not None:
            is_known = True
            exceptions = _with_exceptions(exceptions, proposal, mapped)
            matching, mapped = _those_that_match(as_rules(proposal.rules), mapped)
            first += matching
            last += as_rules(proposal.last_rules)
            notes += proposal.notes
    if last:
        last, _ = _those_that_match(last, apply_rules(mapped, after).leaves)
    for proposal in _proposals_for_like(situation, leaves, (*before, *first, *after, *last)):
        is_known = True
        last += as_rules(proposal.last_rules)
        notes += proposal.notes
    if not is_known:
        notes.append(f"{AUTO!r} finds no model that it knows, and so stands for no rules")
    return exceptions._replace(rules=(*before, *first, *after, *last), chosen=(*first, *last), notes=tuple(notes))


def _proposals_for_like(situation: Situation, leaves: Leaves, rules: Rules) -> Iterator[Proposal]:
    if situation.list_like_leaves is None:
        return
    like_leaves = situation.list_like_leaves()
    source = _request(situation, leaves, _without_slots(leaves), (), rules)
    as_source = Situation(situation.list_like_leaves, source=situation.stored)
    like = _request(as_source, like_leaves, _without_slots(like_leaves), (), ())
    for provider in declared_by_name("hyperpar_rule_providers", RuleProvider).values():
        proposal = None if provider.propose_for_like is None else provider.propose_for_like(source, like)
        if proposal is not None:
            yield proposal


def _without_slots(leaves: Leaves) -> list[MappedLeaf]:
    return [leaf for leaf in unmapped_leaves(leaves) if leaf.link is None]


def _with_exceptions(choice: Choice, proposal: Proposal, mapped: Sequence[MappedLeaf]) -> Choice:
    """Adds what a proposal says about the names that only one side has."""
    routes = {leaf.name: leaf.routes for leaf in mapped}

    def state_names(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(route.state_name for name in names for route in routes.get(name, ()))

    return choice._replace(
        spare=(*choice.spare, *proposal.spare),
        absent=choice.absent + state_names(proposal.absent),
        omitted_ties={**choice.omitted_ties, **proposal.omitted_ties},
        aliases=choice.aliases + state_names(proposal.aliases),
    )


def _those_that_match(rules: Rules, leaves: list[MappedLeaf]) -> tuple[Rules, list[MappedLeaf]]:
    """Also returns the leaves as they are afterwards."""
    matching = []
    for rule in rules:
        leaves, usage = apply_rules(leaves, (rule,))
        if any(usage.values()):
            matching.append(rule)
    return tuple(matching), leaves


def _request(
    situation: Situation, leaves: Leaves, mapped: list[MappedLeaf], before: Rules, after: Rules
) -> RuleRequest:
    tensors = dict(_tensors(mapped))

    new_names = _renamed({*leaves.containers, *leaves.configs, *(name for name, _ in leaves.objects)}, before)
    class_names = {
        new_names[name]: [container.type_name for container in containers if container.type_name]
        for name, containers in leaves.containers.items()
    }
    return RuleRequest(
        tensors=tensors,
        objects=[(new_names[name], value) for name, value in leaves.objects],
        is_conversion=situation.source is not None,
        class_names=class_names,
        configs={new_names[name]: files for name, files in leaves.configs.items()},
        stored=situation.stored,
        read_file=situation.read_file,
        trace_rules=lambda rules: trace_rules(tensors, as_rules(rules), after),
        source_of=SourceFinder(leaves, before, situation.source).find,
        other_names=other_names(leaves, before),
    )


def _tensors(leaves: Sequence[MappedLeaf]) -> Iterator[tuple[str, StoredTensor]]:
    for leaf in leaves:
        if leaf.dtype:
            yield leaf.name, StoredTensor(leaf.shape or (), leaf.dtype)


def _renamed(names: set[str], rules: Rules) -> dict[str, str]:
    return {leaf.routes[0].state_name: leaf.name for leaf in apply_rules(map(name_leaf, names), rules).leaves}
