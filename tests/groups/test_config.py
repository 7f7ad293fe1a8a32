import random

import numpy as np
import pytest

from hyperpar import HyperparError
from hyperpar import ProcessGroupConfig as Config
from hyperpar import ProcessGroupNode as Node

SIZES = {"spatial": 2, "channel": 3, "data": 4}


def tree(world=None, model=None, **sizes):
    root = Node("world", world)
    config = Config(root)
    config.add_node(Node("model", model), parent=root)
    for name, parent in ("data", "world"), ("spatial", "model"), ("channel", "model"):
        config.add_node(Node(name, sizes.get(name)), parent=parent)
    return config


def sizes_of(config):
    return {name: config.get_node(name).size for name in config.group_names()}


def test_the_first_child_varies_fastest():
    config = tree(**SIZES)
    assert config.rank_groups("model") == [list(range(start, start + 6)) for start in (0, 6, 12, 18)]
    assert config.rank_groups("data") == [[i, i + 6, i + 12, i + 18] for i in range(6)]
    assert config.rank_groups("spatial")[:2] == [[0, 1], [2, 3]]
    assert config.rank_groups("channel")[:3] == [[0, 2, 4], [1, 3, 5], [6, 8, 10]]
    assert config.coordinates(17) == {"world": 17, "model": 5, "data": 2, "spatial": 1, "channel": 2}
    assert config.leaf_groups() == ["data", "spatial", "channel"]
    assert list(config.mesh_axes().items()) == [("data", 4), ("channel", 3), ("spatial", 2)]
    assert config.leaves_of("model") == ["channel", "spatial"]


@pytest.mark.parametrize("seed", range(30))
def test_random_trees_agree_with_a_numpy_mesh(seed):
    rng, config = random.Random(seed), Config(Node("root"))
    for index in range(rng.randint(0, 7)):
        config.add_node(Node(f"g{index}"), rng.choice(config.group_names()))
    config.set_leaf_group_sizes({leaf: rng.randint(1, 3) for leaf in config.leaf_groups()})
    axes = config.mesh_axes()
    mesh = np.arange(config.world_size).reshape(list(axes.values()))
    for name in config.group_names():
        own = [list(axes).index(leaf) for leaf in config.leaves_of(name)]
        expected = np.moveaxis(mesh, own, range(-len(own), 0)).reshape(-1, config.get_node(name).size).tolist()
        assert config.rank_groups(name) == expected
        group = rng.choice(expected)
        rank = rng.choice(group)
        assert config.group_of(name, rank) == group
        assert config.coordinates(rank)[name] == group.index(rank)
    config.set_leaf_group_sizes({rng.choice(list(axes)): -1})
    assert config.resolve(mesh.size).mesh_axes() == axes


def test_parent_sizes_follow_the_leaves():
    config = tree()
    config.set_leaf_group_sizes(SIZES, update_parent_sizes=False)
    assert config.get_node("model").size is None
    assert config.update_parent_sizes() == 24
    config.set_leaf_group_sizes({"channel": 1})
    assert sizes_of(config) == {"world": 8, "model": 2, "data": 4, "spatial": 2, "channel": 1}
    config.add_node(Node("time", 5), "model")
    assert config.get_node("world").size is None
    assert config.update_parent_sizes() == 40


def test_resolve_infers_in_a_copy():
    config = tree(spatial=2, channel=-1, data=4)
    assert sizes_of(config.resolve(24)) == {"world": 24, "model": 6, **SIZES}
    assert config.world_size is None
    assert tree(model=6, spatial=2).resolve(24).mesh_axes() == SIZES


def test_short_forms():
    assert Config.flat(dp=-1, tp=2).resolve(4).rank_groups("tp") == [[0, 1], [2, 3]]
    config = Config.from_order("tp-cp-ep-dp-pp", tp=2, pp=2, dp=-1).resolve(8)
    assert list(config.mesh_axes().items()) == [("pp", 2), ("dp", 2), ("ep", 1), ("cp", 1), ("tp", 2)]
    assert config.group_of("pp", 1) == [1, 5]


def test_one_group_of_a_vast_world():
    assert Config.flat(dp=10**12, tp=2).group_of("tp", 10**12 + 1) == [10**12, 10**12 + 1]


@pytest.mark.parametrize("change", [{"data": 2, "spatial": 0}, {"data": 2, "typo": 1}, {"model": 6}, {"spatial": 4}])
def test_a_failed_update_changes_nothing(change):
    config = tree(model=6, **SIZES)
    config.update_parent_sizes()
    with pytest.raises(HyperparError):
        config.set_leaf_group_sizes(change)
    assert sizes_of(config) == {"world": 24, "model": 6, **SIZES}


@pytest.mark.parametrize("size", [0, -2, 2.0, "2", True])
def test_sizes_are_positive_integers(size):
    with pytest.raises(ValueError, match="'tp' must be a positive integer"):
        Node("tp", size)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tree(**SIZES).resolve(16), "spatial 2 x channel 3 x data 4 = 24 ranks, but the world has 16"),
        (lambda: tree(spatial=2, channel=3).resolve(16), "not a multiple of spatial 2 x channel 3 = 6"),
        (lambda: tree(spatial=2).resolve(16), "open: channel, data"),
        (lambda: tree(world=12, spatial=2, channel=3).resolve(24), "world has 24"),
        (lambda: tree(model=5, **SIZES).update_parent_sizes(), "size 5, but .* spatial 2 x channel 3 = 6"),
        (lambda: tree(spatial=2).rank_groups("model"), "no size yet: data, channel"),
        (lambda: tree(**SIZES).rank_groups("modle"), "no group 'modle'.*model"),
        (lambda: tree(**SIZES).group_of("data", 24), "0 to 23"),
        (lambda: tree().add_node(Node("data"), "model"), "already has"),
        (lambda: tree().add_node(Node("new"), "nowhere"), "no group 'nowhere'"),
        (lambda: tree().resolve(0), "positive"),
        (lambda: Config.from_order("tp-dp", pp=2), "no place for pp"),
        (lambda: Config.from_order("tp-tp"), "distinct"),
    ],
)
def test_errors(call, message):
    with pytest.raises(HyperparError, match=message):
        call()


def test_drawing():
    assert str(tree(**SIZES)).splitlines() == [
        "world (24): 0, 1, ..., 23",
        "├── model (6): 0, 1, ..., 5",
        "│   ├── spatial (2): 0, 1",
        "│   └── channel (3): 0, 2, 4",
        "└── data (4): 0, 6, 12, 18",
    ]
    assert Config.flat(dp=-1, tp=2).draw() == "world (?)\n├── tp (2)\n└── dp (?)"
