"""One read that fills many buffers."""

import os
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import pytest

from hyperpar.errors import DamagedError
from hyperpar.storage import open_storage
from hyperpar.storage.base import read_scattered
from hyperpar.storage.prefetch import Prefetch, PrefetchedFile, Span

DATA = np.random.default_rng(0).bytes(6 << 20)
START = 3


def stored(location):
    storage = open_storage(location)
    storage.make()
    storage.publish("a", DATA)
    return storage


def empty_buffers(lengths):
    return [memoryview(bytearray(length)) for length in lengths]


@pytest.mark.parametrize("place", ["tmp_path", "memory_url", "s3_url"])
@pytest.mark.parametrize("lengths", [[], [0], [0, 7, 0, 0, 1, 0], [5] * 2500, [9, 5 << 20, 9, 9]])
def test_buffers_are_filled_in_order_with_few_requests(request, place, lengths):
    storage = stored(request.getfixturevalue(place))
    file = storage.open("a")
    buffers = empty_buffers(lengths)
    before = storage.traffic.totals()
    file.read_scattered(START, buffers)
    after = storage.traffic.totals()
    assert b"".join(buffers) == DATA[START : START + sum(lengths)]
    assert after.bytes_read - before.bytes_read == sum(lengths)
    assert after.requests - before.requests <= 6


@pytest.mark.parametrize("place", ["tmp_path", "memory_url"])
@pytest.mark.parametrize("lengths", [[11], [10, 1], [4, 4, 4, 0], [0] * 1024 + [10, 0, 1]])
def test_a_read_past_the_end_is_damage(request, place, lengths):
    file = stored(request.getfixturevalue(place)).open("a")
    with pytest.raises(DamagedError, match=f"truncated: it ends at byte {len(DATA)}"):
        file.read_scattered(len(DATA) - 10, empty_buffers(lengths))


@pytest.mark.parametrize("limit", [1, 4, 7])
def test_short_reads_are_continued(tmp_path, monkeypatch, limit):
    file = stored(tmp_path).open("a")
    read_everything = os.preadv

    def read_a_little(descriptor, buffers, offset):
        first = next(buffer for buffer in buffers if len(buffer) > 0)
        return read_everything(descriptor, [memoryview(first)[:limit]], offset)

    monkeypatch.setattr(os, "preadv", read_a_little)
    buffers = [*empty_buffers([0, 4, 9, 0, 1]), bytearray(20)]
    file.read_scattered(START, buffers)
    assert b"".join(buffers) == DATA[START : START + 34]
    assert file.read(START, 34) == DATA[START : START + 34]


@pytest.mark.parametrize("announced", [[60], [10, 20, 30]])
def test_a_prefetched_read_is_not_fetched_again(memory_url, announced):
    storage = stored(memory_url)
    file = storage.open("a")
    offsets = accumulate(announced, initial=START)
    prefetch = Prefetch(Span(file, offset, length) for offset, length in zip(offsets, announced, strict=False))
    buffers = empty_buffers([10, 0, 20, 30])
    PrefetchedFile(file, prefetch).read_scattered(START, buffers)
    assert b"".join(buffers) == DATA[START : START + 60]
    assert storage.traffic.totals().bytes_read == 60


def test_a_plugins_file_need_not_have_the_method(tmp_path):
    local = stored(tmp_path).open("a")
    file = SimpleNamespace(path=local.path, size=local.size, remote=False, read=local.read, read_into=local.read_into)
    buffers = empty_buffers([10, 20])
    read_scattered(file, START, buffers)
    assert b"".join(buffers) == DATA[START : START + 30]
