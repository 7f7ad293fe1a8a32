"""Lets hyperpar read an export under its source's names, which the export notes where its own tool does not look."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from hyperpar.errors import DamagedError, InvalidValueError
from hyperpar.formats.reader import Reader, read_tensor
from hyperpar.formats.renaming import RenamedReader, WithViews
from hyperpar.metadata import Container, Origin, renamed
from hyperpar.platform import codec
from hyperpar.state.optimizers.schedules import EMPTIED_LISTS

SOURCE_KEY = "hyperpar_source"


class _Source(msgspec.Struct, frozen=True, omit_defaults=True):
    stored_names: dict[str, str]
    """For each of the source's leaves that the export holds as it was, the name that it has there."""
    values: dict[str, Any]
    """The other leaves, encoded. The tool gets them in another form."""
    is_main_view: bool
    ties: dict[str, str] = {}
    origins: dict[str, Origin] = {}
    containers: dict[str, list[Container]] = {}
    optional: list[str] = []
    optimizer_conventions: list[str] = []
    step: int | None = None
    tensor_platform: str | None = None


def describe_source(reader: Reader, stored_names: Mapping[str, str], others: Sequence[str], is_main_view: bool) -> str:
    """The text that the export keeps under `SOURCE_KEY`.

    Args:
        reader: The source.
        stored_names: The export's name for each leaf that it holds as it is.
        others: The leaves that it holds in another form. They are plain values, or tensors of a few numbers.
        is_main_view: Whether the source's names are to be those that `read` and `inspect` list.
    """
    kept = {*stored_names, *others}
    shown = renamed(reader.metadata, {name: name for name in reader.metadata.names if name in kept})
    values = {name: shown.values[name] if name in shown.values else read_tensor(reader, name) for name in others}
    # No state has a leaf for these, and a load would prefer the tool's view for leaving nothing over.
    markers = [name for name in others if name.endswith(f".{EMPTIED_LISTS}")]
    source = _Source(
        stored_names={name: stored_names[name] for name in shown.names if name in stored_names},
        values={name: codec.encode(values[name]) for name in shown.names if name in values},
        is_main_view=is_main_view,
        ties={alias: name for alias, name in shown.ties.items() if alias in stored_names and name in stored_names},
        origins=dict(shown.origins),
        containers={name: list(found) for name, found in shown.containers.items()},
        optional=sorted(shown.optional.union(markers)),
        optimizer_conventions=list(shown.optimizer_conventions),
        step=shown.step,
        tensor_platform=shown.tensor_platform,
    )
    return msgspec.json.encode(source).decode()


def with_source_view(tools_view: Reader, text: Any, stored: Reader | None = None) -> Reader:
    """Adds the source's names to the views of an export.

    Args:
        tools_view: The export as it would be read if its own tool had written it.
        text: What `describe_source` gave.
        stored: The view whose names the text refers to, if that is another.

    Raises:
        DamagedError: If the text does not fit the export.
    """
    stored = stored or tools_view
    try:
        source = msgspec.json.decode(text, type=_Source)
        view = _source_view(stored, source)
    except (msgspec.DecodeError, InvalidValueError, TypeError, RecursionError) as error:
        raise DamagedError(f"{SOURCE_KEY} in {stored.metadata.location} is damaged: {error!s:.200}") from None
    if source.is_main_view:
        return WithViews(view, lambda: [tools_view, *tools_view.other_views()])
    return WithViews(tools_view, lambda: [*tools_view.other_views(), view])


def _source_view(stored: Reader, source: _Source) -> Reader:
    shown = renamed(stored.metadata, source.stored_names)
    lacking = [own for name, own in source.stored_names.items() if name not in shown]
    lacking += [
        alias
        for alias, name in source.ties.items()
        if name not in shown.tensors or name in source.ties or shown.tensors.get(alias) != shown.tensors[name]
    ]
    if lacking:
        raise InvalidValueError(f"it names {lacking[0]}, which is not there")
    values = {name: codec.decode(value) for name, value in source.values.items() if name not in shown.tensors}
    metadata = replace(
        shown,
        values={**shown.values, **values},
        ties=source.ties,
        origins=source.origins,
        containers=source.containers,
        optional=frozenset(source.optional),
        optimizer_conventions=tuple(dict.fromkeys([*shown.optimizer_conventions, *source.optimizer_conventions])),
        step=shown.step if source.step is None else source.step,
        tensor_platform=source.tensor_platform,
    )
    return RenamedReader(stored, source.stored_names, metadata)
