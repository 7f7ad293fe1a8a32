"""Files that MindSpore writes are read, and MindSpore opens what hyperpar exports."""

import mindspore as ms
import numpy as np
import pytest
from mindspore.train import serialization

import hyperpar as hp
from hyperpar.checkpoint.rules import Rename

ARRAYS = {"w": np.arange(1200, dtype="float32").reshape(30, 40), "n": np.array(3), "b": np.array([True, False])}


def save(path, arrays=ARRAYS, **options):
    ms.save_checkpoint(
        [{"name": name, "data": ms.Tensor(array)} for name, array in arrays.items()], str(path), **options
    )


def lists(arrays):
    return {name: np.asarray(array).tolist() for name, array in arrays.items()}


def test_a_ckpt_with_sliced_tensors_is_read_and_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "SLICE_SIZE", 1)
    save(path := tmp_path / "m.ckpt", crc_check=True, append_dict={"note": "é", "epoch": 2})
    assert lists(hp.read(path)) == lists(ARRAYS) | {"note": "é", "epoch": 2}
    whole = path.read_bytes()
    for damaged, cause in ((whole[:99] + b"\x55" + whole[100:], "CRC"), (whole[:3000], "truncated")):
        (tmp_path / "damaged").write_bytes(damaged)
        with pytest.raises(hp.HyperparError, match=cause):
            dict(hp.read(tmp_path / "damaged"))


@pytest.mark.parametrize("mode", ["AES-GCM", "AES-CBC", "SM4-CBC"])
def test_encryption_is_named(tmp_path, mode):
    save(tmp_path / "m.ckpt", enc_key=b"0123456789abcdef", enc_mode=mode)
    with pytest.raises(hp.HyperparError, match="encrypted"):
        hp.read(tmp_path / "m.ckpt")


def test_mindspore_opens_an_export(tmp_path, monkeypatch):
    monkeypatch.setattr("hyperpar.formats.tiles.SLAB_BYTES", 1000)
    half = ms.Tensor([1.5, 2.5], ms.bfloat16)
    hp.save(tmp_path / "own", ARRAYS | {"half": half, "step": 4, "note": "é", "pair": (1, 2)})
    assert hp.convert(tmp_path / "own", tmp_path / "m.ckpt", to="mindspore").left_out == ["pair"]
    loaded = ms.load_checkpoint(str(tmp_path / "m.ckpt"), crc_check=True)
    assert (loaded.pop("note"), loaded.pop("half").get_bytes()) == ("é", half.get_bytes())
    assert lists({name: tensor.asnumpy() for name, tensor in loaded.items()}) == lists(ARRAYS) | {"step": 4}


@pytest.mark.parametrize("suffix", ["ckpt", "safetensors"])
def test_ranks_files_are_joined_by_their_layouts(tmp_path, suffix):
    entry = {"type": "Float32", "full_shape": [30, 40], "device_matrix": [2, 2], "tensor_map": [-1, 0]}
    for rank in range(4):
        (tmp_path / f"rank_{rank}").mkdir()
        part = ARRAYS | {"w": np.split(ARRAYS["w"], 2, axis=1)[rank % 2].copy()}
        save(tmp_path / f"rank_{rank}" / f"net-3_100.{suffix}", part, format=suffix)
        hp.save_layout({rank: {"w": entry | {"rank_list": [0, 1, 2, 3]}}}, tmp_path / f"{rank}.layout")
    assert lists(hp.read(tmp_path)) == lists(ARRAYS)


def test_adam_resumes_from_a_training_cells_ckpt(tmp_path):
    def build():
        model = ms.nn.Dense(3, 2)
        return {"model": model, "optimizer": ms.nn.Adam(model.trainable_params(), 0.1)}

    def update(state, scale):
        state["optimizer"](tuple(weight * scale + 1.0 for weight in state["optimizer"].parameters))
        return state["model"].weight.asnumpy().copy()

    original = build()
    update(original, 5.0)
    ms.ops.assign(original["optimizer"].learning_rate, ms.Tensor(0.01, ms.float32))
    ms.save_checkpoint(ms.nn.TrainOneStepCell(*original.values()), str(tmp_path / "m.ckpt"))
    resumed = hp.load(tmp_path / "m.ckpt", build(), rules=[Rename("^model", "")])
    np.testing.assert_array_equal(update(resumed, -9.0), update(original, -9.0))
