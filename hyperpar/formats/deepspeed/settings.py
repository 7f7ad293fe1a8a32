"""DeepSpeed's settings and counters, in the terms of PyTorch's own optimizers and loss scaler."""

from collections.abc import Mapping
from typing import Any

from hyperpar.formats.deepspeed.training import Group, Training
from hyperpar.formats.pytorch.inert import Inert
from hyperpar.formats.pytorch.small_reads import plain_number
from hyperpar.formats.run_names import SCALER
from hyperpar.state.containers import is_plain

_FUSED_ADAM_KEYS = {"lr", "betas", "eps", "weight_decay", "bias_correction"}
_LAMB_KEY = "max_coeff"
_OWN_SCHEDULER = (
    "the scheduler is one of DeepSpeed's own, and stores only its count. It loads into the same class from "
    "deepspeed.runtime.lr_schedules; for any other, pass ignore=['scheduler'] and bring that to the step yourself"
)


def in_torch_terms(training: Training, state: Mapping[str, Any]) -> None:
    """Gives each parameter its step as an integer, and each group the settings that `torch.optim` would have."""
    for group in training.groups:
        _add_steps(training, group, state)
    if training.groups and not any("lr" in group for group in training.groups):
        _add_rates(training, state)
    scheduler = state.get("lr_scheduler")
    if isinstance(scheduler, Mapping) and scheduler.keys() == {"last_batch_iteration"}:
        training.notes.append(_OWN_SCHEDULER)
    training.groups = [_torch_group(group, state.get("ds_config"), training.unread) for group in training.groups]


def scaler_values(wrapper: Mapping[str, Any]) -> dict[str, Any]:
    """A dynamic loss scale, as the `state_dict` of PyTorch's `GradScaler`."""
    if not wrapper.get("dynamic_loss_scale"):
        return {}
    # ZeRO pickles its scaler, and the other wrappers have the same attributes in their own state.
    pickled = wrapper.get("loss_scaler")
    scaler = pickled.attributes if isinstance(pickled, Inert) else wrapper
    if "scale_window" not in scaler:
        return {}
    steps_since_overflow = scaler["cur_iter"] - scaler["last_overflow_iter"] - 1
    values = {
        "scale": float(scaler["cur_scale"]),
        "growth_factor": float(scaler["scale_factor"]),
        "backoff_factor": 1 / scaler["scale_factor"],
        "growth_interval": int(scaler["scale_window"]),
        "_growth_tracker": int(steps_since_overflow % scaler["scale_window"]),
    }
    return {f"{SCALER}.{key}": value for key, value in values.items()}


def _add_steps(training: Training, group: Group, state: Mapping[str, Any]) -> None:
    """Apex's FusedAdam counts in the group. DeepSpeed's has a count there too, which stays at 0."""
    group_step = plain_number(group.get("step"))
    for name in group["params"]:
        slots = training.slots.get(name, {})
        if "step" in slots:
            slots["step"] = int(plain_number(slots["step"]))
        elif slots and group_step:
            slots["step"] = int(group_step)
        elif "exp_avg_sq" in slots:
            slots["step"] = int(state["global_steps"] - state.get("skipped_steps", 0))
            training.notes.append("the optimizer's step count is not stored, so it is taken to be the engine's")


def _add_rates(training: Training, state: Mapping[str, Any]) -> None:
    """With `elastic_checkpoint` no settings are stored, but a scheduler of PyTorch's knows the rates that it set."""
    scheduler = state.get("lr_scheduler")
    rates = scheduler.get("_last_lr") if isinstance(scheduler, Mapping) else None
    if isinstance(rates, list) and len(rates) == len(training.groups):
        for group, rate in zip(training.groups, rates, strict=True):
            group["lr"] = rate
        outcome = "its learning rates are the scheduler's, and the rest stay as the program sets them"
    else:
        outcome = "they stay as the program sets them, the learning rate included"
    training.notes.append(f"DeepSpeed did not store the optimizer's settings, so {outcome}")


def _torch_group(stored: Group, config: Any, unread: list[str]) -> Group:
    group = {}
    for key, stored_value in stored.items():
        value = plain_number(stored_value)
        if not is_plain(value):
            unread.append(f"the optimizer's setting {key}")
        elif key != "step":
            group[key] = value

    is_deepspeed_adam = group.keys() >= _FUSED_ADAM_KEYS and _LAMB_KEY not in group
    if is_deepspeed_adam and group["bias_correction"]:
        del group["bias_correction"]
        group["amsgrad"] = False  # DeepSpeedCPUAdam has this setting, and ignores it
        is_decoupled = _decouples_weight_decay(config)
        if is_decoupled is not None:
            group["decoupled_weight_decay"] = is_decoupled
    return group


def _decouples_weight_decay(config: Any) -> bool | None:
    """Whether DeepSpeed's Adam acted as AdamW. The config says so only if DeepSpeed built the optimizer."""
    optimizer = config.get("optimizer") if isinstance(config, Mapping) else None
    if not isinstance(optimizer, Mapping):
        return None
    kind = str(optimizer.get("type")).lower()
    parameters = optimizer.get("params") or {}
    if kind not in ("adam", "adamw") or not parameters.get("weight_decay"):  # without decay, the two are the same
        return None
    return kind == "adamw" or bool(parameters.get("adam_w_mode", True))
