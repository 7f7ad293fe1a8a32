"""What a load did."""

from dataclasses import dataclass, field

from hyperpar.errors import bullet_list

_SHOWN_NAMES = 10


@dataclass(frozen=True)
class LoadReport:
    """Names are those of this rank's state, except in `unused`."""

    exact: tuple[str, ...] = ()
    """Loaded bit for bit from the same name."""
    renamed: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Loaded under a rule, or past a wrapper's prefix: name -> the stored names."""
    cast: dict[str, tuple[str, str]] = field(default_factory=dict)
    """Name -> (the stored dtype, its own)."""
    missing: tuple[str, ...] = ()
    """Left as they were, because the checkpoint lacks them."""
    unused: tuple[str, ...] = ()
    """Stored names that no rank asked for."""
    ignored: tuple[str, ...] = ()
    """Left as they were, on request."""
    notes: tuple[str, ...] = ()
    """Such as an optimizer's hyperparameters that differ, or do not carry over."""

    def __str__(self) -> str:
        groups = {
            "renamed": [f"{name} <- {', '.join(stored)}" for name, stored in self.renamed.items()],
            "cast": [f"{name}: {stored} -> {own}" for name, (stored, own) in self.cast.items()],
            "missing": list(self.missing),
            "unused": list(self.unused),
            "ignored": list(self.ignored),
            "notes": list(self.notes),
        }
        sections = [
            f"{title}: {len(lines)}{bullet_list(lines, _SHOWN_NAMES)}" for title, lines in groups.items() if lines
        ]
        return "\n".join([f"exact: {len(self.exact)}", *sections])
