"""Programs that use the ledger plugin, all of which pass on the release. Run one by name, in an empty directory."""

import json
import shutil
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from hyperpar_ledger.storage import MemoryStorage

import hyperpar as hp
from hyperpar import planner
from hyperpar.checkpoint.rules import Cast, Rename, Split, Transpose
from hyperpar.cli import main
from hyperpar.errors import AlreadyExistsError, DamagedError, MismatchError

INPUTS = Path(__file__).parents[1] / "fixtures" / "release_1" / "inputs"
TABLE = np.arange(24, dtype="float32").reshape(6, 4)
STEP = 40


def command(line, status=0):
    result = CliRunner().invoke(main, [*line.split(), "--json"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


def record(value):
    """One rank's `PerRank` value, as format 1 lays it out."""
    header = json.dumps({"values": {"value": value}, "origins": {}, "tensors": {}}).encode()
    return len(header).to_bytes(8, "little") + header


def write_book(cursors=(7,), unread=()):
    """Writes the ledger `book` without hyperpar, as the tool that owns the format would."""
    folder = Path("book")
    folder.mkdir()
    records = [record(cursor) for cursor in cursors]
    pieces = {
        "model.embedding": [TABLE[:4], TABLE[4:]],
        "model.empty": [np.zeros((0, 3), "int16")],
        "cursor": [np.frombuffer(b"".join(records), "uint8")],
    }
    tensors = {}
    for name, arrays in pieces.items():
        slabs = []
        row = 0
        for array in arrays:
            file = f"{name}.{row}.slab"
            (folder / file).write_bytes(array.tobytes())
            offset = [row] + [0] * (array.ndim - 1)
            slabs.append({"offset": offset, "size": array.shape, "file": file, "crc": zlib.crc32(array.tobytes())})
            row += len(array)
        whole = np.concatenate(arrays)
        tensors[name] = {"shape": whole.shape, "dtype": whole.dtype.name, "slabs": slabs}
    index = {
        "tensors": tensors,
        "ties": {"model.head": "model.embedding"},
        "values": {"epoch": 3, "title": "naïve"},
        "per_rank": {"cursor": [len(data) for data in records]},
        "step": STEP,
        "unread": unread,
    }
    (folder / "ledger.json").write_text(json.dumps(index))


def fresh_state():
    model = {"embedding": np.zeros_like(TABLE), "head": np.zeros_like(TABLE), "empty": np.zeros((0, 3), "int16")}
    return {"model": model, "epoch": 0, "title": "", "cursor": hp.PerRank(0)}


def assert_is_the_book(state):
    assert_same(state["model"]["embedding"], TABLE)
    assert_same(state["model"]["head"], TABLE)
    assert (state["epoch"], state["title"], state["cursor"].value) == (3, "naïve", 7)


def load():
    write_book()
    reports = []
    assert_is_the_book(hp.load("book", fresh_state(), on_report=reports.append))
    assert {"model.embedding", "model.head", "epoch"} <= set(reports[0].exact)
    assert (reports[0].missing, reports[0].unused) == ((), ())

    # The program may tie them too.
    state = fresh_state()
    state["model"]["head"] = state["model"]["embedding"]
    assert_is_the_book(hp.load("book", state))

    with pytest.raises(MismatchError, match=r"model\.embedding"):
        hp.load("book", {"model": {"embedding": np.zeros(3, "float32")}}, strict=False)


def start_a_run():
    write_book()
    with hp.Checkpointer("run") as checkpoints:
        resumed = checkpoints.resume(fresh_state(), start=hp.StartingPoint("book", everything=True))
        assert resumed.step == STEP
        assert_is_the_book(resumed.state)
        weights_only = checkpoints.resume(fresh_state(), start="book")
    assert (weights_only.step, weights_only.state["epoch"]) == (None, 0)
    assert_same(weights_only.state["model"]["head"], TABLE)


def read():
    write_book(cursors=(7, 800))
    stored = hp.read("book")
    assert set(stored) == {"model.embedding", "model.head", "model.empty", "cursor", "epoch", "title"}
    assert_same(stored["model.head"], TABLE)
    assert_same(stored["model.empty"], np.zeros((0, 3), "int16"))
    assert (stored["cursor"], stored["epoch"]) == ([7, 800], 3)


def load_with_rules():
    write_book()
    state = {"net": {"kernel": np.zeros((4, 6), "float64"), "head": np.zeros_like(TABLE)}, "place": hp.PerRank(0)}
    rules = [
        Transpose("kernel"),
        Cast("kernel"),
        Rename("kernel", "embedding"),
        Rename("net", "model"),
        Rename("place", "cursor"),
    ]
    reports = []
    state = hp.load("book", state, rules=rules, ignore=["epoch", "title", "model.empty"], on_report=reports.append)
    assert_same(state["net"]["kernel"], TABLE.T.astype("float64"))
    assert_same(state["net"]["head"], TABLE)
    assert state["place"].value == 7
    assert reports[0].renamed["net.kernel"] == ("model.embedding",)
    assert reports[0].cast == {"net.kernel": ("float32", "float64")}


def convert_from():
    write_book(unread=["the appendix"])
    conversion = hp.convert("book", "native")
    assert (conversion.source_format, conversion.left_out) == ("ledger", [])
    assert any("the appendix" in note for note in conversion.notes)
    assert_is_the_book(hp.load("native", fresh_state()))
    assert command("inspect native")["tensors"]["model.head"]["tied_to"] == "model.embedding"
    with hp.Checkpointer("run") as checkpoints:
        assert checkpoints.resume(fresh_state(), start=hp.StartingPoint("native", everything=True)).step == STEP

    hp.convert("book", "exported", to="hf", select="model", rules=[Split("embedding", ["top", "bottom"])])
    exported = hp.read("exported")
    assert_same(exported["top"], TABLE[:3])
    assert_same(exported["bottom"], TABLE[3:])


def convert_to():
    model = {"embedding": TABLE, "head": TABLE, "scale": np.array(2, "int64"), "empty": np.zeros((0, 3), "int16")}
    with hp.Checkpointer("run") as checkpoints:
        checkpoints.save(STEP, {"model": model, "epoch": 3, "raw": b"\0", "cursor": hp.PerRank(7)})
    conversion = hp.convert("run", "book", to="ledger", shard_bytes=32, rules=[Rename("model", "net")])
    assert sorted(conversion.left_out) == ["cursor", "raw"]
    index = json.loads(Path("book/ledger.json").read_text())
    assert (index["ties"], index["values"], index["step"]) == ({"net.head": "net.embedding"}, {"epoch": 3}, STEP)
    assert set(index["tensors"]) == {"net.embedding", "net.scale", "net.empty"}
    slabs = index["tensors"]["net.embedding"]["slabs"]
    assert [Path("book", slab["file"]).read_bytes() for slab in slabs] == [
        rows.tobytes() for rows in np.split(TABLE, 3)
    ]

    assert command("convert book weights.page --to page --select net")["source_format"] == "ledger"
    assert Path("weights.page").is_file()
    loaded = hp.load("weights.page", {name: np.zeros_like(array) for name, array in model.items()})
    for name, array in model.items():
        assert_same(loaded[name], array)


def inspect():
    write_book(cursors=(7, 8))
    described = command("inspect book --boxes")
    assert (described["format"], described["bookkeeper"]) == ("ledger", "ledger 1.0")
    assert described["values"] == {"epoch": 3, "title": "naïve"}
    assert described["tensors"]["model.head"]["tied_to"] == "model.embedding"
    assert described["tensors"]["cursor"]["per_rank"] == 2
    assert described["tensors"]["model.embedding"]["boxes"] == [
        {"offset": [0, 0], "size": [4, 4], "file": "model.embedding.0.slab", "rank": 0},
        {"offset": [4, 0], "size": [2, 4], "file": "model.embedding.4.slab", "rank": 0},
    ]
    assert "tied to model.embedding" in CliRunner().invoke(main, ["inspect", "book"]).stdout


def verify():
    write_book(unread=["the appendix"])
    verdict = command("verify book")
    assert verdict["ok"]
    assert "the index has no checksum" in verdict["unchecked"]
    assert "the appendix" in verdict["unchecked"]

    slab = Path("book/model.embedding.4.slab")
    slab.write_bytes(bytes(32))
    (problem,) = command("verify book", status=1)["problems"]
    assert "model.embedding.4.slab fails its CRC" in problem
    with pytest.raises(DamagedError, match="fails its CRC"):
        hp.load("book", fresh_state())

    slab.unlink()
    with pytest.raises(DamagedError, match="the ledger has lost"):
        hp.load("book", fresh_state())
    with pytest.raises(DamagedError, match="the ledger has lost"):
        hp.convert("book", "native")
    assert not Path("native").exists()


def diff():
    write_book()
    hp.convert("book", "native")
    assert command("diff book native")["identical"]
    state = hp.load("book", fresh_state())
    state["model"]["head"][5, 1] += 1
    state["epoch"] += 1
    hp.save("changed", state)
    differences = command("diff changed book", status=1)["differences"]
    kinds = {difference["name"]: difference["kind"] for difference in differences}
    assert (kinds["model.head"], kinds["epoch"]) == ("value", "value")
    assert not kinds.keys() & {"model.embedding", "title"}


def parse():
    shutil.copy(INPUTS / "config.json", ".")
    Path("cake.toml").write_text('[recipe]\nbase = "config.json"\nlayers = 2\nsequence = 64\n')
    config = planner.read_config("cake.toml", launch_flags=["--slices", "2"], overrides={"recipe.layers": 3})
    assert (config.format, len(config.model.main.layers)) == ("recipe", 3)
    assert config.settings.items() >= {"seq_len": 64, "global_batch": 16, "tp": 2}.items()
    assert config.defaulted == {"recipe.batch": 16}
    assert "the oven is not modelled" in config.notes
    assert [module["name"] for module in command("describe cake.toml")["modules"]] == ["cake"]
    estimate = command("estimate cake.toml --hardware H100-80GB --devices 2")
    assert (estimate["seq_len"], estimate["global_batch"], estimate["fits"]) == (64, 16, True)


def use_own_storage():
    write_book()
    state = hp.load("book", fresh_state())
    for remote in (False, True):
        files = {}
        root = MemoryStorage("vault", files, remote)
        hp.save(root.child("one"), state)
        with pytest.raises(AlreadyExistsError):
            hp.save(root.child("one"), state)
        hp.save_async(root.child("one"), state, overwrite=True).result()
        assert_is_the_book(hp.load(root.child("one"), fresh_state()))
        assert_same(hp.read(root.child("one"))["model.head"], TABLE)

        with hp.Checkpointer(root.child("run"), keep=1) as checkpoints:
            checkpoints.save(1, fresh_state())
            checkpoints.save(2, state)
        with hp.Checkpointer(root.child("run")) as checkpoints:
            resumed = checkpoints.resume(fresh_state())
        assert resumed.step == 2
        assert_is_the_book(resumed.state)
        assert len([path for path in files if path.startswith("vault/run/") and path.endswith(".safetensors")]) == 1
        assert not Path("vault").exists()


def load_on_two_ranks():
    """Each rank runs this, joined by the toy backend."""
    platform = hp.init("toy", timeout=60)
    rank = platform.get_rank()
    if rank == 0:
        write_book(cursors=(7, 800))
    platform.barrier()
    state = fresh_state()
    state["model"]["head"] = hp.Sharded(np.zeros((6, 2), "float32"), TABLE.shape, (0, 2 * rank))
    state = hp.load("book", state)
    assert_same(state["model"]["head"].local, TABLE[:, 2 * rank : 2 * rank + 2])
    print(state["cursor"].value)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
