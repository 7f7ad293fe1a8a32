"""What the tests and their jobs do with a view."""

import numpy as np
import torch

import hyperpar as hp
from hyperpar import dtypes


def view_of(value):
    return hp.get_platform("torch").view_tensor(value)


def bits(tensor):
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach()).reshape(-1)
    raw = dtypes.raw_dtype(dtypes.canonical(tensor.dtype))
    return np.frombuffer(bytes(flat.view(torch.uint8).tolist()), raw).reshape(tensor.shape)


def assert_reads(value, whole):
    view, expected = view_of(value), bits(whole)
    view.check_readable()
    view.prepare_read()
    assert view.shape == expected.shape
    for held in view.boxes:
        for box in (held, *held.slabs(3)):
            np.testing.assert_array_equal(dtypes.as_raw(view.read(box)), expected[box.slices()], strict=True)
    return view


def load_from(value, whole):
    view, source = view_of(value), bits(whole)
    view.check_loadable()
    assert view.load(lambda box, out: np.copyto(dtypes.as_raw(out), source[box.slices()])) is value


def start_load_from(value, whole):
    view = view_of(value)
    source = bits(whole)
    view.check_loadable()
    parts, finish = view.start_load()
    assert [(box, array.shape) for box, array in parts] == [(box, box.size) for box in view.boxes]
    for box, array in parts:
        np.copyto(dtypes.as_raw(array), source[box.slices()])
    assert finish() is value
