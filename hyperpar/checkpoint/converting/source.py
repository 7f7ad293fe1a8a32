"""Chooses what a conversion takes from its source, and under which names."""

from collections.abc import Collection

from hyperpar.errors import InvalidValueError, bullet_list
from hyperpar.formats.peft.reading import shows_adapters
from hyperpar.formats.reader import Reader
from hyperpar.formats.renaming import RenamedReader
from hyperpar.formats.run_names import MODEL
from hyperpar.rules import Rule, Rules
from hyperpar.rules.auto import Auto
from hyperpar.rules.mapping import apply_rules, tensor_leaf
from hyperpar.state.names import NameFilter

_SHOWN_KEYS = 10


def view_to_convert(reader: Reader, select: str | None, ignore: NameFilter, rules: Rules, to: str) -> Reader:
    """The view of a checkpoint whose names the options refer to. The reader's own wins a tie.

    Args:
        reader: The checkpoint.
        select: As for `convert`.
        ignore: Likewise.
        rules: Likewise.
        to: Likewise. A tie goes instead to that format's own names, for `hf` to the weights alone, and for `peft`
            to all the adapters.
    """
    views = [reader, *reader.other_views()]
    if len(views) == 1:
        return reader

    def fit(view: Reader) -> tuple[bool, int, int, bool]:
        names = view.metadata.names
        prefix = "" if select is None else f"{select}."
        has_selection = any(name.startswith(prefix) for name in names)
        patterns = [pattern for pattern in ignore.patterns if any(map(NameFilter(pattern), names))]
        matching_rules = [rule for rule in rules if not isinstance(rule, Auto) and _matches(rule, view, prefix)]
        suits_format = _shows_weights_alone(view, reader) if to in ("hf", "peft") else _has_native_names(view, to)
        adapter_tensors = len(names) if to == "peft" and shows_adapters(view.metadata) else 0
        return has_selection, len(patterns) + len(matching_rules), adapter_tensors, select is None and suits_format

    return max(views, key=fit)


def _matches(rule: Rule, view: Reader, prefix: str) -> bool:
    tensors = {name: tensor for name, tensor in view.metadata.tensors.items() if name.startswith(prefix)}
    leaves = [tensor_leaf(name.removeprefix(prefix), shape, dtype, None) for name, (shape, dtype) in tensors.items()]
    try:
        return any(apply_rules(leaves, (rule,)).usage.values())
    except InvalidValueError:  # it matches, but fits only after the rules before it
        return True


def _has_native_names(view: Reader, format_name: str) -> bool:
    metadata = view.metadata
    return metadata.format == format_name and all(metadata.native_names.get(name) == name for name in metadata.tensors)


def _shows_weights_alone(view: Reader, run: Reader) -> bool:
    """A model's own files may have other names than the run gives it, as an adapter's do."""
    is_published = view.metadata.format == "hf"
    return is_published or all(f"{MODEL}.{name}" in run.metadata for name in view.metadata.tensors)


def selected(reader: Reader, select: str | None, ignore: NameFilter) -> Reader:
    """What is under the key `select`, without that key, and is not ignored."""
    metadata = reader.metadata
    prefix = "" if select is None else f"{select}."
    wanted = [name for name in metadata.names if name.startswith(prefix) and not ignore(name)]
    # A name that is only guessed to be tied cannot stand in for its tensor.
    orphans = {alias for alias in metadata.guessed_ties if metadata.ties.get(alias) not in wanted}
    wanted = [name for name in wanted if name not in orphans]
    if not wanted:
        keys = list(dict.fromkeys(name.partition(".")[0] for name in metadata.names))
        shown = ", ".join(keys[:_SHOWN_KEYS])
        caveats = bullet_list(metadata.caveats)
        raise InvalidValueError(f"nothing of {metadata.location} is selected; its names start with: {shown}{caveats}")
    return RenamedReader(reader, {name.removeprefix(prefix): name for name in wanted})


def without(reader: Reader, names: Collection[str]) -> Reader:
    return RenamedReader(reader, {name: name for name in reader.metadata.names if name not in names})
