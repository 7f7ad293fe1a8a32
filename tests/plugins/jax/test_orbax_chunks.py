"""Orbax's chunks are each fetched once, however the reads cut them, and whether or not they can be streamed."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import hyperpar as hp
from hyperpar.checkpoint.rules import Cast, Stack, Transpose
from hyperpar.formats.orbax import chunks, decoding
from hyperpar.storage import open_storage

NOISE = np.random.default_rng(0).standard_normal((2, 64, 4, 96), np.float32)
SAVED = {"whole": NOISE[0], "cut": NOISE[1]}


def sharded(array, *axes):
    return jax.device_put(array, NamedSharding(Mesh(np.array(jax.devices()[:4]), ("x",)), PartitionSpec(*axes)))


@pytest.fixture(params=["streamed", "whole"])
def _decoder(request, monkeypatch):
    if request.param == "whole":
        monkeypatch.setattr(decoding, "_zstd", lambda: None)
    elif decoding._zstd() is None:
        pytest.skip("needs backports.zstd")


@pytest.fixture(
    scope="module",
    params=[{}, {"use_zarr3": True}, {"use_ocdbt": False, "use_zarr3": True}, {"use_compression": False}],
    ids=str,
)
def path(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("chunks") / "o"
    state = {"whole": SAVED["whole"], "cut": sharded(SAVED["cut"], None, None, "x")}
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**request.param)).save(path, state)
    return path


def by_columns(storage, _):
    return hp.load(storage, {name: sharded(0 * array, None, "x") for name, array in SAVED.items()})


def by_rows_with_a_cast(storage, _):
    loaded = hp.load(storage, {name: np.zeros(array.shape) for name, array in SAVED.items()}, rules=[Cast("*")])
    return {name: array.astype(np.float32) for name, array in loaded.items()}


def as_layers(storage, _):
    """As MaxText stacks its layers, along the second dim."""
    layers = {f"l{index}": {name: np.zeros((64, 96), np.float32) for name in SAVED} for index in range(4)}
    hp.load(storage, layers, rules=[Stack(f"l{{i}}.{name}", name, dim=1) for name in SAVED])
    return {name: np.stack([layer[name] for layer in layers.values()], 1) for name in SAVED}


def converted(storage, scratch):
    hp.convert(storage, scratch / "hf", to="hf", rules=[Transpose("whole", (2, 1, 0))])
    return {"whole": hp.read(scratch / "hf")["whole"].T, "cut": hp.read(scratch / "hf")["cut"]}


@pytest.mark.usefixtures("_decoder")
@pytest.mark.parametrize("held_bytes", [0, 1 << 30], ids=["in a file", "in memory"])
def test_each_byte_is_fetched_once(path, tmp_path, monkeypatch, held_bytes):
    monkeypatch.setattr(chunks, "MAX_HELD_BYTES", held_bytes)
    monkeypatch.setattr(chunks, "LARGE_CHUNK_BYTES", 1000)
    monkeypatch.setattr(decoding, "PIECE_BYTES", 5000)
    monkeypatch.setattr("hyperpar.formats.tiles.SLAB_BYTES", 20_000)
    monkeypatch.setattr("hyperpar.checkpoint.loading.filling.SLAB_ELEMENTS", 5000)
    stored_bytes = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    for read in (by_columns, by_rows_with_a_cast, as_layers, converted):
        storage = open_storage(path)
        loaded = read(storage, tmp_path)
        assert all(np.array_equal(loaded[name], array) for name, array in SAVED.items()), read
        assert stored_bytes * 0.9 < storage.traffic.totals().bytes_read <= stored_bytes, read


@pytest.mark.usefixtures("_decoder")
@pytest.mark.parametrize("zarr3", [False, True])
def test_every_dtype(tmp_path, zarr3):
    names = ["bool", "int4", "int8", "uint16", "bfloat16", "float16", "float8_e4m3fn", "float4_e2m1fn", "complex64"]
    saved = {name: jnp.asarray(np.array([-2, 0, 1, 3]).astype(jnp.dtype(name))) for name in names}
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_zarr3=zarr3)).save(tmp_path / "o", saved)
    loaded = hp.load(tmp_path / "o", {name: np.zeros(4, jnp.dtype(name)) for name in names})
    assert {name: loaded[name].tolist() for name in names} == {name: saved[name].tolist() for name in names}


@pytest.mark.usefixtures("_decoder")
@pytest.mark.parametrize("zarr3", [False, True])
@pytest.mark.parametrize("damage", [lambda data: data[:-30], lambda data: b"", lambda data: bytes(len(data))])
def test_a_damaged_chunk_is_an_error(tmp_path, zarr3, damage):
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=zarr3)
    ocp.Checkpointer(handler).save(tmp_path / "o", {"w": NOISE[0, 0, 0]})
    chunk = tmp_path / "o/w" / ("c/0" if zarr3 else "0")
    chunk.write_bytes(damage(chunk.read_bytes()))
    with pytest.raises(hp.HyperparError, match="tensor 'w' is damaged"):
        hp.read(tmp_path / "o")["w"]


@pytest.mark.usefixtures("_decoder")
def test_a_chunk_that_claims_an_impossible_size_is_refused(tmp_path):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(tmp_path / "o", {"w": np.ones(3)})
    file = tmp_path / "o/w/.zarray"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"chunks": [1 << 40]}))
    with pytest.raises(hp.HyperparError, match="cannot hold a chunk"):
        hp.read(tmp_path / "o")["w"]


def test_chunks_too_large_to_decode_whole_are_warned_of(tmp_path, monkeypatch):
    ocp.PyTreeCheckpointer().save(tmp_path / "o", {"w": NOISE})
    monkeypatch.setattr("hyperpar.formats.orbax.reader._MAX_WHOLE_BYTES", 1000)
    monkeypatch.setattr(decoding, "_zstd", lambda: None)
    (note,) = hp.convert(tmp_path / "o", tmp_path / "own").notes
    assert "install backports.zstd" in note


def test_a_missing_process_file_is_named_before_anything_is_loaded(tmp_path):
    ocp.PyTreeCheckpointer().save(tmp_path / "o", {"a": np.ones(1), "w": NOISE})
    data = max((tmp_path / "o/ocdbt.process_0/d").iterdir(), key=lambda file: file.stat().st_size)
    data.unlink()
    state = {"a": np.zeros(1), "w": NOISE.copy()}
    with pytest.raises(hp.HyperparError, match=f"ocdbt.process_0/d/{data.name} is missing"):
        hp.load(tmp_path / "o", state)
    assert state["a"] == 0


@pytest.mark.usefixtures("_decoder")
@pytest.mark.parametrize(
    "metadata", [{"compressor": {"id": "zstd"}}, {"compressor": {"id": "gzip"}}, {"compressor": None, "order": "F"}]
)
def test_a_deep_index_and_ragged_and_missing_chunks(tmp_path, metadata):
    """Large jobs have an index of several levels. Older releases had other codecs, and left out chunks of zeros."""
    array = NOISE[0, :, 0].copy()
    array[:10] = 0
    database = {"driver": "ocdbt", "base": f"file://{tmp_path}", "path": "a b:w/"}
    database["config"] = {"max_decoded_node_bytes": 400, "max_inline_value_bytes": 100}
    spec = {"driver": "zarr", "kvstore": database, "metadata": {"chunks": [10, 20], **metadata}}
    tensorstore.open(spec, create=True, dtype=array.dtype, shape=array.shape).result().write(array).result()
    leaf = {"key_metadata": [{"key": "a b:w"}], "value_metadata": {"value_type": "np.ndarray"}}
    (tmp_path / "_METADATA").write_text(json.dumps({"tree_metadata": {"w": leaf}}))
    assert np.array_equal(hp.read(tmp_path)["a b:w"], array)


def test_a_temporary_directory_without_room(path, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "MAX_HELD_BYTES", 0)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with pytest.raises(hp.HyperparError, match="Set TMPDIR"):
        as_layers(path, None)
    (tmp_path / "absent").mkdir()
    assert np.array_equal(as_layers(path, None)["cut"], SAVED["cut"])
