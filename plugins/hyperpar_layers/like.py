"""Leads a conversion on from PyTorch's conventions to those of `--like`, by undoing what "auto" would do to that."""

from collections import Counter
from collections.abc import Collection, Mapping
from math import prod

from hyperpar.checkpoint.rules import Rule, RuleRequest, Transpose
from hyperpar.layout import Shape
from hyperpar.metadata import StoredTensor
from hyperpar.platform.registry import unwrap_name
from hyperpar_layers.changes import Change, Changes, can_be_named, rules_for
from hyperpar_layers.gpt2 import with_inputs_first
from hyperpar_layers.names import endings, last_part, parent_of


class Counterparts:
    """Pairs the source's tensors, as all the other rules leave them, with the like's. The outer keys may differ.

    Args:
        source: The source before any rule.
        like: The like.
        changes: Those that lead from the like to PyTorch's conventions. Only their names are used.

    Attributes:
        partners: The like's name for each of the source's tensors that has one.
    """

    def __init__(self, source: RuleRequest, like: RuleRequest, changes: Changes) -> None:
        trials = source.trace_rules(())
        self._like = like
        self._tensors = {name: tensor for trial in trials.values() for name, tensor in trial.stored.items()}
        self._all_names = [*self._tensors, *source.other_names]
        self._new_names = {name: unwrap_name(changes.get(name, Change()).name or name) for name in like.tensors}
        self.partners = self._pair()

        # The user's rules may have taken GPT-2's layers apart, or renamed them.
        self._inputs_first = with_inputs_first({name: tensor.shape for name, tensor in self._tensors.items()})
        for name in with_inputs_first({name: tensor.shape for name, tensor in source.tensors.items()}):
            if not any(isinstance(rule, Transpose) for rule in trials[name].rules):
                self._inputs_first |= {new for new, tensor in trials[name].stored.items() if len(tensor.shape) == 2}

    def under_likes_names(self) -> dict[str, StoredTensor]:
        """The source's tensors, as a load into the like's program would look for them."""
        return {
            self._new_names[partner]: self._tensors[name]._replace(shape=self._shape(name, name in self._inputs_first))
            for name, partner in self.partners.items()
        }

    def rules_undoing(self, changes: Changes) -> list[Rule]:
        """Takes changes of the like's tensors, and makes the opposite ones to their partners."""
        shapes = {name: change.new_shape(self._like.tensors[name].shape) for name, change in changes.items()}
        likes_inputs_first = with_inputs_first({self._new_names[name]: shape for name, shape in shapes.items()})
        stages: list[dict[str, Change]] = [{}, {}, {}, {}]
        for name, partner in self.partners.items():
            if partner not in changes:
                continue
            is_turned = (name in self._inputs_first) != (self._new_names[partner] in likes_inputs_first)
            # One that does not fit is only renamed, so that the export's error shows both shapes.
            fits = self._shape(name, is_turned) == shapes[partner]
            steps = _opposite(changes[partner], self._like.tensors[partner].shape, is_turned) if fits else ()
            for stage, step in zip(stages[:-1], steps, strict=False):
                stage[name] = step
            stages[-1][name] = Change(name=self._name_like(name, partner))
        real_stages = ({name: step for name, step in stage.items() if step != Change()} for stage in stages)
        return [rule for stage in real_stages for rule in rules_for(stage, self._all_names)]

    def _shape(self, name: str, is_turned: bool) -> Shape:
        shape = self._tensors[name].shape
        return shape[::-1] if is_turned else shape

    def _name_like(self, name: str, partner: str) -> str | None:
        """Changes only the last parts, since an export pairs the outer keys itself. None if nothing changes."""
        own_parts = unwrap_name(partner).split(".")
        pairs = zip(own_parts, self._new_names[partner].split("."), strict=True)
        ending = next((own_parts[position:] for position, (own, new) in enumerate(pairs) if own != new), None)
        return None if ending is None else ".".join([*unwrap_name(name).split(".")[: -len(ending)], *ending])

    def _pair(self) -> dict[str, str]:
        by_ending: dict[str, list[str]] = {}
        for name, new_name in self._new_names.items():
            for ending in endings(new_name):
                by_ending.setdefault(ending, []).append(name)
        shared = {}
        for name in filter(can_be_named, self._tensors):
            longest = next((ending for ending in endings(unwrap_name(name)) if ending in by_ending), None)
            if longest is not None:
                shared[name] = longest

        # Any layer has a `weight`, so that alone pairs only what is left over, such as a model of one layer.
        taken = {partner for ending in shared.values() if parent_of(ending) for partner in by_ending[ending]}
        for key in {last_part(ending) for ending in shared.values()}:
            by_ending[key] = [partner for partner in by_ending[key] if partner not in taken]
        return self._likeliest(shared, by_ending)

    def _likeliest(self, shared: Mapping[str, str], by_ending: Mapping[str, Collection[str]]) -> dict[str, str]:
        """Of several that end alike, takes one of the same size, under the key that has most in common.

        Args:
            shared: For each of the source's names, its longest ending that the like has too.
            by_ending: The like's names that have each ending.
        """

        def keys(name: str, partner: str) -> tuple[str, str]:
            return unwrap_name(name).removesuffix(shared[name]), self._new_names[partner].removesuffix(shared[name])

        def has_same_size(name: str, partner: str) -> bool:
            return prod(self._tensors[name].shape) == prod(self._like.tensors[partner].shape)

        candidates = {
            name: [own for own in by_ending[ending] if parent_of(ending) or has_same_size(name, own)]
            for name, ending in shared.items()
        }
        votes = Counter(keys(name, own) for name in candidates for own in candidates[name])
        return {
            name: max(partners, key=lambda own: (has_same_size(name, own), votes[keys(name, own)], -len(own)))
            for name, partners in candidates.items()
            if partners
        }


def _opposite(change: Change, own_shape: Shape, is_turned: bool) -> tuple[Change, Change, Change]:
    """The steps that undo a change's rearranging, for a matrix that may also have to be transposed first."""
    if is_turned and change == Change(dims=(1, 0), name=change.name):
        return Change(), Change(), Change()
    first = Change(
        dims=(1, 0) if is_turned else None,
        shape=None if change.shape is None else Change(dims=change.dims).new_shape(own_shape),
    )
    dims = None if change.dims is None else tuple(map(change.dims.index, range(len(own_shape))))
    return first, Change(dims=dims), Change(flips=change.flips)
