"""A pickle's tensors, NumPy data and plain values are read. Its other objects stay inert, and are listed."""

import argparse
import enum
import io
import pickle
import random
import sys
import tracemalloc
import types
from collections import OrderedDict
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from click.testing import CliRunner
from torch import nn

import hyperpar as hp
from hyperpar.checkpoint.rules import Merge
from hyperpar.cli import main
from hyperpar.errors import DamagedError, MismatchError, UnsupportedFormatError
from hyperpar.formats.pytorch import saved_file
from hyperpar.formats.pytorch.unpickling import unpickle
from hyperpar.testing import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:torch.quantize_per", "ignore:Sparse")


class Colour(enum.Enum):
    RED = 1


class Outer:
    class Inner:
        pass


class Listed(list):
    pass


class Keyed(dict):
    pass


class Tagged(torch.Tensor):
    pass


class Calls:
    """Is pickled as a call."""

    def __init__(self, function, *arguments):
        self.reduced = (function, arguments)

    def __reduce__(self):
        return self.reduced


def objects():
    own_parent = Outer()
    own_parent.parent = own_parent
    return {
        "args": argparse.Namespace(lr=1, inner=torch.ones(2)),
        "member": Colour.RED,
        "nested_class": Outer.Inner(),
        "uncalled": Outer,
        "own_parent": own_parent,
        "listed": Listed([1, 2]),
        "keyed": Keyed(a=1),
        "set": {own_parent},
        "module": nn.Linear(1, 1),
        "subclass": torch.ones(2).as_subclass(Tagged),
        "sparse": torch.eye(2).to_sparse(),
        "quantized": torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
        "meta": torch.ones(2, device="meta"),
        "of_objects": np.array([own_parent]),
        "of_text": np.array(["a"]),
    }


def arrays():
    cube = np.arange(24.0).reshape(2, 3, 4)
    return {
        "fortran": np.asfortranarray(cube),
        "turned": cube.transpose(1, 2, 0),
        "sliced": cube[:, ::2],
        "big_endian": np.arange(3, dtype=">i4"),
        "bfloat16": np.arange(3).astype(ml_dtypes.bfloat16),
        "empty": np.zeros((0, 2)),
        "no_dims": np.array(True),
    }


def command(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return " ".join(result.output.split())


def load_with_notes(path, state, **options):
    reports = []
    return hp.load(path, state, on_report=reports.append, **options), "\n".join(reports[0].notes)


@pytest.mark.parametrize(("protocol", "is_zip"), [(1, True), (2, True), (2, False), (3, True), (4, False), (5, True)])
def test_what_is_around_the_objects_is_read(tmp_path, protocol, is_zip):
    complex_ = torch.tensor([1 + 2j, 3 - 1j])
    with_attributes = nn.Parameter(torch.ones(2))
    with_attributes.owner = Outer()
    tensors = {"buffer": nn.Buffer(torch.ones(1)), "with_attributes": with_attributes, "conjugated": complex_.conj()}
    tensors |= {"negated": complex_.clone().conj().imag, "both": torch._neg_view(complex_).conj()}
    values = {"raw": bytearray(b"a\xff"), "scalar": np.float32(2), "dtype": np.dtype("f2"), "frozen": frozenset([1])}
    holds_itself = [1]
    holds_itself.append(holds_itself)
    mixed = {"mixed": (1, Outer(), [2]), "by_object": {Outer(): 1, 3: 4}, "holds_itself": holds_itself}
    saved = objects() | arrays() | tensors | values | mixed
    torch.save(saved, tmp_path / "w.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)

    found = dict(hp.read(tmp_path / "w.pt"))
    for name, array in arrays().items():
        assert np.array_equal(found.pop(name), array), name
    for name, tensor in tensors.items():
        assert found.pop(name).tolist() == tensor.tolist(), name
    assert found == values | {"mixed.0": 1, "mixed.2": [2], "by_object.3": 4, "holds_itself.0": 1}
    assert [type(found[name]) for name in values] == list(map(type, values.values()))
    listed = command("inspect", tmp_path / "w.pt")
    assert all(f"{name} (a " in listed for name in [*objects(), "mixed.1", "by_object", "holds_itself.1"])


@pytest.mark.parametrize("core", [b"numpy.core", b"numpy._core"])
def test_both_of_numpys_names_are_known(core):
    pickled = pickle.dumps([np.arange(3), np.float64(2)], 2).replace(b"numpy._core", b"numpy.core")
    array, scalar = unpickle(io.BytesIO(pickled.replace(b"numpy.core", core)), "a pickle")
    assert (array.to_numpy().tolist(), scalar) == ([0, 1, 2], 2)


def test_random_generators_continue(tmp_path):
    def states(seed):
        return {"numpy": np.random.RandomState(seed).get_state(), "python": random.Random(seed).getstate()}

    torch.save(states(1), tmp_path / "rng.pt")
    for target in (states(2), {"numpy": None, "python": None}):
        loaded = hp.load(tmp_path / "rng.pt", target)
        generator = np.random.RandomState()
        generator.set_state(loaded["numpy"])
        assert generator.random() == np.random.RandomState(1).random()
        assert loaded["python"] == states(1)["python"]


def save_cosmos(saved, path):
    path.mkdir()
    torch.save({"iteration": 1}, path / "iter_000000001.pt")
    for rank in range(2):
        torch.save(saved["model"] | {"w": saved["model"]["w"][rank:][:1]}, path / f"iter_000000001_model_mp_{rank}.pt")


@pytest.mark.parametrize("save", [torch.save, lambda saved, path: dcp.save(saved, checkpoint_id=path), save_cosmos])
def test_every_verb_lists_what_it_leaves(tmp_path, save):
    path = tmp_path / "source"
    save({"model": {"w": torch.ones(2), "args": argparse.Namespace(lr=1), "seen": np.arange(3)}}, path)
    options = {"rules": [Merge("model.w", 0)], "ignore": ["trainer"]} if save is save_cosmos else {}
    loaded, notes = load_with_notes(path, {"model": {"w": torch.zeros(2), "seen": np.zeros(3, int)}}, **options)
    assert (loaded["model"]["w"].tolist(), loaded["model"]["seen"].tolist()) == ([1, 1], [0, 1, 2])
    converted = " ".join(hp.convert(path, tmp_path / "out", **options).notes)
    for text in (notes, converted, command("inspect", path), command("verify", path)):
        assert "args (a pickled argparse.Namespace)" in text


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("key", [None, "model"])
def test_a_whole_module_gets_a_remedy_that_works(tmp_path, key, is_zip):
    path = tmp_path / "w.pt"
    module = nn.Linear(2, 2)
    torch.save(module if key is None else {key: module}, path, _use_new_zipfile_serialization=is_zip)
    with pytest.raises((UnsupportedFormatError, MismatchError), match=r"whole pickled module.*save its state_dict\(\)"):
        hp.load(path, {"model": nn.Linear(2, 2)})
    trusted = torch.load(path, weights_only=False)
    torch.save({"model": (trusted if key is None else trusted[key]).state_dict()}, path)
    assert torch.equal(hp.load(path, {"model": nn.Linear(2, 2)})["model"].weight, module.weight)


def test_unknown_classes_in_dcps_metadata_are_passed_over(tmp_path):
    dcp.save({"w": torch.ones(2)}, checkpoint_id=tmp_path)
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    metadata.added_by_a_tool = {Colour.RED: Outer()}
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    assert hp.read(tmp_path)["w"].tolist() == [1, 1]


def test_many_objects_of_a_kind_are_counted(tmp_path):
    torch.save({"w": torch.ones(1), "log": [Outer() for _ in range(5000)]}, tmp_path / "w.pt")
    notes = load_with_notes(tmp_path / "w.pt", {"w": torch.ones(1)})[1].splitlines()
    assert len(notes) == 10
    assert "4,990 more" in notes[-1]


def test_tensors_from_other_devices_are_read(tmp_path, monkeypatch):
    """The calls are those that torch_npu's `_reduce_ex`, and PyTorch's own for XLA, put in a pickle."""

    def _rebuild_npu_tensor():
        raise AssertionError

    _rebuild_npu_tensor.__module__ = "torch_npu.utils.storage"
    _rebuild_npu_tensor.__qualname__ = _rebuild_npu_tensor.__name__
    weight = torch.arange(6.0).view(2, 3)
    storage = torch.TypedStorage(wrap_storage=weight.untyped_storage(), dtype=weight.dtype, _internal=True)
    on_npu = [
        Calls(_rebuild_npu_tensor, storage, 0, (2, 3), (3, 1), False, OrderedDict(), to) for to in (2, True, Colour.RED)
    ]
    copied = Calls(torch._utils._rebuild_device_tensor_from_cpu_tensor, weight, torch.float32, "xla:0", False)
    narrowed = Calls(torch._utils._rebuild_device_tensor_from_numpy, weight.numpy(), torch.bfloat16, "xla:0", False)
    with monkeypatch.context() as patch:
        for name in ("torch_npu", "torch_npu.utils", "torch_npu.utils.storage"):
            patch.setitem(sys.modules, name, types.SimpleNamespace(_rebuild_npu_tensor=_rebuild_npu_tensor))
        torch.save([*on_npu, copied, narrowed], tmp_path / "w.pt")
    found = list(hp.read(tmp_path / "w.pt").values())
    assert [array.tolist() for array in found] == [weight.tolist()] * 5
    assert [array.dtype.name for array in found] == ["float32"] * 4 + ["bfloat16"]


SAVE_SLICES = """
import sys, torch, torch.distributed as dist, hyperpar as hp
from torch.distributed._shard import sharded_tensor, sharding_spec
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

hp.init("torch")
spec = sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
distributed = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)])
for name, tensor in {"DTensor": distributed, "ShardedTensor": sharded_tensor.ones(spec, 4)}.items():
    torch.save({"model": {"w": tensor, "b": torch.ones(1)}}, f"{sys.argv[1]}/{name}_{dist.get_rank()}.pt")
hp.save(f"{sys.argv[1]}/whole", torch.load(f"{sys.argv[1]}/DTensor_{dist.get_rank()}.pt", weights_only=False))
"""


def test_one_ranks_slice_is_refused(tmp_path):
    run_ranks([sys.executable, "-c", SAVE_SLICES, tmp_path], 2, timeout=200)
    for name in ("DTensor", "ShardedTensor"):
        with pytest.raises(UnsupportedFormatError, match=f"one rank's slice.*{name}.*hyperpar.save"):
            hp.convert(tmp_path / f"{name}_0.pt", tmp_path / "out")
    assert hp.read(tmp_path / "whole")["model.w"].tolist() == [1] * 4


def doubling(levels):
    value = [0]
    for _ in range(levels):
        value = [value, value]
    return value


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("make", [lambda: [0.5] * 2_000_001, lambda: doubling(40)])
def test_too_many_items_are_refused(tmp_path, make, is_zip):
    torch.save({"x": make()}, tmp_path / "w.pt", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(DamagedError, match="limit of 2,000,000 items"):
        hp.read(tmp_path / "w.pt")


@pytest.mark.parametrize(
    ("make", "items"),
    [
        (lambda: torch.ones(1, 1, 1, 1), 1),
        (lambda: nn.Parameter(torch.ones(1, 1, 1, 1)), 2),
        (lambda: [random.randbytes(100).hex(), *[0.5] * 30], 32),
    ],
    ids=["tensors", "parameters", "long texts"],
)
def test_a_file_may_reach_the_limit_with_any_items(tmp_path, monkeypatch, make, items):
    limit = 300 * items + 1
    monkeypatch.setattr(saved_file, "recorded", partial(saved_file.recorded, max_items=limit))
    monkeypatch.setattr(saved_file, "made_plain", partial(saved_file.made_plain, max_items=limit))
    torch.save([make() for _ in range(300)], tmp_path / "full.pt")
    assert hp.read(tmp_path / "full.pt")
    torch.save([make() for _ in range(301)], tmp_path / "over.pt")
    with pytest.raises(DamagedError, match="past the limit"):
        hp.read(tmp_path / "over.pt")


def test_a_zip_whose_directory_points_outside_it_is_damaged(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "w.pt")
    data = bytearray((tmp_path / "w.pt").read_bytes())
    data[data.rindex(b"PK\x06\x06") + 50] ^= 1  # within the directory's own offset
    (tmp_path / "w.pt").write_bytes(data)
    with pytest.raises(DamagedError, match="outside the archive"):
        hp.read(tmp_path / "w.pt")


@pytest.mark.parametrize(
    "pickled",
    [
        b"\x80\x02](" + b"N" * 3_000_000 + b"e.",
        b"Nr\xff\xff\xff\x0f.",
        b"Np99999999\n.",
        b"\x96" + b"\x7f" * 8,
        b"\x82\x01.",
    ],
    ids=["long list", "memo", "memo in text", "bytearray", "extension"],
)
def test_a_pickle_is_refused_before_it_takes_memory(pickled):
    tracemalloc.start()
    try:
        with pytest.raises(DamagedError):
            unpickle(io.BytesIO(pickled), "a pickle", max_items=1000)
        assert tracemalloc.get_traced_memory()[1] < 5 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("protocol", range(6))
def test_a_damaged_pickle_gives_only_our_errors(protocol):
    value = [arrays(), "é" * 200, 2**70, Colour.RED, Keyed(a=Listed([1])), Outer.Inner(), np.float32(1), {1}, b"a"]
    whole = pickle.dumps(value, protocol)
    assert unpickle(io.BytesIO(whole), "a pickle")[1:3] == value[1:3]
    generator = random.Random(0)
    refused = 0
    for at in generator.sample(range(len(whole)), 400):
        try:
            unpickle(io.BytesIO(whole[:at] + generator.randbytes(1) + whole[at + 1 :]), "a pickle")
        except DamagedError:
            refused += 1
    assert refused
