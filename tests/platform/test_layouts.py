import numpy as np
import pytest

import hyperpar as hp
from hyperpar.layout import Box, MeshLayout
from hyperpar.layout.entries import make_entry
from hyperpar.layout.files import entry_boxes
from tests.support.world import errors_on, run_world


def test_names_are_paths_and_dtypes_canonical():
    layout = hp.get_current_layout({"layers": [{"w": np.zeros((2, 3), "f4")}, {"w": np.zeros((), "i8")}]})
    found = {name: (entry["type"], entry["full_shape"]) for name, entry in layout["0"].items()}
    assert found == {"layers.0.w": ("float32", [2, 3]), "layers.1.w": ("int64", [])}


def test_gathering_equals_combining_each_ranks_file(tmp_path):
    def work(rank):
        model = {"w": hp.Sharded(np.zeros([2, 2, 1, 0][rank]), (5,), ([0, 2, 4, 5][rank],))}
        hp.save_layout(hp.get_current_layout(model), tmp_path / f"{rank}.layout")
        return hp.get_global_layout(model)

    gathered = run_world(4, work)
    assert gathered == [hp.combine_layout(tmp_path)] * 4
    held = [entry_boxes(gathered[0][str(rank)]["w"], rank) for rank in range(4)]
    assert held == [(Box((0,), (2,)),), (Box((2,), (2,)),), (Box((4,), (1,)),), ()]
    (tmp_path / "3.layout").unlink()
    with pytest.raises(ValueError, match="missing rank 3"):
        hp.combine_layout(tmp_path)


def test_a_mesh_is_written_in_the_shared_notation():
    mesh = MeshLayout((2, 1, 2), ((0, 2), (), (1,)), ("a", "b", "c"), (0, 1, 2, 3))
    entry = make_entry("int8", (8, 4, 3), mesh.boxes((8, 4, 3), 1), mesh, 4)
    assert entry["tensor_map"] == [[0, 2], -1, 1]
    assert entry.pop("boxes") == [{"offset": [4, 0, 0], "size": [2, 4, 3]}]
    assert entry_boxes(entry, 1) == (Box((4, 0, 0), (2, 4, 3)),)


def test_a_duplicate_name_on_one_rank_raises_on_all():
    def work(rank):
        hp.get_global_layout({"a.b": np.zeros(1), "a": {"b" if rank == 1 else "c": np.zeros(1)}})

    assert errors_on(3, work) == ["on rank 1: two parameters are both called 'a.b'; rename one"] * 3


def test_the_launchers_rank_counts_before_init(monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert list(hp.get_current_layout({"w": np.zeros(1)})) == ["2"]
    with pytest.raises(hp.HyperparError, match="has not joined"):
        hp.get_global_layout({"w": np.zeros(1)})
