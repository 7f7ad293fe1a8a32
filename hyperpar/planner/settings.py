"""Completes what a config or a command line says of a run into a whole `Run`.

*Settings* are any of a `Run`'s fields, and these, from which fields are derived:

- `devices`: the number of devices, which gives dp.
- `replica_batch`: the sequences that one data-parallel replica takes in a step, which give the global batch.
- `device_batch` and `accumulation`: the sequences for each device in one pass, and the passes in a step.
- `layers_per_chunk`: the layers in one virtual chunk, which give vpp.
- `state_copies`: how many groups of data-parallel ranks each hold all of the sharded state, which gives dp_shard.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from hyperpar.errors import InvalidValueError
from hyperpar.planner.model import Model, has_experts
from hyperpar.planner.run import Run, checked_run

_DEFAULT_SEQ_LEN = 4096
_DEFAULT_MICRO_BATCHES_PER_STAGE = 4


def without_none(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that are stated. A value of None says nothing."""
    return {key: value for key, value in settings.items() if value is not None}


def complete_run(model: Model, settings: Mapping[str, Any]) -> tuple[Run, dict[str, Any]]:
    """Derives or defaults each field of a run that the settings leave out.

    Returns:
        The run, and those of its fields that were defaulted.

    Raises:
        InvalidValueError: If a setting is invalid, or the settings contradict one another.
    """
    fields = without_none(settings)
    stated = set(fields)
    devices = fields.pop("devices", None)
    replica_batch = fields.pop("replica_batch", None)
    device_batch = fields.pop("device_batch", None)
    accumulation = fields.pop("accumulation", 1)
    layers_per_chunk = fields.pop("layers_per_chunk", None)
    state_copies = fields.pop("state_copies", 1)

    fields = _pipeline_sizes(model, fields) | fields
    # The draft checks what is stated before any arithmetic uses it, and supplies the plain defaults.
    draft = checked_run({"seq_len": model.main.seq_len or _DEFAULT_SEQ_LEN, "global_batch": 1} | fields)

    if devices is not None:
        fields["dp"] = _dp_for_devices(devices, draft, fields.get("dp"))
        stated.add("dp")
    smallest_dp = max(draft.ep, state_copies, (draft.dp_shard or 1) // draft.cp)
    fields.setdefault("dp", smallest_dp)

    if state_copies > 1 and "dp_shard" not in fields:
        fields["dp_shard"] = _ranks_per_copy(fields["dp"] * draft.cp, state_copies)
        stated.add("dp_shard")
    fields.setdefault("etp", draft.tp if has_experts(model) else 1)
    if layers_per_chunk is not None and draft.pp > 1:
        layers_per_stage = len(model.main.layers) // draft.pp
        fields.setdefault("vpp", max(1, layers_per_stage // layers_per_chunk))

    if device_batch is not None:
        replica_devices = draft.tp * draft.pp * draft.cp
        pass_batch = max(1, round(device_batch * replica_devices))
        fields.setdefault("micro_batch", pass_batch)
        replica_batch = pass_batch * accumulation
    if replica_batch is not None:
        stated.add("global_batch")
    fields.setdefault("global_batch", fields["dp"] * (replica_batch or _default_replica_batch(draft)))

    run = checked_run({"seq_len": draft.seq_len} | fields)
    values = without_none(msgspec.structs.asdict(run))
    defaulted = {key: value for key, value in values.items() if key not in stated}
    return run, defaulted


def _pipeline_sizes(model: Model, fields: Mapping[str, Any]) -> dict[str, int]:
    """Returns the pp and vpp that a partition implies, whether the settings give it or the model does."""
    if "partition" in fields:
        lists_stages = isinstance(fields["partition"], list | tuple)
        return {"pp": len(fields["partition"])} if lists_stages else {}

    for module in model.modules:
        if module.partition:
            pp = fields.get("pp", len(module.partition[0]))
            vpp = len(module.partition) if pp > 1 else 1
            return {"pp": pp, "vpp": vpp}
    return {}


def _dp_for_devices(devices: int, draft: Run, stated_dp: int | None) -> int:
    """Returns the dp with which the run takes exactly these devices."""
    dp, spare_devices = divmod(devices, draft.tp * draft.pp * draft.cp)
    if spare_devices == 0 and stated_dp in (None, dp):
        return dp

    product = f"tp {draft.tp} x pp {draft.pp} x cp {draft.cp}"
    if stated_dp is not None:
        product = f"dp {stated_dp} x {product}"
    raise InvalidValueError(f"{product} does not make {devices} devices; change --devices, or one of those")


def _ranks_per_copy(ranks: int, copies: int) -> int:
    if ranks % copies != 0:
        raise InvalidValueError(f"{ranks} data-parallel ranks cannot hold {copies} copies; change --devices")
    return ranks // copies


def _default_replica_batch(draft: Run) -> int:
    """Returns one micro-batch's sequences, or enough micro-batches to keep a pipeline's bubble small."""
    if draft.pp == 1:
        return draft.micro_batch
    return draft.micro_batch * _DEFAULT_MICRO_BATCHES_PER_STAGE * draft.pp
