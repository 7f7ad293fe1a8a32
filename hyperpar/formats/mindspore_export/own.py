"""The entries of an optimizer that is MindSpore's own."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hyperpar.errors import DamagedError, InvalidValueError
from hyperpar.formats.mindspore.slots import GLOBAL_STEP, MAXIMUM, NOT_STARTED, SETTINGS, UNNAMED_KIND
from hyperpar.formats.mindspore_export import classes
from hyperpar.formats.mindspore_export.entries import Entry, Role, as_number
from hyperpar.formats.mindspore_export.optimizers import LIKE_REMEDY, OptimizerEntries, beside, number
from hyperpar.formats.saved_optimizers import SavedOptimizer
from hyperpar.metadata import StoredTensor
from hyperpar.platform import codec
from hyperpar.platform.optimizers import MOMENTUM, SECOND_MOMENT
from hyperpar.state.optimizers.record import RECORD, decode_each

_NEVER_LOADED = {"mindspore.experimental.ASGD": "mu and eta", "mindspore.experimental.NAdam": "mu_product"}


def is_from_mindspore(optimizer: SavedOptimizer) -> bool:
    record = next((own.record for own in optimizer.parameters.values() if own.record is not None), None)
    return record is not None and classes.is_mindspores(record.optimizer)


class OwnEntries(OptimizerEntries):
    """Its records have its counters and rates, and a checkpoint of format 2 also has their names."""

    def _entries(self) -> Iterator[Entry]:
        kind = self._record.optimizer
        has_names = bool(self._metadata.native_names)
        is_known = kind != UNNAMED_KIND and not kind.startswith("mindspore.custom.")
        slots = {name: self._slots(name, kind if is_known else None) for name in self._parameters}
        if not is_known and not has_names:
            self._note(f"the checkpoint does not say what {kind} calls its slots, so MindSpore will not find them")
        if kind in _NEVER_LOADED:
            self._note(f"load_param_into_net never restores the {_NEVER_LOADED[kind]} of this class; hp.load does")

        yield from self._counters()
        yield from self._rates_and_momentum()
        yield from self._constants()
        # These classes allocate AMSGrad's slot whether or not they use it.
        counters = decode_each(self._record.counters)
        counts_in_integer = np.asarray(counters.get(classes.STATE_STEP, 0.0)).dtype.kind == "i"
        has_maximum = counts_in_integer or any(MAXIMUM in own for own in slots.values())
        for name, own in slots.items():
            yield from own.values()
            record = self._parameters[name].record
            details = {} if record is None else decode_each(record.details)
            if NOT_STARTED in details and MOMENTUM in own:
                yield from beside(own[MOMENTUM], "accum.", NOT_STARTED, as_number(details[NOT_STARTED]) or 0)
            has_unused_maximum = self._settings.get(name, {}).get("amsgrad") is False and MAXIMUM not in own
            if has_maximum and has_unused_maximum and SECOND_MOMENT in own:
                yield from beside(own[SECOND_MOMENT], "exp_avg_sq.", MAXIMUM, 0)

    def _native_names(self, parameter: str) -> Mapping[str, str] | None:
        native = self._metadata.native_optimizers.get(self._parameters[parameter].entries.get(RECORD, ""))
        return None if native is None else native.names

    def _counters(self) -> Iterator[Entry]:
        kind = self._record.optimizer
        names = self._native_names(next(iter(self._parameters))) or {}
        for key, value in decode_each(self._record.counters).items():
            if isinstance(value, np.ndarray | np.generic) and value.size == 1:
                name = names.get(key) or classes.number_name(kind, key)
                shape = classes.counter_shape(kind, key, value.dtype.name)
                yield number(name, key, shape, value.dtype.name, value.reshape(()))

    def _rates_and_momentum(self) -> Iterator[Entry]:
        """Only the optimizers of `nn` register these Parameters, and only they have a `global_step`."""
        is_registered = GLOBAL_STEP in self._record.counters
        is_scheduled = any("initial_lr" in settings for settings in self._settings.values())
        if not is_registered and not is_scheduled:
            return
        if not is_registered:
            self._note(
                "load_param_into_net restores neither the rates of this class nor its scheduler. Assign their "
                "Parameters from the entries of the same names, or use hp.load"
            )
        recorded = {name: self._native_names(name) for name in self._settings}
        guessed = self._guessed_names(is_registered) if None in recorded.values() else {}
        users: dict[tuple[str, str, float | None], list[str]] = {}
        for parameter, settings in self._settings.items():
            names = recorded[parameter]
            for key, name in (guessed if names is None else names).items():
                if isinstance(settings.get(key), np.ndarray) and settings[key].size == 1:
                    users.setdefault((name, key, as_number(settings[key])), []).append(parameter)
        for (name, key, _), parameters in users.items():
            value = self._settings[parameters[0]][key]
            yield replace(number(name, key, (), value.dtype.name, value.reshape(())), parameters=tuple(parameters))

    def _guessed_names(self, is_registered: bool) -> dict[str, str]:
        """For a checkpoint from before the names were recorded. A rate under another group's name would do harm."""
        kind = self._record.optimizer
        if kind == UNNAMED_KIND:
            return {key: name for name, key in SETTINGS.items()} | {
                key: key for key in self._record.hyperparameters if key not in SETTINGS.values()
            }
        if self._facts.setting("lr") is not None:
            rate = classes.number_name(kind, "lr") if is_registered else "learning_rate_group_0"
            return {"lr": rate, "momentum": "momentum"}
        self._note(
            "the checkpoint does not record what MindSpore calls its rates. If it has one for each group, or a list "
            f"of them, load_param_into_net will name those as not loaded, and the program's own stay; or {LIKE_REMEDY}"
        )
        return {"momentum": "momentum"}

    def _constants(self) -> Iterator[Entry]:
        encoded: dict[str, Any] = {}
        for parameter in self._parameters.values():
            native = self._metadata.native_optimizers.get(parameter.entries.get(RECORD, ""))
            for name, value in native.constants.items() if native is not None else ():
                encoded[name] = value if encoded.get(name, value) == value else None  # pipeline stages may differ
        for name, value in encoded.items():
            try:
                array = codec.decode(value)
            except InvalidValueError as error:
                raise DamagedError(f"the stored {name} in {self._metadata.location} is damaged: {error}") from None
            if isinstance(array, np.ndarray):
                yield Entry(name, StoredTensor(array.shape, array.dtype.name), array, Role.NUMBER)
            else:
                self._note(f"the table {name} was not recorded, so it will not be loaded, and the program's own stays")
