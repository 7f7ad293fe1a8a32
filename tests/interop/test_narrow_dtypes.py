"""Dtypes of four bits and fewer: exact in hyperpar's own format, and right or refused everywhere else."""

import jax.numpy as jnp
import mindspore as ms
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.torch
import torch

import hyperpar as hp
from hyperpar import dtypes
from hyperpar.checkpoint.compare import compare
from hyperpar.formats.native.reader import NativeReader
from hyperpar.rules import Cast
from hyperpar.rules.casting import cast
from hyperpar.storage import open_storage
from hyperpar.testing.tensors import random_values

NARROW = [name for name, info in dtypes.DTYPES.items() if info.feature]
HELD_BY_FORMAT = {
    "hf": {"float4_e2m1fn_x2"},
    "dcp": {"float4_e2m1fn_x2"},
    "mindspore": {"qint4x2"},
    "orbax": {"int4", "int2", "float4_e2m1fn", "float8_e3m4", "float8_e4m3b11fnuz"},
}
BYTES = np.arange(0, 256, 17, dtype="uint8").reshape(2, 8)


def same(found, expected):
    found, expected = np.asarray(found), np.asarray(expected)
    return (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


@pytest.mark.parametrize("dtype", NARROW)
def test_read_per_rank_and_runs_keep_the_dtype(tmp_path, dtype):
    values = np.ones((2, 3), "uint8").view(dtypes.numpy_dtype(dtype))
    with hp.Checkpointer(tmp_path / "run") as checkpoints:
        checkpoints.save(1, {"w": values, "own": hp.PerRank([values])})
        resumed = checkpoints.resume({"w": np.zeros_like(values), "own": hp.PerRank([])}).state
    assert same(resumed["w"], values)
    assert same(resumed["own"].value[0], values)
    hp.save(tmp_path / "one", {"w": values})
    assert same(hp.read(tmp_path / "one")["w"], values)


@pytest.mark.parametrize("format_name", HELD_BY_FORMAT)
def test_an_export_is_exact_or_refused(tmp_path, format_name):
    for dtype in NARROW:
        values, source, export = random_values((2, 4), dtype), tmp_path / dtype, tmp_path / f"{dtype}.ckpt"
        hp.save(source, {"w": values, "other": np.ones(1)})
        if dtype in HELD_BY_FORMAT[format_name]:
            hp.convert(source, export, to=format_name)
            assert same(hp.read(export)["w"], values)
            continue
        with pytest.raises(hp.HyperparError, match=f"{dtype}, as w is") as refusal:
            hp.convert(source, export, to=format_name)
        if dtype in dtypes.PACKED:
            hp.convert(source, export, to=format_name, ignore=["w"])
            assert list(hp.read(export)) == ["other"]
        else:
            hp.convert(source, export, to=format_name, rules=[Cast("w", str(refusal.value).split()[-1])])
            np.testing.assert_array_equal(hp.read(export)["w"], values.astype("float32"))


def test_pytorch_and_its_tools_agree_on_packed_floats(tmp_path):
    tensor = torch.from_numpy(BYTES).view(torch.float4_e2m1fn_x2)
    torch.save({"w": tensor}, tmp_path / "w.pt")
    safetensors.torch.save_file({"w": tensor}, tmp_path / "w.safetensors")
    hp.save(tmp_path / "own", {"w": tensor})
    hp.convert(tmp_path / "own", tmp_path / "hf", to="hf")
    found = [hp.load(tmp_path / name, {"w": torch.empty_like(tensor)}) for name in ("w.pt", "w.safetensors", "own")]
    for loaded in (*found, safetensors.torch.load_file(tmp_path / "hf" / "model.safetensors")):
        assert loaded["w"].dtype == tensor.dtype
        assert same(loaded["w"].view(torch.uint8), BYTES)


def test_mindspore_and_its_files_agree_on_packed_integers(tmp_path):
    def cell(values):
        holder = ms.nn.Cell()
        holder.w = ms.Parameter(ms.Tensor(values.view("int8"), dtype=ms.qint4x2), name="w", requires_grad=False)
        return holder

    hp.save(tmp_path / "own", cell(BYTES))
    ms.save_checkpoint(cell(BYTES), str(tmp_path / "a.ckpt"))
    ms.save_checkpoint(cell(BYTES), str(tmp_path / "a.safetensors"), format="safetensors")
    hp.convert(tmp_path / "own", tmp_path / "export.ckpt", to="mindspore")
    found = [hp.load(tmp_path / name, cell(np.zeros_like(BYTES))).w for name in ("own", "a.ckpt", "a.safetensors")]
    for weight in (*found, ms.load_checkpoint(str(tmp_path / "export.ckpt"))["w"]):
        assert (weight.dtype, weight.shape, weight.get_bytes()) == (ms.qint4x2, BYTES.shape, BYTES.tobytes())
    with pytest.raises(hp.HyperparError, match=r"expects int4.*has qint4x2"):
        hp.load(tmp_path / "own", {"w": jnp.zeros(BYTES.shape, jnp.int4)})


def test_qint4x2_as_a_value_is_not_int4(tmp_path):
    hp.save(tmp_path, {"dtype": ms.qint4x2})
    assert hp.load(tmp_path, {"dtype": ms.int8})["dtype"] == ms.qint4x2
    assert hp.get_platform("mindspore").describe_value(ms.qint4x2) == ("dtype", "qint4x2")


def test_orbax_agrees_on_unpacked_ones(tmp_path):
    tree = {dtype: jnp.asarray(random_values((4, 3), dtype)) for dtype in ("int4", "float4_e2m1fn")}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "theirs", tree)
        checkpointer.wait_until_finished()
        hp.convert(tmp_path / "theirs", tmp_path / "own")
        hp.convert(tmp_path / "own", tmp_path / "export", to="orbax")
        restored = checkpointer.restore(tmp_path / "export", tree)
    for loaded in restored, hp.read(tmp_path / "own"):
        assert all(same(loaded[name], tree[name]) for name in tree)


@pytest.mark.parametrize(
    ("source", "target", "fits", "misfits"),
    [
        ("int8", "int4", [-8, 7], [-9, 8]),
        ("uint64", "int4", [7], [8, 2**64 - 1]),
        ("float32", "uint4", [0, 15], [-1, 16, 0.5, np.nan]),
        ("int4", "uint4", [7], [-1]),
        ("int4", "float4_e2m1fn", [-6, 3], [5, 7]),
        ("bfloat16", "float4_e2m1fn", [-6, 1.5], [7, -100, np.inf, np.nan]),
        ("float4_e2m1fn", "int2", [-2, 1], [2, 0.5]),
    ],
)
def test_a_cast_neither_wraps_nor_saturates(source, target, fits, misfits):
    def converted(number):
        return cast(np.array([number], dtypes.numpy_dtype(source)), source, target, "w").view(
            dtypes.numpy_dtype(target)
        )

    assert [converted(number).astype("float32")[0] for number in fits] == fits
    for number in misfits:
        with pytest.raises(hp.HyperparError, match="does not fit"):
            converted(number)


@pytest.mark.parametrize("dtype", sorted(dtypes.PACKED))
def test_a_packed_dtype_is_never_cast(tmp_path, dtype):
    with pytest.raises(hp.HyperparError, match="holds two values"):
        hp.save(tmp_path, {"w": random_values((2,), dtype)}, rules=[Cast("w", "int8" if "int" in dtype else "float32")])


def test_diff_measures_a_gap_only_between_numbers(tmp_path):
    for name, byte in ("a", 0x01), ("b", 0x0F):
        arrays = {dtype: np.array([byte], "uint8").view(dtypes.numpy_dtype(dtype)) for dtype in ("int4", "qint4x2")}
        hp.save(tmp_path / name, arrays)
    readers = [NativeReader(open_storage(tmp_path / name)) for name in "ab"]
    details = [difference.detail for difference in compare(*readers)]
    assert details == ["1 of 1 elements differ, first at [0], by at most 2", "1 of 1 elements differ, first at [0]"]
