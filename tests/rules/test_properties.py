"""Random chains of rules over random layouts, against the same operations in plain NumPy."""

import numpy as np
import pytest

import hyperpar as hp
from hyperpar import rules as r
from tests.support.shards import cut, random_layout
from tests.support.world import run_world

SEEDS = 80


def divisor(rng, number):
    return int(rng.choice([size for size in range(1, number + 1) if number % size == 0]))


def random_shape(rng, volume):
    shape = []
    for _ in range(rng.integers(3)):
        shape.append(divisor(rng, volume))
        volume //= shape[-1]
    return shape if volume == 1 else [*shape, volume]


def split(array, lengths, groups, dim):
    blocks = [np.split(block, np.cumsum(lengths)[:-1] // groups, dim) for block in np.split(array, groups, dim)]
    return [np.concatenate(parts, dim) for parts in zip(*blocks, strict=True)]


def fuse(parts, groups, dim):
    blocks = zip(*(np.split(part, groups, dim) for part in parts), strict=True)
    return np.concatenate([piece for block in blocks for piece in block], dim)


def random_rule(rng, arrays, new):
    """Changes `arrays` as the rules that it returns should; there are none if the choice does not suit them."""
    name = str(rng.choice(list(arrays)))
    array, kind, pattern = arrays[name], rng.integers(14), f"^{name}$"
    alike = [key for key, other in arrays.items() if (other.shape, other.dtype) == (array.shape, array.dtype)]
    if kind == 0:
        dims = rng.permutation(array.ndim).tolist()
        arrays[name] = array.transpose(dims)
        return [r.Transpose(pattern, dims)]
    if kind == 1:
        arrays[name] = array.astype(rng.choice(["float32", "float64"]))
        return [r.Cast(pattern, arrays[name].dtype.name)]
    if kind == 2:
        dim, by = int(rng.integers(array.ndim + 1)), int(rng.integers(3))
        arrays[new] = np.stack([arrays.pop(key) for key in alike], dim)
        renames = [r.Rename(f"^{key}$", f"{new}.{index + by}") for index, key in enumerate(alike)]
        return [*renames, r.Offset(new + ".{i}", -by), r.Stack(new + ".{i}", new, dim=dim)]
    if kind >= 11:
        shape = random_shape(rng, array.size)
        arrays[name] = array.reshape(shape)
        return [r.Reshape(pattern, [-1, *shape[1:]] if shape and rng.integers(2) else shape)]
    if not array.ndim:
        return []
    dim = int(rng.integers(-array.ndim, array.ndim))
    length = array.shape[dim]
    groups = divisor(rng, length)
    edges = sorted({0, length // groups, *rng.integers(0, length // groups, 2).tolist()})
    lengths = np.diff(edges) * groups
    if kind in (3, 4):
        names = [f"{new}_{index}" for index in range(len(lengths))]
        arrays.update(zip(names, split(arrays.pop(name), lengths, groups, dim), strict=True))
        return [r.Split(pattern, names, list(lengths), groups, dim)]
    if kind == 5:
        stored_groups = divisor(rng, int(np.gcd.reduce(lengths)))
        arrays[name] = fuse(split(array, lengths, groups, dim), stored_groups, dim)
        return [r.Interleave(pattern, list(lengths), groups, stored_groups, dim)]
    if kind == 6:
        arrays[new] = fuse([arrays.pop(key) for key in alike], groups, dim)
        return [r.Fuse([f"^{key}$" for key in alike], new, groups, dim)]
    if kind == 7:
        arrays.update({f"{new}_{i}": np.asarray(part) for i, part in enumerate(np.moveaxis(arrays.pop(name), dim, 0))})
        return [r.Unstack(pattern, new + "_{i}", dim)]
    if kind == 8:
        size, extra = int(rng.integers(1, length + 1)), int(rng.integers(3))
        widths = [(0, extra * (other == dim % array.ndim)) for other in range(array.ndim)]
        arrays[name] = np.pad(array.take(range(size), dim), widths)
        return [r.Pad(pattern, size, dim, size + extra)]
    if array.ndim > 1 or length < 20:
        return []
    del arrays[name]
    arrays[f"{new}_a"], arrays[f"{new}_b"] = array[:3], array[4:16].reshape(2, 3, 2)
    return [r.Flat(pattern, [(f"{new}_a", [3]), (f"{new}_b", [2, 3, 2])], padding=length - 16, align=4)]


def random_case(seed):
    """Every element of the program's tensors has its own value, so the stored values show which are padding."""
    rng = np.random.default_rng(seed)
    shape = tuple(rng.choice([1, 2, 3, 4, 6], rng.integers(1, 4)).tolist())
    program, start = {}, 1
    for name, own_shape in (("a", shape), ("b", shape), ("flat", (24,))):
        program[name] = np.arange(start, start + np.prod(own_shape), dtype="float32").reshape(own_shape)
        start += program[name].size
    expected = dict(program)
    rules = [rule for number in range(rng.integers(1, 9)) for rule in random_rule(rng, expected, f"t{number}")]
    return rng, program, rules, expected


def sharded(rng, arrays, rank, world_size):
    layouts = {name: random_layout(rng, array.shape, world_size)[rank] for name, array in arrays.items()}
    return {name: cut(arrays[name], boxes or [((0,) * arrays[name].ndim,) * 2]) for name, boxes in layouts.items()}


def save_all(path, rank, world_size):
    for seed in range(SEEDS):
        rng, program, rules, _ = random_case(seed)
        hp.save(path / str(seed), sharded(rng, program, rank, world_size), rules=rules)


def load_all(path, rank, world_size):
    for seed in range(SEEDS):
        _, program, rules, expected = random_case(seed)
        kept = np.concatenate([array.ravel() for array in expected.values()])
        restored = {name: np.where(np.isin(array, kept), array, 0) for name, array in program.items()}
        blank = {name: np.full_like(array, -1) for name, array in program.items()}
        state, wanted = (sharded(np.random.default_rng(seed), each, rank, world_size) for each in (blank, restored))
        hp.load(path / str(seed), state, rules=rules)
        for name, part in state.items():
            np.testing.assert_equal(part.local, wanted[name].local, f"{name} under {rules}")


@pytest.mark.parametrize(("savers", "loaders"), [(1, 3), (3, 2)])
def test_random_rules_agree_with_numpy(tmp_path, savers, loaders):
    run_world(savers, lambda rank: save_all(tmp_path, rank, savers))
    kinds = set()
    for seed in range(SEEDS):
        _, _, rules, expected = random_case(seed)
        found = dict(hp.read(tmp_path / str(seed)))
        assert {name: (array.dtype, array.tolist()) for name, array in found.items()} == {
            name: (array.dtype, array.tolist()) for name, array in expected.items()
        }, rules
        kinds |= {type(rule).__name__ for rule in rules}
    assert kinds == set(r.__all__) - {"Rule", "Merge"}
    run_world(loaders, lambda rank: load_all(tmp_path, rank, loaders))
