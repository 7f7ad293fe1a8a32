"""Checks of saving and loading on a platform."""

from pathlib import Path
from typing import Any

import numpy as np

import hyperpar as hp
from hyperpar.dtypes import Array
from hyperpar.layout import Box
from hyperpar.platform import Platform, Sharded
from hyperpar.testing.expect import expect_equal, expect_error
from hyperpar.testing.tensors import expect_bits, expect_values, random_values, tensor_of, view_of

_PLAIN = {"step": 7, "note": ("é", None, b"\0")}


def check_resharding(platform: Platform, path: Path, supported_dtypes: list[str]) -> None:
    """Saves uneven rows and loads uneven columns. In a job of three or more, some ranks load nothing."""
    rows = 2 * platform.get_world_size() + 1
    wholes = {dtype: random_values((rows, 2), dtype) for dtype in supported_dtypes}
    replicated = {"scalar": random_values((), "float32"), "empty": random_values((0, 3), "int32")}
    state = {
        "split": {name: _shard(platform, values, dim=0) for name, values in wholes.items()},
        "replicated": {name: tensor_of(platform, values) for name, values in replicated.items()},
        "plain": _PLAIN,
    }
    hp.save(path, state)
    target = {
        "split": {name: _shard(platform, np.zeros_like(values), dim=1) for name, values in wholes.items()},
        "replicated": {name: tensor_of(platform, np.zeros_like(values)) for name, values in replicated.items()},
        "plain": {"step": 0, "note": ("", None, b"")},
    }
    loaded, stored = hp.load(path, target), hp.read(path)
    for name, values in wholes.items():
        expect_bits(f"the stored {name} tensor", stored[f"split.{name}"], values)
        columns = values[_own_box(platform, values, dim=1).slices()]
        expect_values(platform, f"the loaded {name} columns", loaded["split"][name].local, columns)
    for name, values in replicated.items():
        expect_values(platform, f"the loaded {name} tensor", loaded["replicated"][name], values)
    expect_equal("the loaded plain values", loaded["plain"], _PLAIN)


def check_model_round_trip(platform: Platform, path: Path, model: Any) -> None:
    """Saves zeros under the model's own names and loads them, then restores the model from its own checkpoint."""

    def held(model: Any) -> dict[str, list[bytes]]:
        views = {name: view_of(platform, tensor) for name, tensor in platform.named_parameters(model)}
        for view in views.values():
            view.prepare_read()
        return {name: [view.read(box).tobytes() for box in view.boxes if box.volume] for name, view in views.items()}

    before = held(model)
    hp.save(path / "original", {"model": model})
    stored = hp.read(path / "original")
    zeros = {name: np.zeros_like(value) if isinstance(value, np.ndarray) else value for name, value in stored.items()}
    hp.save(path / "zeros", zeros)
    model = hp.load(path / "zeros", {"model": model})["model"]
    cleared = held(model)
    model = hp.load(path / "original", {"model": model})["model"]
    nothing = {name: [bytes(len(part)) for part in parts] for name, parts in before.items()}
    expect_equal("the parameters after loading zeros", cleared, nothing)
    expect_equal("the parameters after loading their own checkpoint", held(model), before)


def check_error_propagation(platform: Platform, path: Path) -> None:
    """Only the last rank does wrong, and every rank must raise."""
    at_fault = platform.get_rank() == platform.get_world_size() - 1
    unencodable = object() if at_fault else 0
    expect_error("gathering an arbitrary object", lambda: platform.all_gather_object(unencodable), mentions="object")
    values = random_values((4,), "float32")
    hp.save(path, {"weight": tensor_of(platform, values)})
    bad_state = {"weight": tensor_of(platform, np.zeros_like(values)), "stranger": unencodable}
    expect_error("saving an arbitrary object", lambda: hp.save(path, bad_state, overwrite=True), mentions="stranger")
    expect_bits("the checkpoint after a failed overwrite", hp.read(path)["weight"], values)
    zeros = np.zeros(5 if at_fault else 4, np.float32)
    target = tensor_of(platform, zeros)
    expect_error("loading into the wrong shape", lambda: hp.load(path, {"weight": target}), mentions="weight")
    expect_values(platform, "the target of a failed load", target, zeros)
    ranks = platform.all_gather_object(platform.get_rank())
    expect_equal("a gather after the errors", ranks, list(range(platform.get_world_size())))


def _own_box(platform: Platform, values: Array, dim: int) -> Box:
    length, rank, size = values.shape[dim], platform.get_rank(), platform.get_world_size()
    start, end = length * rank // size, length * (rank + 1) // size
    return Box.whole(values.shape).along(dim, start, end - start)


def _shard(platform: Platform, values: Array, dim: int) -> Sharded:
    box = _own_box(platform, values, dim)
    return Sharded(tensor_of(platform, values[box.slices()]), values.shape, box.offset)
