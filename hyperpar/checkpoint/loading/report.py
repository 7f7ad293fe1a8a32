"""What a load did."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from hyperpar.errors import bullet_list
from hyperpar.metadata import Metadata
from hyperpar.rules import Rule
from hyperpar.state.names import some_names
from hyperpar.state.nodes import KeptNode

_SHOWN_NAMES = 10
_log = logging.getLogger("hyperpar")


@dataclass(frozen=True)
class LoadReport:
    """An account of a load. `str` gives a summary. The names are those of this rank's state, except in `unused`.

    Args:
        exact: The leaves that were loaded bit for bit from the same name.
        renamed: The stored names behind each leaf that was loaded under a rule, or past a wrapper's prefix.
        cast: The stored dtype and the own dtype of each tensor that was cast.
        missing: The leaves that were left as they were, because the checkpoint lacks them.
        unused: The stored names that no rank asked for.
        ignored: The leaves that were left as they were, on request.
        notes: Anything else, such as an optimizer's hyperparameters that differ or do not carry over.
        kept: What is never saved, and so stays as the state had it, such as a module's functions or frozen weights.
        rules: The rules that `"auto"` stood for.
    """

    exact: tuple[str, ...] = ()
    renamed: dict[str, tuple[str, ...]] = field(default_factory=dict)
    cast: dict[str, tuple[str, str]] = field(default_factory=dict)
    missing: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()
    rules: tuple[Rule, ...] = ()

    def __str__(self) -> str:
        lines_by_title = {
            "renamed": [f"{name} <- {', '.join(stored)}" for name, stored in self.renamed.items()],
            "cast": [f"{name}: {stored} -> {own}" for name, (stored, own) in self.cast.items()],
            "missing": list(self.missing),
            "unused": list(self.unused),
            "ignored": list(self.ignored),
            "kept": list(self.kept),
            "notes": list(self.notes),
        }
        sections = [f"exact: {len(self.exact)}"]
        if self.rules:
            sections.append(
                f"rules: {len(self.rules)}{bullet_list([repr(rule) for rule in self.rules], len(self.rules))}"
            )
        for title, lines in lines_by_title.items():
            if lines:
                sections.append(f"{title}: {len(lines)}{bullet_list(lines, _SHOWN_NAMES)}")
        return "\n".join(sections)


def with_notes(report: LoadReport, notes: Iterable[str]) -> LoadReport:
    return replace(report, notes=(*notes, *report.notes))


def notes_on_kept(kept: Iterable[KeptNode]) -> list[str]:
    """A note for each distinct warning, which names what it is about."""
    names_by_warning: dict[str, list[str]] = {}
    for node in kept:
        warning = node.warning() if callable(node.warning) else node.warning
        if warning is not None:
            names_by_warning.setdefault(warning, []).append(node.name)
    return [f"{some_names(names, _SHOWN_NAMES)}: {warning}" for warning, names in names_by_warning.items()]


def notes_on_checkpoint(metadata: Metadata, unused: Iterable[str]) -> list[str]:
    """What another tool's checkpoint holds that the load has not taken, and what its reader had to guess."""
    left_names = [name for name in unused if name in metadata.optional]
    if not left_names:
        return metadata.caveats
    # A key that was loaded in part would mislead, as `optimizer` does if only its master copies are left.
    taken_keys = {name.partition(".")[0] for name in set(metadata.names).difference(left_names)}
    paths = (name.split(".") for name in left_names)
    keys = dict.fromkeys(".".join(parts[:2]) if parts[0] in taken_keys else parts[0] for parts in paths)
    left = f"the state has no place for what the checkpoint holds under {', '.join(keys)}; hyperpar.read gives it"
    return [left, *metadata.caveats]


def warn_of_surprises(path: object, report: LoadReport) -> None:
    """Logs what a user who did not ask for the report should still know."""
    if report.missing or report.notes:
        missing = [f"{name}: missing from the checkpoint, so it is as it was" for name in report.missing]
        _log.warning("loaded %s with differences:%s", path, bullet_list([*report.notes, *missing]))
