import numpy as np
import pytest
import torch

import hyperpar as hp
from hyperpar import dtypes
from hyperpar.errors import InvalidValueError
from hyperpar.formats.pytorch.names import DTYPES as SAVED_BY_TORCH
from hyperpar.layout import Box, splits
from hyperpar.layout.splits import Span
from hyperpar_torch import transfer
from hyperpar_torch.holdings import Holding
from tests.plugins.torch.views import assert_reads, bits, load_from, start_load_from, view_of


class Tagged(torch.Tensor):
    pass


def inference_tensor():
    with torch.inference_mode():
        return torch.randn(3, 4)


def complex_tensor():
    return torch.randn(3, 4, dtype=torch.complex64)


KINDS = {
    "transposed": lambda: torch.randn(3, 4).T,
    "stepped": lambda: torch.randn(6, 8).bfloat16()[1::2, ::3],
    "channels last": lambda: torch.randn(2, 3, 2, 2).contiguous(memory_format=torch.channels_last),
    "conjugated": lambda: complex_tensor().conj(),
    "negated": lambda: complex_tensor().conj().imag,
    "parameter": lambda: torch.nn.Parameter(torch.randn(3, 4).bfloat16()),
    "not a leaf": lambda: torch.randn(3, requires_grad=True) * 2,
    "inference": inference_tensor,
    "expanded by one": lambda: torch.randn(4).expand(1, 4),
    "0-d": lambda: torch.tensor(1.5).bfloat16(),
    "empty": lambda: torch.empty(0, 3),
    "subclass": lambda: torch.randn(3).as_subclass(Tagged),
}


def upload(tensor, source):
    raw = bits(source)
    transfer.DeviceCopier(tensor.device).upload(
        tensor,
        [Box.whole(tensor.shape)],
        lambda box: box,
        lambda box, out: np.copyto(dtypes.as_raw(out), raw[box.slices()]),
    )


@pytest.mark.parametrize("load", [load_from, start_load_from, upload])
@pytest.mark.parametrize("kind", KINDS)
def test_reads_and_loads_in_place(kind, load):
    tensor, other = KINDS[kind](), KINDS[kind]()
    assert_reads(tensor, tensor)
    load(tensor, other)
    np.testing.assert_array_equal(bits(tensor), bits(other))


@pytest.mark.parametrize("name", [name for name in dtypes.DTYPES if f"torch.{name}" in SAVED_BY_TORCH])
def test_every_bit_pattern_survives_both_paths(name):
    generator = torch.Generator().manual_seed(0)
    raw = torch.randint(2 if name == "bool" else 256, (64, 8 * dtypes.itemsize(name)), generator=generator)
    source = raw.to(torch.uint8).view(getattr(torch, name))
    assert assert_reads(source, source).dtype == name
    downloaded = transfer.DeviceCopier(source.device).download(source[3:5, 1:4])
    np.testing.assert_array_equal(dtypes.as_raw(downloaded), bits(source)[3:5, 1:4])
    for load in load_from, start_load_from, upload:
        target = torch.empty(8, 64, dtype=source.dtype).T
        load(target, source)
        np.testing.assert_array_equal(bits(target), bits(source))


def test_host_reads_copy_nothing():
    tensor = torch.zeros(4, 6, dtype=torch.bfloat16)
    assert view_of(tensor).read(Box((1, 2), (2, 2))).ctypes.data == tensor[1, 2].data_ptr()


def test_upload_alternates_between_two_bounded_buffers(monkeypatch):
    monkeypatch.setattr(transfer, "BOUNCE_BYTES", 20)
    whole, local, staged = torch.arange(70.0).reshape(10, 7), torch.zeros(5, 7), []
    holding = Holding((10, 7), splits.local_boxes([[Span(1, 2), Span(6, 3)], [Span(0, 7)]]))

    def fill(box, out):
        staged.append((out.ctypes.data, out.nbytes))
        out[...] = whole.numpy()[box.slices()]

    transfer.DeviceCopier(local.device).upload(local, holding.boxes, holding.locate, fill)
    assert torch.equal(local, whole[[1, 2, 6, 7, 8]])
    addresses, sizes = zip(*staged, strict=True)
    assert max(sizes) == 20
    assert addresses[0] != addresses[1]
    assert addresses == addresses[:2] * 5


def start_load_and_give_up(tensor, source):
    view_of(tensor).start_load()


@pytest.mark.parametrize("load", [load_from, start_load_from, start_load_and_give_up])
def test_autograd_notices_a_load(load):
    weight = torch.ones(3, requires_grad=True)
    loss = (weight * weight).sum()
    load(weight, torch.zeros(3))
    assert weight.is_leaf
    assert weight.requires_grad
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_start_load_offers_a_parameters_own_memory(dtype):
    parameter = torch.nn.Parameter(torch.zeros(4, 6, dtype=dtype))
    [(box, array)], _ = view_of(parameter).start_load()
    assert box == Box.whole((4, 6))
    assert array.ctypes.data == parameter.data_ptr()


def test_start_load_declines_a_large_tensor_that_needs_copies(monkeypatch):
    monkeypatch.setattr(transfer, "BOUNCE_BYTES", 20)
    assert view_of(complex_tensor().conj()).start_load() is None


def test_identity_finds_ties_and_nothing_else():
    base, empty, meta = complex_tensor()[:, :3], torch.empty(0, 2), torch.empty(2, device="meta")
    distinct = [base, base.clone(), base.T, base[:2], base[1:], base.conj(), base.real, base.view(torch.int64)]
    distinct += [empty, empty.clone(), meta, meta.clone()]
    assert len({view_of(tensor).identity for tensor in distinct}) == len(distinct)
    assert all(view_of(tensor).identity == view_of(tensor.detach()).identity for tensor in distinct)


@pytest.mark.parametrize("tensor", [torch.arange(3.0).expand(2, 3), torch.arange(5.0).unfold(0, 3, 1)])
def test_overlapping_elements_are_read_but_not_loaded(tensor):
    with pytest.raises(InvalidValueError, match="share memory"):
        assert_reads(tensor, tensor).check_loadable()


@pytest.mark.parametrize("check", ["check_readable", "check_loadable"])
def test_tensors_without_memory_are_refused(check):
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    for tensor, reason in (torch.empty(2, device="meta"), "meta"), (freed, "freed"):
        view = view_of(tensor)
        with pytest.raises(InvalidValueError, match=reason):
            getattr(view, check)()


REFUSED = {
    "sparse_coo": lambda: torch.eye(2).to_sparse(),
    "sparse_csr": lambda: torch.eye(2).to_sparse_csr(),
    "quantized": lambda: torch.quantize_per_tensor(torch.eye(2), 0.1, 0, torch.qint8),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    "lazy": torch.nn.UninitializedParameter,
    "complex32": lambda: torch.empty(2, dtype=torch.complex32),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", REFUSED)
def test_other_kinds_are_refused_by_name(kind):
    with pytest.raises(InvalidValueError, match=kind):
        view_of(REFUSED[kind]())


@pytest.mark.parametrize("dtype", [torch.float4_e2m1fn_x2, torch.int4, torch.uint4])
def test_four_bit_tensors_keep_their_bytes(dtype, tmp_path):
    data = torch.arange(256, dtype=torch.uint8).reshape(8, 32).T
    hp.save(tmp_path / "c", {"w": data.view(dtype)})
    target = torch.zeros(32, 8, dtype=torch.uint8)
    hp.load(tmp_path / "c", {"w": target.view(dtype)})
    assert torch.equal(target, data)
