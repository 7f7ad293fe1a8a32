"""Turns a conversion's source into what the new format is asked to write. No tensor's data is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from hyperpar.checkpoint.converting.assets import Assets, Like, Location, find_assets, with_agreeing_dtype
from hyperpar.checkpoint.converting.converted import ConvertedReader, Progress, as_leaves
from hyperpar.checkpoint.converting.optimizers import prepare_optimizers
from hyperpar.checkpoint.converting.source import selected, view_to_convert, without
from hyperpar.checkpoint.locate import open_checkpoint
from hyperpar.checkpoint.saving.aliases import needless_aliases
from hyperpar.formats.reader import Reader
from hyperpar.formats.registry import NATIVE_NAME
from hyperpar.formats.saved_optimizers import parameter_links
from hyperpar.metadata import Metadata
from hyperpar.rules import Rules
from hyperpar.rules.choosing import Choice, Situation, choose_rules
from hyperpar.state.leaves import Leaves
from hyperpar.state.names import NameFilter

_KEEP_GUESSED_TIES = (NATIVE_NAME, "hf")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Those of `convert`, checked."""

    to: str
    like: Like | None
    select: str | None
    ignore: NameFilter
    rules: Rules
    assets: Location | None

    def is_unwanted(self, name: str) -> bool:
        is_selected = self.select is None or name.startswith(f"{self.select}.")
        return self.ignore(name) or not is_selected


class PreparedSource(NamedTuple):
    reader: Reader
    """What is selected, after the rules."""
    stored: Metadata
    """The whole source, as it is stored."""
    assets: Assets
    chosen_rules: Rules
    notes: list[str]


def prepare_source(source: Location, options: Options, progress: Progress) -> PreparedSource:
    opened = view_to_convert(open_checkpoint(source), options.select, options.ignore, options.rules, options.to)
    opened.check_files()
    assets = find_assets(source, opened.metadata, options.assets, options.like, options.to)
    joined = opened.joined(options.rules, options.is_unwanted)
    wanted = selected(joined, options.select, options.ignore)
    wanted, on_optimizers = prepare_optimizers(wanted, options.to, has_like=options.like is not None)

    choice = _choose_rules(wanted, options, assets)
    lost_ties = _guessed_ties_to_drop(wanted.metadata, choice.rules, options.to)
    aliases = _aliases_to_drop(wanted.metadata, choice.aliases, options.to)
    kept = without(wanted, {*lost_ties, *aliases})
    writes_native_names = options.to == "mindspore" and options.like is None
    converted = ConvertedReader(kept, choice.rules, progress.advance, writes_native_names)
    notes = [
        *choice.notes,
        *converted.notes,
        *(f"{name} is left out, since its shape is not known" for name in lost_ties),
        *(f"{name} is left out, as in the model's own files, since it is tied to another" for name in aliases),
        *joined.metadata.notes,
        *on_optimizers,
    ]
    assets = with_agreeing_dtype(assets, wanted.metadata, converted.metadata)
    return PreparedSource(converted, joined.metadata, assets, choice.chosen, notes)


def _choose_rules(reader: Reader, options: Options, assets: Assets) -> Choice:
    situation = Situation(
        list_leaves=partial(_linked_leaves, reader),
        stored=None if options.like is None else options.like.reader.metadata,
        list_like_leaves=None if options.like is None else partial(_linked_leaves, options.like.reader),
        read_file=partial(assets.read, reader.metadata),
        source=reader.metadata,
    )
    return choose_rules(options.rules, situation)


def _linked_leaves(reader: Reader) -> Leaves:
    return as_leaves(reader, parameter_links(reader.metadata))


def _guessed_ties_to_drop(metadata: Metadata, rules: Rules, to: str) -> list[str]:
    """A guess is passed on as a guess, where the format can say so. Rules would need the tensor's true shape."""
    can_pass_on = to in _KEEP_GUESSED_TIES and not rules
    return [] if can_pass_on else sorted(metadata.guessed_ties)


def _aliases_to_drop(metadata: Metadata, aliases: Sequence[str], to: str) -> list[str]:
    """Only the model's own library ties them again as it loads."""
    sure_ties = {alias: name for alias, name in metadata.ties.items() if alias not in metadata.guessed_ties}
    return sorted(needless_aliases(sure_ties, aliases)) if to == "hf" else []
