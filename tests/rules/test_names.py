"""Patterns, ties, objects, files and mistakes."""

import numpy as np
import pytest

import hyperpar as hp
from hyperpar import rules as r
from hyperpar.checkpoint.locate import open_checkpoint
from hyperpar.rules.stored import stored_leaves
from hyperpar.state.capture import capture


def stored_names(state, *rules):
    stored, _ = stored_leaves(capture(state).leaves, r.as_rules(rules))
    return [*stored.tensors, *stored.values]


@pytest.mark.parametrize(
    ("rule", "name", "expected"),
    [
        (r.Rename("weight", "kernel"), "a.weight", "a.kernel"),
        (r.Rename("weight", "kernel"), "a.weights.my_weight", "a.weights.my_weight"),
        (r.Rename("layers.{i}", "block_{i}"), "m.layers.10.w", "m.block_10.w"),
        (r.Rename("{p}_proj", "proj.{p}"), "a.up_proj.w", "a.proj.up.w"),
        (r.Rename("a.*.c", "d"), "a.b.b.c", "a.b.b.c"),
        (r.Rename("model", "net"), "model.model.w", "net.model.w"),
        (r.Rename("^w", "v"), "a.w", "a.w"),
        (r.Rename("w$", "v"), "w.w", "w.v"),
        (r.Rename("^model", ""), "model.a.w", "a.w"),
        (r.Rename("value", ""), "a.value", "a"),
        (r.Rename("a+(b", "c"), "a+(b", "c"),
        (r.Offset("experts.{e}", 8), "layers.1.experts.3.w", "layers.1.experts.11.w"),
        (r.Offset("layers_{i}", 8), "layers_norm.layers_2", "layers_norm.layers_10"),
    ],
)
def test_patterns(rule, name, expected):
    assert stored_names({name: 1}, rule) == [expected]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (r.Rename("a", "b"), "a and b would both be stored as b"),
        (r.Rename("a", "{i}"), "does not capture"),
        (r.Rename("a.**", "b"), "already covers"),
        (r.Rename(r"a\.b", "c"), "stray"),
        (r.Rename("{a}{b}{c}*", "c"), "more than 3"),
        (r.Offset("a", 1), "one capture"),
        (r.Offset("a.{i}", 1.5), r"Expected `int`, got `float` - at `\$.by`"),
        (r.Transpose("a", (0, 0)), "once"),
        (r.Transpose("c"), r"does not fit c: expected 2 dims, found the shape \[3\]"),
        (r.Split("a", "qk"), "Expected `array`"),
        (r.Split("a", ["q", "k", "v"]), "length of 4 does not divide"),
        (r.Split("a", ["q", "k"], groups=4), "into 4 groups"),
        (r.Split("a", ["q", "k"], dim=2), "no dim 2"),
        (r.Fuse(["a", "x"], "y"), "no part 'x'"),
        (r.Fuse(["a", "c"], "y"), "differ only in dim 0"),
        (r.Fuse(["a", "b"], "y"), "cast them first"),
        (r.Stack("a", "b"), "exactly one capture"),
        (r.Pad("a", 5), "at least 5"),
        (r.Cast("a", "float17"), "not supported"),
        ("a", "expected a list of rules"),
    ],
)
def test_mistakes_are_explained(rule, message):
    with pytest.raises(hp.HyperparError, match=message):
        stored_names({"a": np.ones((4, 2)), "b": np.ones((4, 2), "float32"), "c": np.ones(3)}, rule)


def test_ties_survive_only_equal_rules(tmp_path):
    weight = np.arange(9.0).reshape(3, 3)
    rules = [r.Rename("a", "x"), r.Transpose("c"), r.Transpose("d"), r.Cast("e", "float32")]
    hp.save(tmp_path, dict.fromkeys("abcde", weight), rules=rules)
    assert open_checkpoint(tmp_path).metadata.ties == {"b": "x", "d": "c"}
    tied = np.zeros((3, 3))
    hp.load(tmp_path, dict.fromkeys("abcde", tied), rules=rules)
    np.testing.assert_array_equal(tied, weight)
    with pytest.raises(hp.HyperparError, match="b: it is tied to x"):
        hp.load(tmp_path, dict.fromkeys("xb", tied), rules=[r.Transpose("b")], strict=False)


class Tracker:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_a_fresh_object_gets_its_renamed_and_split_leaves_back(tmp_path):
    rules = [r.Rename("tracker", "run.log"), r.Rename("best.at", "epoch"), r.Split("pair", ["left", "right"])]
    running = Tracker(best={"at": 3}, pair=np.arange(4.0), seen={"losses": [np.ones(2)], "name": "x"})
    hp.save(tmp_path, {"tracker": running}, rules=rules)
    assert {"run.log.epoch", "run.log.left", "run.log.seen.losses.0"} < set(hp.read(tmp_path))
    fresh = Tracker(best={"at": 0}, pair=np.zeros(4))
    hp.load(tmp_path, {"tracker": fresh}, rules=rules)
    np.testing.assert_equal(fresh.state, running.state)


def test_missing_ignored_and_wrapped_parts(tmp_path):
    hp.save(tmp_path, {"module": {"q": np.ones(2), "k": np.full(2, 2.0)}, "other": 1})
    state, rules = {"qk": np.zeros(4), "other": 0}, [r.Split("qk", ["q", "k"])]
    assert hp.load(tmp_path, state, rules=rules)["qk"].tolist() == [1, 1, 2, 2]
    hp.load(tmp_path, state, rules=[r.Split("qk", ["module.q", "module.k"])], ignore=["qk"])
    with pytest.raises(hp.HyperparError, match="some of its parts, but not v"):
        hp.load(tmp_path, state, rules=[r.Split("qk", ["q", "v"])], strict=False)
    with pytest.raises(hp.HyperparError, match=r"other: missing from the checkpoint as othre \(nearest: other"):
        hp.load(tmp_path, state, rules=[*rules, r.Rename("other", "othre")])


FILE = """
[[rule]]
kind = "split"
pattern = "qkv"
into = ["q", "k", "v"]
sizes = [4, 1, 1]

[[rule]]
kind = "flat"
pattern = "buffer"
parts = [["a", [5]], ["b", []]]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_the_same_rules(tmp_path, encoding):
    (tmp_path / "rules.toml").write_text(FILE, encoding, newline="\r\n")
    rules = [r.Split("qkv", ["q", "k", "v"], [4, 1, 1]), r.Flat("buffer", [("a", [np.int64(5)]), ("b", ())])]
    assert r.as_rules(tmp_path / "rules.toml") == r.as_rules(rules)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FILE.replace("sizes", "size"), "rule 1 in .*unknown field `size`"),
        (FILE.replace('"flat"', '"flatten"'), "rule 2 in .*the kinds are rename"),
        (FILE.replace("[5]", "[-5]"), r"\$.parts\[0\]\[1\]\[0\]"),
        (FILE.replace("[[rule]]", "[[rules]]"), "unknown field `rules`"),
        (FILE.replace('"qkv"', "qkv"), "line 4"),
        ("a = " + "[" * 5000, "TOML"),
        ("#" * (5 << 20), "limit of 4 MiB"),
    ],
    ids=range(7),
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "rules.toml").write_text(text)
    with pytest.raises(hp.HyperparError, match=message):
        r.as_rules(tmp_path / "rules.toml")
