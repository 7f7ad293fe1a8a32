"""Over all pairs of formats, every tensor, value and file of a source is carried, listed as left out, or refused."""

import json
import math
import os
import shutil
from collections import Counter

import ml_dtypes
import numpy as np
import pytest
import torch
from flax import serialization

import hyperpar as hp
from hyperpar.checkpoint.locate import open_checkpoint
from hyperpar.errors import HyperparError
from hyperpar.formats.reader import read_tensor

SEEDS = int(os.environ.get("HYPERPAR_TEST_SEEDS", "9"))
WRITTEN = ("hyperpar", "hf", "peft", "dcp", "deepspeed", "orbax", "mindspore")
ONLY_READ = ("torch", "flax")
READ = (*WRITTEN, *ONLY_READ)
KEYS = ("a", "b", "weight", "0", "1", 0, 1, "a.b", "x/y", "é ü", "__metadata__", "value", "step", "_METADATA", "..")
DTYPES = ("float32", "float64", "float16", ml_dtypes.bfloat16, "int8", "int64", "uint8", "bool")
RARE_DTYPES = ("complex64", "uint16", ml_dtypes.float8_e4m3fn)
SHAPES = ((), (1,), (3,), (2, 3), (2, 1, 2))
EMPTY_SHAPES = ((0,), (2, 0))
VALUES = (
    0, -7, 2**40, 2**70, 0.1, math.inf, math.nan, True, None, "", "text", "é\0", b"bytes", 1j, [], {}, (),
    [1, 2], (1, "a"), {1, 2}, {"v": {}}, {1: "a", "1": "b"}, {"v": [None, {"w": 1}]}, np.float32(0.5), np.int8(3),
)  # fmt: skip
FILES = (
    "config.json", "tokenizer.json", "additional_chat_templates/tools.jinja", "helpers.py", "notes.xyz",
    "mm_projector.bin", "logs/events.out", "README.md",
)  # fmt: skip
ADAPTER_CONFIG = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q"]}


def choose(rng, options):
    return options[rng.integers(len(options))]


def random_tensor(rng):
    dtype = choose(rng, RARE_DTYPES if rng.random() < 0.05 else DTYPES)
    shape = choose(rng, EMPTY_SHAPES if rng.random() < 0.05 else SHAPES)
    return np.asarray(rng.integers(100, size=shape)).astype(dtype)


def random_tree(rng, depth=2):
    kind = rng.integers(5 if depth else 2)
    if kind == 0:
        return random_tensor(rng)
    if kind == 1:
        return choose(rng, VALUES)
    children = [random_tree(rng, depth - 1) for _ in range(rng.integers(1, 4))]
    return children if kind == 2 else {choose(rng, KEYS): child for child in children}


def trained(rng):
    torch.manual_seed(int(rng.integers(1000)))
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(4, 2)).pow(3).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def random_state(seed):
    """Each third is loose data, a training run with loose data beside it, or an adapter."""
    rng = np.random.default_rng(seed)
    state = {choose(rng, KEYS): random_tree(rng) for _ in range(4)} | {"tensor": random_tensor(rng)}
    if seed % 3 == 1:
        state |= trained(rng)
    if seed % 3 == 2:
        state["base_model.model.q.lora_A.weight"] = rng.random((2, 3), "float32")
        state["base_model.model.q.lora_B.weight"] = rng.random((3, 2), "float32")
    return state


def write_source(seed, form, folder):
    """Returns None if that format cannot hold the state."""
    own = folder / "own"
    source = folder / ("source.ckpt" if form == "mindspore" else "source")
    try:
        hp.save(own, random_state(seed))
        if seed % 3 == 2:
            (own / "adapter_config.json").write_text(json.dumps(ADAPTER_CONFIG))
        if form in WRITTEN:
            hp.convert(own, source, to=form)
    except HyperparError:
        return None
    if form in ONLY_READ:
        usual = {name: item for name, item in hp.read(own).items() if isinstance(item, np.ndarray | float | str)}
        usual = {name: item for name, item in usual.items() if np.asarray(item).dtype.isbuiltin == 1}
        if form == "flax":
            source.write_bytes(serialization.msgpack_serialize(usual))
        else:
            torch.save({name: torch.tensor(x) if isinstance(x, np.ndarray) else x for name, x in usual.items()}, source)
    return source


def add_files(seed, source):
    rng = np.random.default_rng(seed)
    files = {name: json.dumps({"seed": seed}) for name in FILES if source.is_dir() and rng.random() < 0.4}
    for name, text in files.items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(text)
    return files


def contents_by_view(path):
    reader = open_checkpoint(path)
    for view in (reader, *reader.other_views()):
        yield {name: read_tensor(view, name) for name in view.metadata.tensors} | dict(view.metadata.values)


def is_same(before, after):
    """A format may store a count as a tensor, or the other way round, but no value may change."""
    if isinstance(before, dict):
        is_alike = isinstance(after, dict) and list(before) == list(after)
        return is_alike and all(is_same(before[key], after[key]) for key in before)
    if isinstance(before, list | tuple):
        return type(before) is type(after) and len(before) == len(after) and all(map(is_same, before, after))
    if isinstance(before, np.ndarray) and isinstance(after, np.ndarray) and before.size != 1:
        return (before.shape, before.dtype, before.tobytes()) == (after.shape, after.dtype, after.tobytes())
    before, after = (x.item() if isinstance(x, np.ndarray | np.generic) and x.size == 1 else x for x in (before, after))
    if isinstance(before, np.ndarray) or isinstance(after, np.ndarray):
        return False
    are_both_nan = before != before and after != after
    return before == after or are_both_nan


def lost_names(before, after, result):
    """An optimizer's record becomes the tool's own settings, which the tests with the real tools compare."""
    for name, item in before.items():
        candidates = (result.renamed.get(name, name), name)
        is_carried = any(new in view and is_same(item, view[new]) for view in after for new in candidates)
        is_record = ".hyperparameters." in name and name in result.renamed
        if not (is_carried or is_record or name in result.left_out):
            yield name, item, [view[new] for view in after for new in candidates if new in view]


def check_conversion(source, files, destination, to):
    try:
        result = hp.convert(source, destination, to=to)
    except HyperparError:
        assert not list(destination.parent.iterdir())
        return "refused"
    before = list(contents_by_view(source))
    after = list(contents_by_view(destination))
    # A source may offer several sets of names, of which the conversion takes one. Each of those holds all of it.
    assert min((list(lost_names(view, after, result)) for view in before), key=len) == []
    for name, text in files.items():
        copy = destination / name
        is_carried = name in result.assets and json.loads(copy.read_text()).items() >= json.loads(text).items()
        assert is_carried or any(name.partition("/")[0] in note for note in result.notes), name
    return "written"


@pytest.mark.parametrize("form", READ)
def test_everything_is_carried_listed_or_refused(tmp_path, form):
    written = Counter()
    first_seed = READ.index(form) * SEEDS
    for seed in range(first_seed, first_seed + SEEDS):
        folder = tmp_path / str(seed)
        source = write_source(seed, form, folder)
        if source is None:
            continue
        files = add_files(seed, source)
        for to in WRITTEN:
            print(f"seed {seed}, {form} to {to}")
            (folder / to).mkdir()
            destination = folder / to / ("out.ckpt" if to == "mindspore" else "out")
            written[to] += check_conversion(source, files, destination, to) == "written"
        shutil.rmtree(folder)
    # Refusing everything would keep the promise too. Only an adapter can become one, and DeepSpeed needs a run.
    assert all(written[to] for to in WRITTEN if to not in ("peft", "deepspeed") or form == "hyperpar"), written
