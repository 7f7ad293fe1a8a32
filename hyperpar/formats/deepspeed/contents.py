"""Works out which of DeepSpeed's layouts a tag's directory has, and reads its files' metadata."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hyperpar.errors import UnsupportedFormatError
from hyperpar.formats.deepspeed.arrays import Tensor
from hyperpar.formats.deepspeed.settings import in_torch_terms
from hyperpar.formats.deepspeed.stage_0 import read_stage_0
from hyperpar.formats.deepspeed.tag_files import RankFile, TagFiles
from hyperpar.formats.deepspeed.training import Training
from hyperpar.formats.deepspeed.universal import read_universal
from hyperpar.formats.deepspeed.weights import Weights, frozen_in_stage_3, gather_weights, with_flat_module
from hyperpar.formats.deepspeed.zero import ZeroFiles
from hyperpar.formats.pytorch.saved_file import as_damage

State = Mapping[str, Any]

MODEL_FILE = "mp_rank_00_model_states.pt"
_STAGE_3_MODEL_FILE = "zero_pp_rank_0_mp_rank_00_model_states.pt"
_FIRST_OPTIMIZER_FILE = "zero_pp_rank_0_mp_rank_00_optim_states.pt"
_TO_UNIVERSAL = (
    "Join them with `python -m deepspeed.checkpoint.ds_to_universal --input_folder {0} --output_folder {0}_universal "
    "--inject_missing_state`, and give its output"
)


@dataclass(frozen=True)
class Contents:
    file: str
    """The first rank's model file."""
    state: State
    """What that holds."""
    weights: Weights
    training: Training
    other_files: Sequence[str] = ()
    """The other ranks' model files."""


def read_contents(tag: TagFiles, needs_optimizer: bool) -> Contents:
    """Reads a tag's directory.

    Args:
        tag: The directory.
        needs_optimizer: Whether it is damaged if all the optimizer's files are gone, though the weights are whole.

    Raises:
        DamagedError: If a file is missing, or does not fit the others.
        UnsupportedFormatError: If the model was split in a way that its files do not describe.
    """
    _check_has_no_experts(tag, tag.has_expert_files)
    first = _first_model_file(tag)
    state = tag.parse(first.name)
    with as_damage(tag.storage.path(first.name)):
        state = with_flat_module(state)
        _check_has_no_experts(tag, has_experts(state))
        if tag.is_universal:
            contents = _universal(tag, first, state)
        else:
            _check_is_not_split(tag, state)
            contents = _with_rank_files(tag, first, state, needs_optimizer)
        in_torch_terms(contents.training, state)
        _check_has_no_experts(tag, any(group.get("moe") for group in contents.training.groups))
    return contents


def read_lone_contents(file: str, state: State) -> Contents:
    """What a model's file of stages 0 to 2 holds by itself."""
    state = with_flat_module(state)
    training = Training("the model's file alone") if uses_zero(state) else read_stage_0(state, file)
    in_torch_terms(training, state)
    return Contents(file, state, gather_weights(state, file, training.masters, {}, is_stage_3=False), training)


def uses_zero(state: State) -> bool:
    """Whether the optimizer has files of its own. Before DeepSpeed 0.6, only the config in the model's file tells."""
    return bool(state["param_shapes"] if "param_shapes" in state else configured_stage(state))


def configured_stage(state: State) -> Any:
    config = state.get("ds_config")
    zero = config.get("zero_optimization") if isinstance(config, Mapping) else None
    return zero.get("stage") if isinstance(zero, Mapping) else None


def has_tensor_slices(state: State) -> bool:
    """Sequence parallelism counts as model parallelism too, but its ranks all hold the whole model."""
    degrees = state.get("checkpoint_parallel_dimensions")
    return bool(state.get("mp_world_size", 1) > 1 if degrees is None else degrees["tp_degree"] > 1)


def is_pipeline(state: State) -> bool:
    return state["module"] is None or _stage_count(state) > 1


def has_experts(state: State) -> bool:
    """DeepSpeed lists the number of experts in each layer. A single number is the user's own `client_state`."""
    counts = state.get("num_experts")
    return isinstance(counts, list) and bool(counts)


def _first_model_file(tag: TagFiles) -> RankFile:
    firsts = [file for file in tag.model_files if not file.rank and not file.model_rank]
    if not firsts:
        is_stage_3 = any(file.rank for file in tag.model_files)
        expected = [_STAGE_3_MODEL_FILE] if is_stage_3 else [MODEL_FILE]
        hint = "" if tag.model_files else f"In stage 3, that file is called {_STAGE_3_MODEL_FILE}. "
        raise tag.missing_error(expected, hint)
    if len(firsts) > 1:
        raise UnsupportedFormatError(
            f"{tag.storage.location} has both {firsts[0].name} and {firsts[1].name}, from different saves under one "
            "tag; remove the files of the older"
        )
    return firsts[0]


def _with_rank_files(tag: TagFiles, first: RankFile, state: State, needs_optimizer: bool) -> Contents:
    is_stage_3 = first.rank is not None
    if tag.optimizer_files and (uses_zero(state) or "param_shapes" not in state):
        training = ZeroFiles(tag).training(state)
    elif not is_stage_3 and not uses_zero(state):
        training = read_stage_0(state, first.name)
    else:
        training = _without_optimizer(tag, first, needs_optimizer)
    return _complete(tag, first, state, training)


def _without_optimizer(tag: TagFiles, first: RankFile, needs_optimizer: bool) -> Training:
    """People delete the optimizer's files from a finished run, since they are the largest."""
    missing = [f"[bf16_]{_FIRST_OPTIMIZER_FILE}", "the other ranks' like it"]
    if first.rank is not None:
        raise tag.missing_error(missing, "In stage 3, they hold the weights. ")
    if needs_optimizer:
        raise tag.missing_error(missing, f"For the weights alone, give the path of {first.name}. ")
    note = (
        f"{tag.storage.location} lacks {' and '.join(missing)}, so it has neither the optimizer's state nor the "
        "master weights"
    )
    return Training("the model's file alone", notes=[note])


def _universal(tag: TagFiles, first: RankFile, state: State) -> Contents:
    """The converter has joined the trained parameters. It copies the model's files as they are."""
    is_sliced = has_tensor_slices(state)
    if not is_sliced and not is_pipeline(state):
        return _complete(tag, first, state, read_universal(tag, [state], is_sliced=False))

    names = [file.name for file in tag.model_files if not file.rank]
    for number in range(state["mp_world_size"]):  # that counts the stages too
        name = first.name.replace("mp_rank_00", f"mp_rank_{number:02}")
        if name not in names:
            raise tag.missing_error([name])
    training = read_universal(tag, [state, *map(tag.parse, names[1:])], is_sliced)
    module = state["module"] or {}
    ties = state.get("shared_params") or {}
    # Whatever else the model's file has may be one rank's slice.
    kept = {name: tensor for name, tensor in module.items() if ties.get(name, name) in training.masters}
    if is_sliced:
        training.unread += [f"{name} (it was not trained, so it was not joined)" for name in module if name not in kept]
    if is_pipeline(state):
        training.notes.append("a pipeline's frozen parameters are not in its universal checkpoint")
    shown = {**state, "module": kept if is_sliced else module}
    weights = gather_weights(shown, first.name, training.masters, {}, is_stage_3=is_sliced)
    return Contents(first.name, state, weights, training)


def _complete(tag: TagFiles, first: RankFile, state: State, training: Training) -> Contents:
    is_stage_3 = first.rank is not None
    if is_stage_3:
        names = tag.of_all_ranks(tag.model_files, training.rank_count)
    else:  # the ranks of a sequence-parallel group may each write a copy
        names = [file.name for file in tag.model_files if file.model_rank < state.get("mp_world_size", 1)]
    tag.read.update(names)
    frozen = _frozen_in_stage_3(tag, state, names) if is_stage_3 else {}
    weights = gather_weights(state, first.name, training.masters, frozen, is_stage_3)
    # These stages always list the frozen parameters, even if there are none, unless they are told not to.
    if configured_stage(state) in (2, 3) and state.get("frozen_param_shapes", {}) is None:
        weights.notes.append(
            "it was saved with exclude_frozen_parameters; if the model has any, load them from its base weights, and "
            "load this with strict=False"
        )
    return Contents(first.name, state, weights, training, names[1:])


def _frozen_in_stage_3(tag: TagFiles, state: State, names: Sequence[str]) -> dict[str, Tensor]:
    """The other ranks' model files are parsed only if they have something to add, since there may be hundreds."""
    if not state.get("frozen_param_shapes"):
        return {}
    kept = ("frozen_param_shapes", "frozen_param_fragments")
    states = [state]
    for name in names[1:]:
        other = tag.parse(name)
        with as_damage(tag.storage.path(name)):
            states.append({key: other[key] for key in kept})
    return frozen_in_stage_3(states, names[0].replace("pp_rank_0", "pp_rank_*"))


def _stage_count(state: State) -> int:
    return int(state.get("checkpoint_parallel_dimensions", {}).get("pp_degree", 1))


def _check_is_not_split(tag: TagFiles, state: State) -> None:
    if tag.has_layer_files or is_pipeline(state):
        split = "a pipeline, whose stages each hold some layers"
    elif has_tensor_slices(state) and not _is_sequence_parallel(tag, state):
        split = "tensor parallelism, whose ranks each hold a slice of a weight"
    else:
        return
    location = tag.storage.location
    if tag.optimizer_files:
        remedy = _TO_UNIVERSAL.format(location)
    else:
        remedy = "Join the weights with the program that wrote them, or give the path of one file"
    raise UnsupportedFormatError(f"{location} was saved by DeepSpeed with {split}. {remedy}")


def _is_sequence_parallel(tag: TagFiles, state: State) -> bool:
    """ZeRO then cuts one model among all the ranks, so they number their files across the model-parallel ranks."""
    files = tag.optimizer_files
    has_all_model_ranks = len({file.model_rank for file in files}) == state["mp_world_size"]
    return has_all_model_ranks and len({file.rank for file in files}) == len(files) == state.get("dp_world_size")


def _check_has_no_experts(tag: TagFiles, finds_experts: bool) -> None:
    if finds_experts:
        raise UnsupportedFormatError(
            f"{tag.storage.location} was saved by DeepSpeed with expert parallelism, which hyperpar does not join. "
            "Load it in DeepSpeed, gather the experts, and save the model's state_dict"
        )
