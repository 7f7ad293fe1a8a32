"""Shows a pytree that plainly holds one training state under hyperpar's names, so that any framework can load it.

Such a state is a container with the parameters and the optimizer side by side, as a `TrainState` is.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

from hyperpar.formats import run_names
from hyperpar.formats.reader import Reader, read_tensor
from hyperpar.formats.renaming import RenamedReader
from hyperpar.metadata import renamed
from hyperpar.platform.optimizers import FIRST_MOMENT, MOMENTUM, SECOND_MOMENT
from hyperpar.state.optimizers.record import STEP

OPTIMIZER_KEYS = ("opt_state", "optimizer", "optimizer_state", "optim", "opt")
_MODEL_KEYS = ("params", "model")
_STATISTICS_KEY = "batch_stats"
_COLLECTION = "params."

_BOX = re.compile(r"(\.value)+(?=(\.key_data|\.key_impl)?$)")  # an NNX variable, or Linen's `Partitioned`
_ADAM_SLOTS = {"mu": FIRST_MOMENT, "nu": SECOND_MOMENT, "nu_max": "max_exp_avg_sq"}


class _Training(NamedTuple):
    """The prefixes of a training state's parts. Each is empty or ends with a dot."""

    container: str
    model: str
    optimizer: str


def training_views(reader: Reader) -> list[Reader]:
    """The views with `model`, `optimizer` and `step` at the top; none if there is no one training state."""
    names = _unboxed_names(reader)
    training = _find_training(names)
    if training is None or len(names) != len(reader.metadata.names):
        return []
    # A program may train on all that Linen's `init` returns, and its parameters are then within another `params`.
    of_model = [name for name in names if name.startswith(training.model)]
    has_collection = all(name.startswith(training.model + _COLLECTION) for name in of_model)
    views = []
    for wrapper in (_COLLECTION, "") if has_collection else ("",):
        view = _with_usual_keys(reader, names, training, wrapper)
        if view is not None:
            views += [view, *_by_parameter(view)]
    return views


def stored_step(reader: Reader) -> int | None:
    """The count of a checkpoint's one training state, for when its name gives no step."""
    names = _unboxed_names(reader)
    training = _find_training(names)
    if training is None:
        return None
    counts = (_read_count(reader, names.get(own + run_names.STEP)) for own in (training.container, training.optimizer))
    return next((count for count in counts if count is not None and count >= 0), None)


def _unboxed_names(reader: Reader) -> dict[str, str]:
    return {_BOX.sub("", name): name for name in reader.metadata.names}


def _find_training(names: Iterable[str]) -> _Training | None:
    keys_by_container: dict[str, set[str]] = {}
    for name in names:
        container = ""
        for key in name.split(".")[:3]:
            keys_by_container.setdefault(container, set()).add(key)
            container += f"{key}."

    found: list[_Training] = []
    for container, keys in sorted(keys_by_container.items()):
        models = [key for key in _MODEL_KEYS if key in keys]
        optimizers = [key for key in OPTIMIZER_KEYS if key in keys]
        # Plain SGD has no state, so only the step then tells a training state from weights.
        has_optimizer = len(optimizers) == 1 or (not optimizers and run_names.STEP in keys)
        is_within_another = any(container.startswith((other.model, other.optimizer)) for other in found)
        if len(models) == 1 and has_optimizer and not is_within_another:
            optimizer = (optimizers or OPTIMIZER_KEYS)[0]
            found.append(_Training(container, f"{container}{models[0]}.", f"{container}{optimizer}."))
    return found[0] if len(found) == 1 else None


def _with_usual_keys(reader: Reader, names: Mapping[str, str], training: _Training, wrapper: str) -> Reader | None:
    """The optimizer keeps Optax's structure here, so that the same chain gets every count back."""
    parameters = {name.removeprefix(training.model) for name in names if name.startswith(training.model)}
    own_step = names.get(training.container + run_names.STEP)
    step = _read_count(reader, own_step)
    stored_names: dict[str, str] = {}
    for name, stored in names.items():
        if step is not None and stored == own_step:
            continue
        new_name = _usual_name(name, training, wrapper, parameters)
        if stored_names.setdefault(new_name, stored) != stored:
            return None

    if step is None:
        step = _read_count(reader, names.get(training.optimizer + run_names.STEP))
    if step is None:
        step = reader.metadata.step
    metadata = renamed(reader.metadata, stored_names)
    if step is not None and not any(name.partition(".")[0] == run_names.STEP for name in stored_names):
        values = {**metadata.values, run_names.STEP: step}
        metadata = replace(metadata, values=values, optional=metadata.optional | {run_names.STEP})
    return RenamedReader(reader, stored_names, metadata)


def _usual_name(name: str, training: _Training, wrapper: str, parameters: set[str]) -> str:
    for prefix in (training.model + wrapper, f"{training.container}{_STATISTICS_KEY}."):
        if name.startswith(prefix):
            return f"{run_names.MODEL}.{name.removeprefix(prefix)}"
    if not name.startswith(training.optimizer):
        return name.removeprefix(training.container)
    within = name.removeprefix(training.optimizer)
    slot, parameter = _split_slot(within, parameters)
    return f"{run_names.OPTIMIZER}.{f'{slot}.{parameter.removeprefix(wrapper)}' if parameter else within}"


def _split_slot(name: str, parameters: set[str]) -> tuple[str, str]:
    """Cuts `0.mu.dense.kernel` into `0.mu` and the parameter's name. That is empty if the name ends with none."""
    keys = name.split(".")
    for length in range(1, len(keys)):
        parameter = ".".join(keys[length:])
        if parameter in parameters:
            return ".".join(keys[:length]), parameter
    return name, ""


def _by_parameter(view: Reader) -> list[Reader]:
    """The view with `optimizer.exp_avg.<parameter>` and so on, if the optimizer has Adam's moments or a momentum."""
    metadata = view.metadata
    model = f"{run_names.MODEL}."
    optimizer = f"{run_names.OPTIMIZER}."
    parameters = {name.removeprefix(model) for name in metadata.tensors if name.startswith(model)}
    stored_names: dict[str, str] = {}
    steps: dict[str, Any] = {}
    counts: set[str] = set()
    for name in metadata.names:
        slot, parameter = _split_slot(name, parameters) if name.startswith(optimizer) else (name, "")
        state, _, field = slot.rpartition(".")
        is_adam = all(part in metadata for part in (f"{state}.mu.{parameter}", f"{state}.nu.{parameter}"))
        new_name = name
        if field in _ADAM_SLOTS and is_adam and f"{state}.count" in metadata:
            new_name = f"{optimizer}{_ADAM_SLOTS[field]}.{parameter}"
            steps[f"{optimizer}{STEP}.{parameter}"] = f"{state}.count"
            counts.add(f"{state}.count")
        elif field == "trace" and parameter:
            new_name = f"{optimizer}{MOMENTUM}.{parameter}"
        elif name == optimizer + STEP:  # NNX's own count, which `step` shows
            counts.add(name)
        if stored_names.setdefault(new_name, name) != name:
            return []
    if all(new_name == name for new_name, name in stored_names.items()):
        return []

    stored_names = {new_name: name for new_name, name in stored_names.items() if name not in counts}
    numbers = {name: _read_count(view, name) for name in counts}
    shown = renamed(metadata, stored_names)
    values = {**shown.values, **{name: numbers[count] for name, count in steps.items() if numbers[count] is not None}}
    # Having no conventions makes an optimizer load from the other view, which accounts for every count.
    return [RenamedReader(view, stored_names, replace(shown, values=values, optimizer_conventions=()))]


def _read_count(reader: Reader, name: str | None) -> int | None:
    """None unless the name is that of one whole number."""
    tensor = reader.metadata.tensors.get(name or "")
    if name is not None and tensor is not None:
        return int(read_tensor(reader, name)) if not tensor.shape and "int" in tensor.dtype else None
    value = reader.metadata.values.get(name or "")
    return int(value) if isinstance(value, Integral) else None
