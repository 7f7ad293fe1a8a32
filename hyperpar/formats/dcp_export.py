"""Plans an export to DCP, with the names that `get_state_dict` gives a model and its optimizers."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from hyperpar.formats.export_dtypes import check_dtypes
from hyperpar.formats.exporting import ExportPlan, ExportRequest
from hyperpar.formats.output_layers import add_tied_output_layer
from hyperpar.formats.pytorch.dcp_aliases import aliases, with_dotted_keys
from hyperpar.formats.pytorch.dcp_entries import DcpEntries, without_clashing_keys
from hyperpar.formats.pytorch.dcp_writing import write_dcp
from hyperpar.formats.pytorch.exports.completing import (
    add_first_slots,
    add_missing_steps,
    regroup_schedulers,
    slots_of_group,
    step_as,
)
from hyperpar.formats.pytorch.exports.contents import Contents, Entry, Group, Optimizer, name_of, path_of
from hyperpar.formats.pytorch.exports.like import made_like
from hyperpar.formats.pytorch.exports.reading import read_contents
from hyperpar.formats.pytorch.exports.settings import IMPLEMENTATION, is_torch_kind, usual_settings, with_betas
from hyperpar.formats.pytorch.exports.source_view import describe_source
from hyperpar.formats.pytorch.exports.state_dict_optimizers import GROUPS, PARAMETER_NAMES, STATE
from hyperpar.formats.pytorch.names import DTYPES
from hyperpar.state.names import some_names
from hyperpar.state.optimizers.record import STEP
from hyperpar.state.paths import Path


def plan_dcp(request: ExportRequest) -> ExportPlan:
    reader = request.reader
    check_dtypes(reader.metadata, lambda dtype: dtype in DTYPES.values(), "PyTorch has no")
    has_like = request.like is not None
    contents = read_contents(reader, keeps_state_dicts=not has_like)
    add_tied_output_layer(contents, request.assets)
    if request.like is not None:
        contents = made_like(contents, read_contents(request.like))
    regroup_schedulers(contents)

    entries: list[Entry] = []
    absorbed = list(contents.absorbed)
    for optimizer in contents.optimizers:
        _complete(contents, optimizer)
        entries += _optimizer_entries(optimizer)
        absorbed += optimizer.absorbed
    stored = DcpEntries(reader.metadata, [*contents.entries.values(), *entries])

    others = list(dict.fromkeys([*absorbed, *stored.changed]))
    carried = {name: name for name in others} | stored.names
    dotted = {} if has_like else with_dotted_keys(reader.metadata, contents.entries, stored.items)
    second_names = {} if has_like else aliases(reader, carried, stored.items)
    items = without_clashing_keys(stored.items | dotted | second_names)

    is_made_up = any(entry.source is None for entry in contents.entries.values())
    is_renamed = any(name != own for name, own in stored.names.items())
    reads_as_source = not (others or dotted or is_made_up or is_renamed)
    source = None if reads_as_source else describe_source(reader, stored.names, others, not has_like)
    return ExportPlan(
        tensors=stored.tensors,
        carried=carried,
        write=partial(write_dcp, items, list(second_names), source),
        assets=request.assets,
        notes=list(dict.fromkeys([*contents.notes, *stored.notes])),
    )


def _complete(contents: Contents, optimizer: Optimizer) -> None:
    """`get_state_dict` makes the state of every parameter that is not frozen, and `dcp.load` asks for all of it."""
    add_missing_steps(contents, optimizer)
    for group in optimizer.groups:
        if not optimizer.has_torch_names and not optimizer.kind.startswith("torch."):
            _add_usual_settings(contents, optimizer, group)
        fresh = [name for name in group.parameters if not optimizer.slots.get(name)]
        keys = slots_of_group(optimizer, group.parameters, group.settings)
        add_first_slots(contents, optimizer, fresh, keys)
        lacking = [name for name in fresh if not optimizer.slots.get(name)]
        is_plain_sgd = not keys and "dampening" in group.settings
        if lacking and not is_plain_sgd:
            contents.notes.append(
                f"{optimizer.name} has no state yet for {some_names(lacking)}. Unless they are frozen, pass "
                "planner=DefaultLoadPlanner(allow_partial_load=True) to dcp.load; they then keep the state that "
                "get_state_dict makes"
            )
        elif fresh and keys and group.settings.get("dampening"):
            contents.notes.append(f"the first update of {some_names(fresh)} will be dampened, as later ones are")


def _add_usual_settings(contents: Contents, optimizer: Optimizer, group: Group) -> None:
    """`dcp.load` asks for every setting that the program's optimizer has."""
    usual = usual_settings(optimizer.slot_keys, group.settings)
    guessed = {key: value for key, value in usual.items() if key not in group.settings}
    if is_torch_kind(optimizer.kind) and "lr" in group.settings and "weight_decay" in group.settings:
        # The file is PyTorch's, and lacks only the switches of later releases, or of another class of Adam.
        group.settings |= {key: value for key, value in guessed.items() if value is False}
        return
    group.settings |= guessed
    shown = ", ".join(f"{key}={value}" for key, value in guessed.items() if value is not False)
    what_differs = (
        f"has these settings, which the source does not know: {shown}" if shown else "has the source's settings"
    )
    contents.notes.append(
        f"{optimizer.name} is {optimizer.kind}, so the export keeps the source's keys and groups, and {what_differs}. "
        "Pass --like with a checkpoint of your PyTorch program to get its own"
    )


def _optimizer_entries(optimizer: Optimizer) -> Iterator[Entry]:
    for path, content, source in _state_and_groups(optimizer):
        inner: Path = (("dict", name_of(path)),) if optimizer.is_flat else path
        yield Entry((*path_of(optimizer.prefix), *inner), content, source)
    yield from optimizer.masters.values()


def _state_and_groups(optimizer: Optimizer) -> Iterator[tuple[Path, Any, str | None]]:
    """Each leaf's path within the optimizer, its content, and its name in the source."""
    for name in optimizer.parameters:
        state: Path = (("dict", STATE), ("dict", name))
        slots = optimizer.slots.get(name, {})
        if optimizer.step_form is not None and name in optimizer.steps and STEP not in slots:
            yield (*state, ("dict", STEP)), step_as(optimizer.step_form, optimizer.steps[name]), None
        for entry in slots.values():
            yield (*state, *entry.path), entry.content, entry.source

    for number, group in enumerate(optimizer.groups):
        settings = _group_entries(optimizer, group)
        by_parameter: list[Path] = [(("dict", name),) for name in group.parameters]
        by_number: list[Path] = [(("list", number),)]
        for place in by_parameter if optimizer.is_flat else by_number:
            for key, value in settings.items():
                yield (("dict", GROUPS), *place, ("dict", key)), value, None


def _group_entries(optimizer: Optimizer, group: Group) -> dict[str, Any]:
    """`dcp.load` passes over what it does not ask for, so the group has all that an optimizer of its kind may have."""
    settings = with_betas(group.settings)
    if not optimizer.has_torch_names:
        settings = settings | {key: value for key, value in IMPLEMENTATION.items() if key not in settings}
    if optimizer.is_flat:
        return settings
    return settings | {"params": group.parameters, PARAMETER_NAMES: group.parameters}
