"""hyper-parallel's distributed checkpoints, written as its source does. `tests/tools` tests the real one."""

import pickle
import sys
from types import ModuleType

import numpy as np
import pytest

import hyperpar as hp
from hyperpar.errors import DamagedError
from tests.support.runs import command
from tests.support.their_runs import check_left_untouched

save_file = pytest.importorskip("safetensors.numpy").save_file

WHOLE = np.arange(24, dtype=np.float32).reshape(6, 4)
OLD = "hyper_parallel.core.checkpoint"
NEW = "hyper_parallel.core.distributed_checkpoint"


class Writer:
    def __init__(self, monkeypatch, package):
        self.module = ModuleType(package)
        self.package = package
        for name in ("hyper_parallel", package):
            monkeypatch.setitem(sys.modules, name, self.module)

    def record(self, class_name, **attributes):
        if not hasattr(self.module, class_name):
            setattr(self.module, class_name, type(class_name, (), {"__module__": self.package}))
        record = getattr(self.module, class_name)()
        vars(record).update(attributes)
        return record

    def write(self, folder, dtype="torch.float32", own_metadata=None):
        """Each of two ranks has two runs of rows. `own_metadata` is the name of a rank's, without collectives."""
        folder.mkdir(parents=True)
        for ranks in ([0], [1]) if own_metadata else ([0, 1],):
            places = {}
            chunks = [chunk for rank in ranks for chunk in self.write_rank(folder, rank, places)]
            properties = self.record("TensorProperties", dtype=dtype)
            entries = {
                "model.w": self.record("TensorStorageMetadata", properties=properties, size=WHOLE.shape, chunks=chunks),
                "progress.epoch": self.record("BytesStorageMetadata"),
            }
            paths = {name: tuple(name.split(".")) for name in entries}
            metadata = self.record("Metadata", state_dict_metadata=entries, planner_data=paths, storage_data=places)
            (folder / (own_metadata or ".metadata").format(ranks[0])).write_bytes(pickle.dumps(metadata))
        return folder

    def write_rank(self, folder, rank, places):
        tensors = {}
        for number, (start, stop) in enumerate([(0, 2), (4, 5)] if rank == 0 else [(2, 4), (5, 6)]):
            key = f"model.w.__dcp_chunk_{number}"
            tensors[key] = WHOLE[start:stop]
            place = self.record("StorageInfo", relative_path=f"_rank{rank}_.safetensors", length=-1, tensor_key=key)
            places[self.record("MetadataIndex", fqn="model.w", offset=(start, 0))] = place
            yield self.record("ChunkStorageMetadata", offsets=(start, 0), sizes=(stop - start, 4))
        save_file(tensors, folder / f"_rank{rank}_.safetensors")
        payload = pickle.dumps(7)
        (folder / f"_rank{rank}_.bytes").write_bytes(b"pad" + payload)
        place = self.record("StorageInfo", relative_path=f"_rank{rank}_.bytes", offset=3, length=len(payload))
        places[self.record("MetadataIndex", fqn="progress.epoch", offset=())] = place


def blank():
    return {"model": {"w": np.zeros_like(WHOLE)}, "progress": {"epoch": 0}}


@pytest.mark.parametrize(
    ("package", "options"),
    [
        (OLD, {}),
        (NEW, {}),
        (NEW, {"dtype": "Float32"}),
        (OLD, {"own_metadata": ".rank{}_metadata"}),
        (NEW, {"own_metadata": "{}.metadata"}),
    ],
)
def test_tensors_and_values_are_read(tmp_path, monkeypatch, package, options):
    state = hp.load(Writer(monkeypatch, package).write(tmp_path / "c", **options), blank())
    assert np.array_equal(state["model"]["w"], WHOLE)
    assert state["progress"] == {"epoch": 7}


def test_its_trainers_run_continues(tmp_path, monkeypatch):
    writer = Writer(monkeypatch, NEW)
    (writer.write(tmp_path / "global_step_5") / "extra_state").mkdir()
    (writer.write(tmp_path / "global_step_9") / ".metadata").unlink()
    assert "extra_state is not read" in command("verify", tmp_path / "global_step_5").output
    check_left_untouched(tmp_path, blank(), 5)


@pytest.mark.parametrize("lost", ["_rank1_.safetensors", "_rank1_.bytes", ".metadata"])
def test_a_missing_file_is_named(tmp_path, monkeypatch, lost):
    folder = Writer(monkeypatch, NEW).write(tmp_path / "c")
    (folder / lost).unlink()
    with pytest.raises(DamagedError, match=lost):
        hp.load(folder, blank())


def test_one_ranks_file_opens_with_a_note(tmp_path, monkeypatch):
    folder = Writer(monkeypatch, NEW).write(tmp_path / "c")
    assert "one rank's slice" in " ".join(command("inspect", folder / "_rank0_.safetensors").output.split())
    for name in "_rank1_.safetensors", ".metadata":
        (folder / name).unlink()
    assert "one rank's slice" in " ".join(command("inspect", folder).output.split())
