"""Checks of saving and loading on a platform. Each is collective, and raises `AssertionError` if it fails."""

from pathlib import Path
from typing import Any

import numpy as np

import hyperpar as hp
from hyperpar.dtypes import Array
from hyperpar.layout import Box
from hyperpar.platform import Platform, Sharded
from hyperpar.testing.expect import expect_equal, expect_error
from hyperpar.testing.tensors import expect_bits, expect_values, random_values, tensor_of, view_of

_PLAIN_VALUES = {"step": 7, "note": ("é", None, b"\0")}
_ROWS = 0
_COLUMNS = 1


def check_resharding(platform: Platform, path: Path, supported_dtypes: list[str]) -> None:
    """Saves uneven rows and loads uneven columns. In a job of three or more, some ranks load nothing."""
    shape = (2 * platform.get_world_size() + 1, 2)
    split = {dtype: random_values(shape, dtype) for dtype in supported_dtypes}
    replicated = {"scalar": random_values((), "float32"), "empty": random_values((0, 3), "int32")}

    state = {
        "split": {name: _own_shard(platform, values, _ROWS) for name, values in split.items()},
        "replicated": {name: tensor_of(platform, values) for name, values in replicated.items()},
        "plain": _PLAIN_VALUES,
    }
    hp.save(path, state)

    target = {
        "split": {name: _own_shard(platform, np.zeros_like(values), _COLUMNS) for name, values in split.items()},
        "replicated": {name: tensor_of(platform, np.zeros_like(values)) for name, values in replicated.items()},
        "plain": {"step": 0, "note": ("", None, b"")},
    }
    loaded = hp.load(path, target)
    stored = hp.read(path)

    for name, values in split.items():
        expect_bits(f"the stored {name} tensor", stored[f"split.{name}"], values)
        own_columns = values[_own_box(platform, values, _COLUMNS).slices()]
        expect_values(platform, f"the loaded {name} columns", loaded["split"][name].local, own_columns)
    for name, values in replicated.items():
        expect_values(platform, f"the loaded {name} tensor", loaded["replicated"][name], values)
    expect_equal("the loaded plain values", loaded["plain"], _PLAIN_VALUES)


def check_model_round_trip(platform: Platform, path: Path, model: Any) -> None:
    """Saves zeros under the model's own names and loads them, then restores the model from its own checkpoint."""
    original = _held_bytes(platform, model)
    hp.save(path / "original", {"model": model})

    zeros = {}
    for name, value in hp.read(path / "original").items():
        zeros[name] = np.zeros_like(value) if isinstance(value, np.ndarray) else value
    hp.save(path / "zeros", zeros)

    # The model is restored before anything is compared, so that a failure does not leave the caller with zeros.
    model = hp.load(path / "zeros", {"model": model})["model"]
    cleared = _held_bytes(platform, model)
    model = hp.load(path / "original", {"model": model})["model"]

    zero_bytes = {}
    for name, shards in original.items():
        zero_bytes[name] = [bytes(len(shard)) for shard in shards]
    expect_equal("the parameters after loading zeros", cleared, zero_bytes)
    expect_equal("the parameters after loading their own checkpoint", _held_bytes(platform, model), original)


def check_error_propagation(platform: Platform, path: Path) -> None:
    """Has only the last rank do wrong. Every rank must raise, and nothing may change."""
    world_size = platform.get_world_size()
    is_at_fault = platform.get_rank() == world_size - 1

    unencodable = object() if is_at_fault else 0
    expect_error("gathering an arbitrary object", lambda: platform.all_gather_object(unencodable), mentions="object")

    values = random_values((4,), "float32")
    hp.save(path, {"weight": tensor_of(platform, values)})
    bad_state = {"weight": tensor_of(platform, np.zeros_like(values)), "stranger": unencodable}
    expect_error("saving an arbitrary object", lambda: hp.save(path, bad_state, overwrite=True), mentions="stranger")
    expect_bits("the checkpoint after a failed overwrite", hp.read(path)["weight"], values)

    length = len(values) + 1 if is_at_fault else len(values)
    zeros = np.zeros(length, np.float32)
    target = tensor_of(platform, zeros)
    expect_error("loading into the wrong shape", lambda: hp.load(path, {"weight": target}), mentions="weight")
    expect_values(platform, "the target of a failed load", target, zeros)

    ranks = platform.all_gather_object(platform.get_rank())
    expect_equal("a gather after the errors", ranks, list(range(world_size)))


def _held_bytes(platform: Platform, model: Any) -> dict[str, list[bytes]]:
    """Returns the bytes of each shard that this rank holds, by the parameter's name."""
    views = {name: view_of(platform, tensor) for name, tensor in platform.named_parameters(model)}
    for view in views.values():
        view.prepare_read()
    held = {}
    for name, view in views.items():
        held[name] = [view.read(box).tobytes() for box in view.boxes if box.volume]
    return held


def _own_box(platform: Platform, values: Array, dim: int) -> Box:
    """Returns this rank's box when `values` is split along `dim` as evenly as it can be."""
    length = values.shape[dim]
    rank = platform.get_rank()
    world_size = platform.get_world_size()
    start = length * rank // world_size
    end = length * (rank + 1) // world_size
    return Box.whole(values.shape).along(dim, start, end - start)


def _own_shard(platform: Platform, values: Array, dim: int) -> Sharded:
    box = _own_box(platform, values, dim)
    local = tensor_of(platform, values[box.slices()])
    return Sharded(local, values.shape, box.offset)
