"""Each byte of another tool's file is fetched once, and its CRCs are still checked."""

import random
import resource
import zlib
from collections import Counter

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from click.testing import CliRunner

import hyperpar as hp
from hyperpar.checkpoint.naming import CosmosNaming
from hyperpar.checkpoint.rules import Transpose
from hyperpar.cli import main
from hyperpar.formats.crcs import Crc
from hyperpar.formats.files import Files
from hyperpar.formats.mindspore.protobuf import CRC_BYTES, CRC_MARK, value_header
from hyperpar.formats.pytorch.reading import open_torch_file
from hyperpar.formats.reader import read_box, read_tensor
from hyperpar.formats.single_pass import SinglePass
from hyperpar.layout import Box
from hyperpar.storage import open_storage
from hyperpar.storage.local import LocalFile

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

FLAT = torch.arange(3 << 19, dtype=torch.float32)
TENSORS = {"step": FLAT[:1].view(()), "small": FLAT[1:5], "wide": FLAT[8 : 8 + (1 << 20)].view(256, -1)}
TENSORS |= {"turned": FLAT[-(1 << 18) :].view(512, 512).T}
COPIES = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in TENSORS.items()}


def save_ckpt(path, has_crc):
    """The large tensor is in two Values, as MindSpore cuts one of over 512 MiB."""
    data = value_header("text", (1,), "str", 4) + "a".encode("utf-32-le")
    for name, tensor in COPIES.items():
        whole = tensor.numpy().tobytes()
        for part in (whole[:1000], whole[1000:]) if name == "wide" else (whole,):
            data += value_header(name, tensor.shape, "Float32", len(part)) + part
    path.write_bytes(data + (CRC_MARK + zlib.crc32(data).to_bytes(CRC_BYTES, "big") if has_crc else b""))


SAVERS = {
    "zip": lambda path: torch.save(TENSORS, path),
    "legacy": lambda path: torch.save(TENSORS, path, _use_new_zipfile_serialization=False),
    "dcp": lambda path: dcp.save(COPIES, checkpoint_id=path),
    "safetensors": lambda path: safetensors.torch.save_file(COPIES, path),
    "ckpt": lambda path: save_ckpt(path, False),
    "ckpt with a CRC": lambda path: save_ckpt(path, True),
}


def load(path):
    loaded = hp.load(path, {name: torch.empty_like(tensor) for name, tensor in COPIES.items()}, ignore=["text"])
    assert all(torch.equal(loaded[name], tensor) for name, tensor in COPIES.items())


def load_small(path):
    assert hp.load(path, {"small": np.zeros(4, "f4")}, strict=False)["small"].tolist() == [1, 2, 3, 4]


def read(path):
    assert np.array_equal(dict(hp.read(path))["turned"], COPIES["turned"])


def convert(path, to="hyperpar"):
    hp.convert(path, path.with_name("out"), to=to, rules=[Transpose("wide")])


def verify(path):
    result = CliRunner().invoke(main, ["verify", str(path)])
    if result.exit_code:
        raise hp.errors.DamagedError(result.output)


USES = [load, load_small, read, convert, lambda path: convert(path, "hf"), verify]


@pytest.fixture
def fetched(monkeypatch, tmp_path):
    """The ranges that are read of each file of the source. A conversion goes in many slabs."""
    ranges = []
    read_into = LocalFile.read_into

    def note_and_read(file, offset, buffer):
        if file.path.startswith(str(tmp_path / "source")):
            ranges.append((file.path, offset, offset + len(buffer)))
        read_into(file, offset, buffer)

    monkeypatch.setattr(LocalFile, "read_into", note_and_read)
    monkeypatch.setattr(LocalFile, "map_if_cached", lambda *_, **__: None)
    monkeypatch.setattr("hyperpar.formats.tiles.SLAB_BYTES", 1 << 20)
    monkeypatch.setattr("hyperpar.checkpoint.saving.streams.SLAB_BYTES", 1 << 20)
    return ranges


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("kind", SAVERS)
def test_no_byte_is_fetched_twice(tmp_path, fetched, kind, use):
    SAVERS[kind](tmp_path / "source")
    use(tmp_path / "source")
    ends = Counter()
    for path, start, stop in sorted(fetched):
        assert start >= ends[path]
        ends[path] = stop
    if use is load_small and kind not in ("zip", "ckpt with a CRC"):  # there, one CRC covers everything
        assert sum(stop - start for _, start, stop in fetched) < 20_000


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("kind", ["zip", "ckpt with a CRC"])
def test_damage_outside_what_is_wanted_still_fails_the_crc(tmp_path, kind, use):
    path = tmp_path / "source"
    SAVERS[kind](path)
    data = bytearray(path.read_bytes())
    data[-(3 << 19)] ^= 1  # in the zip, this is in no tensor
    path.write_bytes(data)
    with pytest.raises(hp.errors.DamagedError, match="fail their CRC"):
        use(path)
    assert [entry.name for entry in tmp_path.iterdir()] == ["source"]


def test_verify_says_when_verls_files_have_no_crcs(tmp_path):
    torch.save({"w": FLAT[:2].clone()}, tmp_path / "model_world_size_1_rank_0.pt", _use_new_zipfile_serialization=False)
    assert "no CRCs" in " ".join(CliRunner().invoke(main, ["verify", str(tmp_path)]).output.split())


def test_a_reader_outside_a_pass_checks_before_it_returns(tmp_path):
    SAVERS["zip"](tmp_path / "w.pt")
    with open(tmp_path / "w.pt", "r+b") as file:
        file.seek(1 << 20)
        file.write(b"damage")
    reader = open_torch_file(Files(open_storage(tmp_path)), "w.pt")
    for _ in range(2):
        with pytest.raises(hp.errors.DamagedError, match="fail their CRC"):
            read_tensor(reader, "small")


def test_a_resume_falls_back_from_a_step_whose_crc_fails(tmp_path):
    """The damaged bytes are in no tensor, so only the end of the load comes upon them."""
    for step in (1, 2):
        torch.save({"w": (FLAT + step)[:4]}, tmp_path / f"iter_{step:09}_model.pt")
        torch.save({"iteration": step}, tmp_path / f"iter_{step:09}.pt")
    with open(tmp_path / "iter_000000002_model.pt", "r+b") as file:
        file.seek(1 << 20)
        file.write(b"damage")
    naming = CosmosNaming(hp.get_platform("torch"), hp.ProcessGroupConfig.flat(dp=-1))
    resumed = hp.Checkpointer(tmp_path, naming=naming).resume({"model": {"w": torch.zeros(4)}})
    assert (resumed.step, resumed.state["model"]["w"].tolist()) == (1, [1, 2, 3, 4])


def test_a_crc_is_put_together_from_overlapping_pieces_in_any_order():
    generator = random.Random(0)
    data = memoryview(generator.randbytes(70_000))
    for _ in range(20):
        crc = Crc(None, 5, 69_990, zlib.crc32(data[5:-5]))
        while crc.gaps(0, len(data)):
            assert not crc.passes()
            start = max(0, generator.randrange(-2000, len(data)))
            crc.add(start, data[start : start + generator.randrange(9000)])
        assert crc.passes()


@pytest.mark.parametrize("is_zip", [True, False])
def test_any_box_of_any_view_is_read(tmp_path, monkeypatch, is_zip):
    monkeypatch.setattr("hyperpar.formats.single_pass._LOCAL_PIECE_BYTES", 100)
    monkeypatch.setattr("hyperpar.formats.kept_bytes.MAX_KEPT_BYTES", 3000)
    monkeypatch.setattr("hyperpar.formats.file_arrays._MIN_MAPPED_BYTES", 50)
    monkeypatch.setattr("hyperpar.formats.file_arrays._MAX_MAPPED_BYTES", 200)
    base = torch.arange(2310, dtype=torch.int32).view(7, 11, 30)
    views = [base, base.permute(2, 0, 1), base[::2, 1:, ::3], base[:, :1].expand(7, 4, 30), base[0].unfold(1, 5, 2)]
    torch.save(views, tmp_path / "w.pt", _use_new_zipfile_serialization=is_zip)
    generator = random.Random(0)
    with SinglePass():
        reader = open_torch_file(Files(open_storage(tmp_path)), "w.pt")
        for number, view in list(enumerate(views)) * 60:
            edges = [sorted(generator.sample(range(length + 1), 2)) for length in view.shape]
            box = Box(tuple(low for low, _ in edges), tuple(high - low for low, high in edges))
            assert np.array_equal(read_box(reader, str(number), box), view[box.slices()])


def test_a_thousand_files_need_few_descriptors(tmp_path):
    for rank in range(1000):
        saved = {f"w{rank}": torch.tensor([rank]), f"bare{rank}": torch.ones(1).untyped_storage()}
        torch.save(saved, tmp_path / f"pytorch_model-{rank + 1:05}-of-01000.bin")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (400, limits[1]))
    try:
        assert [array.item() for array in hp.read(tmp_path).values()] == list(range(1000))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
