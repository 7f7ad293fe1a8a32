"""Grain's iterators continue at the next record."""

import sys
from itertools import islice
from pathlib import Path

import grain
import pytest

import hyperpar as hp
from hyperpar.testing import run_ranks

RECORDS = 40


def data_loader(worker_count=0, shard=0, shard_count=1):
    sharding = grain.sharding.ShardOptions(shard, shard_count)
    sampler = grain.samplers.IndexSampler(RECORDS, sharding, shuffle=True, num_epochs=2, seed=3)
    source = grain.sources.RangeDataSource(0, RECORDS, 1)
    batching = [grain.transforms.Batch(2)]
    return grain.DataLoader(data_source=source, sampler=sampler, operations=batching, worker_count=worker_count)


def dataset(shard=0, shard_count=1):
    records = grain.MapDataset.range(RECORDS).shuffle(seed=3).repeat(2)[shard::shard_count]
    return records.to_iter_dataset(grain.ReadOptions(num_threads=2, prefetch_buffer_size=8))


PIPELINES = {
    "loader": data_loader,
    "loader with workers": lambda: data_loader(worker_count=2),
    "dataset": lambda: dataset().batch(2),
    "dataset with a thread": lambda: grain.experimental.ThreadPrefetchIterDataset(
        dataset().batch(2), prefetch_buffer_size=4
    ),
    "dataset with workers": lambda: dataset().batch(2).mp_prefetch(grain.MultiprocessingOptions(num_workers=2)),
    "window shuffle": lambda: grain.experimental.WindowShuffleIterDataset(dataset(), window_size=6, seed=1).batch(2),
    "mixture": lambda: grain.IterDataset.mix([dataset(0, 2), dataset(1, 2)]).batch(2),
    "interleaved": lambda: grain.experimental.InterleaveIterDataset(
        [dataset(n, 4) for n in range(4)], cycle_length=2
    ).batch(2),
}


def rest(iterator):
    return [batch.tolist() for batch in iterator]


def assert_continues(path, make, wrap=lambda iterator: iterator):
    unbroken = iter(make())
    assert len(list(islice(unbroken, 13))) == 13
    hp.save(path, {"data": wrap(unbroken)})
    expected = rest(unbroken)

    fresh = iter(make())
    hp.load(path, {"data": wrap(fresh)})
    assert expected
    assert rest(fresh) == expected


@pytest.mark.parametrize("name", PIPELINES)
def test_an_iterator_continues_at_the_next_record(tmp_path, name):
    # Grain reads its flags when it starts workers, and a program that does not use absl never parses them.
    pytest.importorskip("absl.flags").FLAGS.mark_as_parsed()
    assert_continues(tmp_path, PIPELINES[name])


def test_each_rank_continues_its_own_shard(tmp_path):
    assert run_ranks([sys.executable, __file__, tmp_path], 2, timeout=180)[0].endswith("continued\n")


if __name__ == "__main__":
    platform = hp.init("jax")
    rank = platform.get_rank()
    assert_continues(Path(sys.argv[1], "loader"), lambda: data_loader(0, rank, 2), hp.PerRank)
    assert_continues(Path(sys.argv[1], "dataset"), lambda: dataset(rank, 2).batch(2), hp.PerRank)
    print("continued")
