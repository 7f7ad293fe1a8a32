"""Files that `flax.serialization` writes."""

import json

import jax
import jax.numpy as jnp
import msgpack
import numpy as np
import pytest
from flax import serialization
from flax.core import FrozenDict

import hyperpar as hp
from hyperpar.checkpoint.locate import open_checkpoint
from hyperpar.storage import open_storage

NOISE = np.random.default_rng(0).standard_normal((37, 5, 301), np.float32)


def state(seed):
    return {
        "params": FrozenDict({"layers": [{"w": NOISE * seed}], "scale": jnp.full(3, seed, jnp.bfloat16)}),
        "spectrum": np.full(2, seed * 1j, np.complex64),
        "empty": np.zeros((0, 2)),
        "count": jnp.asarray(seed),
        "numbers": {"int": -70_000 * seed, "big": seed << 63, "float": seed / 3, "complex": seed + 2j},
        "scalar": np.float32(seed),
        "sizes": (seed, 2 * seed),
        "flag": bool(seed),
        "name": "é" * 40 * seed,
        "bytes": b"\0" * seed,
        "nothing": None,
    }


def same(first, second):
    return jax.tree.all(jax.tree.map(np.array_equal, first, second))


@pytest.mark.parametrize("chunk_bytes", [serialization.MAX_CHUNK_SIZE, 50_001], ids=["whole", "chunked"])
def test_every_kind_of_leaf(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", chunk_bytes)
    data = serialization.to_bytes(state(1))
    (tmp_path / "state").write_bytes(data)
    loaded = hp.load(tmp_path / "state", state(0))
    assert same(loaded, serialization.from_bytes(state(0), data))
    assert (loaded["sizes"], loaded["numbers"]["complex"]) == ((1, 2), 1 + 2j)
    hp.convert(tmp_path / "state", tmp_path / "own")
    assert same(hp.load(tmp_path / "own", state(0)), state(1))


def test_arrays_are_fetched_once_and_only_when_asked_for(tmp_path):
    (tmp_path / "flax_model.msgpack").write_bytes(serialization.to_bytes({"a": NOISE, "b": -NOISE}))
    storage = open_storage(tmp_path)
    contents = hp.read(storage)
    assert storage.traffic.totals().bytes_read < 3000
    assert np.array_equal(contents["a"], -contents["b"])
    assert storage.traffic.totals().bytes_read == (tmp_path / "flax_model.msgpack").stat().st_size


def test_a_models_shards(tmp_path):
    files = {"a": "flax_model-00001-of-00002.msgpack", "b": "flax_model-00002-of-00002.msgpack"}
    for name, file in files.items():
        (tmp_path / file).write_bytes(serialization.to_bytes({"h": {name: np.ones(2)}}))
    weight_map = {f"h/{name}": file for name, file in files.items()}
    (tmp_path / "flax_model.msgpack.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (tmp_path / "opt_state.msgpack").write_bytes(b"\x80")
    assert list(hp.read(tmp_path)) == ["h.a", "h.b"]
    assert open_checkpoint(tmp_path).metadata.caveats == ["opt_state.msgpack is not read"]
    assert "one shard of a model" in open_checkpoint(tmp_path / files["a"]).metadata.notes[0]
    (tmp_path / files["b"]).unlink()
    with pytest.raises(hp.HyperparError, match=f"{files['b']} is missing"):
        hp.read(tmp_path)


def test_what_is_no_array_of_numbers_is_listed(tmp_path):
    tree = {"w": np.ones(1), "text": np.array(["a"]), "other": msgpack.ExtType(9, b"x"), "far": "//GDAPlaceholder:far"}
    (tmp_path / "file").write_bytes(serialization.msgpack_serialize(tree, in_place=True))
    metadata = open_checkpoint(tmp_path / "file").metadata
    assert metadata.names == ("w",)
    assert [part.split()[0] for part in metadata.unread] == ["text", "other", "far"]


def test_no_damage_ends_in_a_bare_exception(tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 8)
    data = serialization.to_bytes({"w": np.ones((2, 2), np.float32), "z": 1j, "s": np.int8(1), "t": ["a", 1.0]})
    file = tmp_path / "damaged.msgpack"
    for position in range(len(data)):
        file.write_bytes(data[:position])
        with pytest.raises(hp.HyperparError):
            hp.read(file)
        for byte in (0x00, 0x91, 0xC1, 0xDD, 0xFF):
            file.write_bytes(data[:position] + bytes([byte]) + data[position + 1 :])
            try:
                dict(hp.read(file))
            except hp.HyperparError:
                continue


@pytest.mark.parametrize("value", [b"\x91" * 100, b"\xdd\xff\xff\xff\xff"], ids=["deep", "long"])
def test_input_past_a_limit_is_refused(tmp_path, value):
    (tmp_path / "file").write_bytes(b"\x81\xa1a" + value)
    with pytest.raises(hp.HyperparError, match="which is the limit"):
        hp.read(tmp_path / "file")
