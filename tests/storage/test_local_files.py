"""Local files come out whole, however the system cuts up reads and writes."""

import os

import numpy as np
import pytest

from hyperpar.storage import local, open_storage

DATA = np.random.default_rng(0).bytes(10_000)


def test_short_reads_are_continued(tmp_path, monkeypatch):
    (tmp_path / "file").write_bytes(DATA)
    read = os.preadv
    monkeypatch.setattr(os, "preadv", lambda descriptor, buffers, offset: read(descriptor, [buffers[0][:7]], offset))
    assert open_storage(tmp_path).open("file").read(5, 900) == DATA[5:905]


@pytest.mark.parametrize("piece_bytes", [1, 333, 1024, 5000])
def test_writes_start_at_aligned_offsets_and_short_ones_are_continued(tmp_path, monkeypatch, piece_bytes):
    monkeypatch.setattr(local, "_WRITE_BYTES", 1024)
    write = os.write
    offsets = []

    def write_half(descriptor, data):
        offsets.append(os.lseek(descriptor, 0, os.SEEK_CUR))
        return write(descriptor, data[:512])

    monkeypatch.setattr(os, "write", write_half)
    with open_storage(tmp_path).create("file", len(DATA)) as append:
        for start in range(0, len(DATA), piece_bytes):
            append(DATA[start : start + piece_bytes])
    assert (tmp_path / "file").read_bytes() == DATA
    assert offsets == list(range(0, len(DATA), 512))


def test_a_mapped_range_is_the_files_own_or_is_refused(tmp_path):
    (tmp_path / "file").write_bytes(DATA)
    file = open_storage(tmp_path).open("file")
    assert file.map_if_cached(5000, 5001) is None
    mapped = file.map_if_cached(5000, 5000)
    if mapped is None:
        pytest.skip("this file system does not say what is cached")
    assert mapped == DATA[5000:]
