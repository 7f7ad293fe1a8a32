"""Pairs the names of `--like`'s checkpoint with the source's, when only the keys around the model differ."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from hyperpar.errors import MismatchError

MODEL_KEYS = ("params", "model")
_WRAPPER_KEYS = (*MODEL_KEYS, "batch_stats", "ema_params", "state", "train_state", "state_dict", "net", "network")
_MAX_PREFIX_KEYS = 3


@dataclass
class Pairing:
    sources: dict[str, str] = field(default_factory=dict)
    """For each of the like's names that the source has, the source's."""
    prefixes: list[tuple[str, str]] = field(default_factory=list)
    """The like's prefixes that stand for others of the source."""


def pair_names(
    wanted: Collection[str], offered: Collection[str], tensors: Collection[str], models: Mapping[str, bool]
) -> Pairing:
    """Pairs equal names, and then the groups that have the most names in common. No name is used twice.

    Args:
        wanted: The like's names.
        offered: The source's names.
        tensors: Those of the like's names that are of tensors.
        models: The prefixes that are known to be a model's on either side, and whether the source trains that model.

    Raises:
        MismatchError: If several of the source's groups fit equally well.
    """
    pairing = Pairing({name: name for name in wanted if name in offered})
    lacking = _by_prefix([name for name in wanted if name not in offered], models)
    spare = _by_prefix([name for name in offered if name not in pairing.sources], models)
    prefixes_by_rest: dict[str, list[str]] = {}
    for prefix, rests in spare.items():
        for rest in rests:
            prefixes_by_rest.setdefault(rest, []).append(prefix)
    common: dict[tuple[str, str], list[str]] = {}
    for prefix, rests in lacking.items():
        for rest in rests:
            for other in prefixes_by_rest.get(rest, ()):
                common.setdefault((prefix, other), []).append(rest)
    common = {pair: rests for pair, rests in common.items() if not _are_layers(pair, rests, tensors, models)}

    def fit(pair: tuple[str, str]) -> tuple[int, int, bool, bool]:
        own, other = pair
        same_words = len(words(own) & words(other) - set(_WRAPPER_KEYS))
        is_trained = _is_model(own) and (models.get(other, False) or _is_model(other))
        return len(common[pair]), same_words, is_trained, models.get(other, False)

    while common:
        best = max(common, key=fit)
        own, other = best
        rests = common[best]
        rivals = [pair for pair in common if fit(pair) == fit(best) and _compete(best, rests, pair, common[pair])]
        if not rivals:
            pairing.sources |= {own + rest: other + rest for rest in rests}
            pairing.prefixes.append(best)
        elif any(own + rest in tensors for rest in rests):
            raise _ambiguous(best, rivals[0])
        settled = {own + rest for rest in rests}
        used = {other + rest for rest in rests}
        for (prefix, source_prefix), candidates in list(common.items()):
            candidates[:] = [
                rest for rest in candidates if prefix + rest not in settled and source_prefix + rest not in used
            ]
            if not candidates:
                del common[prefix, source_prefix]
    return pairing


def words(name: str) -> set[str]:
    """Numbers are no words, since one program may count its blocks from 0 and another from 1."""
    return {word for word in name.replace("_", ".").split(".") if word and not word.isdecimal()}


def _by_prefix(names: Collection[str], models: Collection[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        for prefix in _prefixes(name, models):
            groups.setdefault(prefix, []).append(name.removeprefix(prefix))
    return groups


def _prefixes(name: str, models: Collection[str]) -> Iterator[str]:
    """The keys at the start of a name that may be the program's choice, and no part of a parameter's own name."""
    yield ""
    prefix = ""
    for key in name.split(".")[:-1][:_MAX_PREFIX_KEYS]:
        is_top = not prefix
        prefix += f"{key}."
        if not (is_top or key in _WRAPPER_KEYS or any(model.startswith(prefix) for model in models)):
            return
        yield prefix


def _is_model(prefix: str) -> bool:
    return prefix.removesuffix(".").rpartition(".")[2] in MODEL_KEYS


def _are_layers(pair: tuple[str, str], rests: list[str], tensors: Collection[str], models: Collection[str]) -> bool:
    """Any two layers have a `kernel` and a `bias`, so those say nothing about which is which."""

    def may_be_layer(prefix: str) -> bool:
        return bool(prefix) and prefix not in models and prefix[:-1].rpartition(".")[2] not in _WRAPPER_KEYS

    has_only_bare_tensors = all("." not in rest and pair[0] + rest in tensors for rest in rests)
    return has_only_bare_tensors and all(map(may_be_layer, pair))


def _compete(first: tuple[str, str], first_rests: list[str], second: tuple[str, str], second_rests: list[str]) -> bool:
    """Whether two pairs of prefixes would give one name, of either side, different partners."""
    first_pairs = {(first[0] + rest, first[1] + rest) for rest in first_rests}
    others = {(second[0] + rest, second[1] + rest) for rest in second_rests} - first_pairs
    wanted = {own for own, _ in first_pairs}
    offered = {other for _, other in first_pairs}
    return any(own in wanted or other in offered for own, other in others)


def _ambiguous(first: tuple[str, str], second: tuple[str, str]) -> MismatchError:
    def shown(pair: tuple[str, str]) -> str:
        own, other = (prefix.removesuffix(".") or "the top level" for prefix in pair)
        return f"{own} from {other}"

    return MismatchError(
        f"cannot tell whether to fill {shown(first)} or {shown(second)}, since they have the same names; "
        "give the source's keys the names of --like's with a Rename rule"
    )
