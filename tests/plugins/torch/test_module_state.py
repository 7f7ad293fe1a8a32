"""What a module holds beyond parameters and buffers of a fixed shape."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import hyperpar as hp
from hyperpar.errors import InvalidValueError, MismatchError


def load(path, state, **options):
    reports = []
    hp.load(path, state, on_report=reports.append, **options)
    return reports[0]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("angles", self.initial_angles(), persistent=False)

    def initial_angles(self):
        return 1 / torch.arange(1.0, 9.0)


class ResettableRotary(Rotary):
    def reset_parameters(self):
        self.angles = self.initial_angles()


class RandomFeatures(Rotary):
    def initial_angles(self):
        return torch.rand(8) + random.random() + np.random.rand()

    def reset_parameters(self):
        self.angles.copy_(self.initial_angles())


class Net(nn.Module):
    def __init__(self, rotary):
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.rotary = rotary()
        self.last = nn.Linear(8, 8)

    def forward(self, inputs):
        return self.last(self.first(inputs) * self.rotary.angles)


def emptied(rotary):
    with torch.device("meta"):
        return Net(rotary).to_empty(device="cpu")


ROTARIES = [Rotary, ResettableRotary, RandomFeatures]
ORDINARY_WAYS = {
    "constructed": Net,
    "copied": lambda rotary: copy.deepcopy(Net(rotary)),
    "converted": lambda rotary: Net(rotary).half().float(),
    "wrapped": lambda rotary: checkpoint_wrapper(nn.DataParallel(Net(rotary))),
}


@pytest.fixture
def saved(tmp_path):
    model = Net(Rotary)
    hp.save(tmp_path, model)
    return model


@pytest.mark.parametrize("rotary", ROTARIES)
@pytest.mark.parametrize("build", ORDINARY_WAYS.values(), ids=ORDINARY_WAYS)
def test_a_sound_buffer_is_kept_without_a_warning(tmp_path, saved, rotary, build):
    model = build(rotary)
    for _ in range(2):
        report = load(tmp_path, model)
        assert (report.kept, report.notes) == (("rotary.angles",), ())


@pytest.mark.parametrize("rotary", ROTARIES)
@pytest.mark.parametrize("leftover", [0.0, 0.5])
def test_a_blank_buffer_is_named_at_each_load_until_it_is_written(tmp_path, saved, rotary, leftover):
    model = emptied(rotary)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.fill_(leftover)  # `data` keeps no count of writes
    for _ in range(2):
        [note] = load(tmp_path, model).notes
        assert note.startswith("rotary.angles: no checkpoint holds")

    model.rotary.angles.data.copy_(saved.rotary.angles)
    assert load(tmp_path, model).notes == ()


@pytest.mark.parametrize("rotary", ROTARIES)
def test_a_buffer_that_is_written_before_the_load_gives_the_right_output(tmp_path, saved, rotary):
    model = emptied(rotary)
    model.rotary.angles.copy_(saved.rotary.angles)
    assert load(tmp_path, model).notes == ()
    assert_same(model(torch.ones(8)), saved(torch.ones(8)))


def test_an_initializer_shows_a_buffer_that_was_forgotten_when_the_weights_were_not(tmp_path, saved):
    model = emptied(ResettableRotary)
    model.rotary.angles.data.zero_()
    model.first.reset_parameters()
    model.last.reset_parameters()
    assert "rotary.angles" in load(tmp_path, model).notes[0]
    assert load(tmp_path, model, ignore="*.angles").notes == ()
    model.rotary.reset_parameters()
    assert load(tmp_path, model).notes == ()


UNUSUAL_BUFFERS = {
    "sparse": lambda: torch.eye(2).to_sparse(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    "lazy": nn.UninitializedBuffer,
    "expanded": lambda: torch.arange(3).expand(2, 3),
    "conjugated": lambda: torch.ones(2, dtype=torch.complex64).conj(),
    "narrow": lambda: torch.ones(3, dtype=torch.float8_e4m3fn),
    "scalar": lambda: torch.tensor(True),
    "mask": lambda: torch.full((4, 4), -torch.inf).triu(1),
}


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize("make", UNUSUAL_BUFFERS.values(), ids=UNUSUAL_BUFFERS)
def test_a_buffer_that_is_kept_may_be_of_any_kind(tmp_path, saved, make):
    models = Net(Rotary), emptied(Rotary)
    for model in models:
        model.first.register_buffer("unusual", make(), persistent=False)
    sound, blank = (load(tmp_path, model) for model in models)
    assert sound.notes == ()
    assert sound.kept == blank.kept == ("first.unusual", "rotary.angles")


def test_a_buffer_on_meta_is_named(tmp_path, saved):
    model = Net(Rotary)
    model.rotary.to("meta")
    assert "still on meta" in load(tmp_path, model).notes[0]
    model.rotary.to_empty(device="cpu").angles.copy_(saved.rotary.angles)
    assert load(tmp_path, model).notes == ()


def test_asking_an_initializer_changes_neither_the_model_nor_a_generator(tmp_path, saved):
    class Careless(Net):
        def _init_weights(self, module):
            self.calls.append(module)
            nn.init.normal_(self.first.weight)
            self.clear()

    model = Careless(RandomFeatures)
    model.calls = []
    model.clear = model.last.weight.data.zero_

    def generators():
        return repr((torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:]))

    angles, before = model.rotary.angles.clone(), generators()
    load(tmp_path, model)
    assert (generators(), model.calls) == (before, [])
    assert_same((model.state_dict(), model.rotary.angles), (saved.state_dict(), angles))


def test_a_stored_buffer_that_the_module_does_not_persist_is_unused(tmp_path):
    hp.save(tmp_path, {"angles": torch.zeros(8)})
    with pytest.raises(MismatchError, match="angles: stored, but unused"):
        hp.load(tmp_path, Rotary())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripted_and_inference_modules_load(tmp_path, saved):
    with torch.inference_mode():
        for_inference = Net(Rotary)
    # Scripting makes every buffer persistent.
    for model, ignore in ((torch.jit.script(Net(Rotary)), "*.angles"), (for_inference, ())):
        assert load(tmp_path, model, ignore=ignore).notes == ()
        assert_same(model.first.weight, saved.first.weight)


def per_channel_fake_quantize(kind=quantization.FakeQuantize):
    observer = quantization.MovingAveragePerChannelMinMaxObserver
    return kind(observer, -128, 127, dtype=torch.qint8, qscheme=torch.per_channel_symmetric)


class Collector(nn.Module):
    """Has no code to load a buffer of another shape."""

    def __init__(self, first):
        super().__init__()
        self.register_buffer("seen", first)

    def forward(self, inputs):
        self.seen = inputs if self.seen is None else torch.cat([self.seen, inputs])
        return self.seen.sum()


class Queue(Collector):
    def _load_from_state_dict(self, state, prefix, *rest):
        self.seen = torch.empty_like(state[f"{prefix}seen"])
        super()._load_from_state_dict(state, prefix, *rest)


def hooked_queue():
    def resize(module, state, prefix, *_):
        module.seen.resize_(state[f"{prefix}seen"].shape)

    queue = Collector(torch.ones(2, 4))
    queue.register_load_state_dict_pre_hook(resize)
    return queue


class History(nn.Module):
    def __init__(self):
        super().__init__()
        self.history = {"sums": [], "last": None, "all": torch.ones(1)}

    def forward(self, inputs):
        result = sum(self.history["sums"]) + self.history["all"].sum()
        self.history["sums"].append(inputs.sum())
        self.history |= {"last": inputs, "all": torch.cat([self.history["all"], inputs[0]]), "count": len(inputs)}
        return result

    def get_extra_state(self):
        return self.history

    def set_extra_state(self, history):
        self.history = history


GROWING = {
    "per channel": quantization.PerChannelMinMaxObserver,
    "histogram": quantization.HistogramObserver,
    "fake quantize": per_channel_fake_quantize,
    "fused fake quantize": lambda: per_channel_fake_quantize(quantization.FusedMovingAvgObsFakeQuantize),
    "none": lambda: Collector(None),
    "empty": lambda: Collector(torch.empty(0)),
    "resizing loader": lambda: Queue(torch.ones(2, 4)),
    "resizing hook": hooked_queue,
    "extra state": History,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stop", [0, 2])
@pytest.mark.parametrize("wrap", [lambda model: model, hp.PerRank], ids=["shared", "per_rank"])
@pytest.mark.parametrize("make", GROWING.values(), ids=GROWING)
def test_a_module_that_has_grown_resumes_exactly(tmp_path, make, wrap, stop):
    batches = list(torch.randn(4, 3, 4))
    unbroken, stopped, resumed = (nn.Sequential(checkpoint_wrapper(make())) for _ in range(3))
    expected = [unbroken(batch) for batch in batches]
    found = [stopped(batch) for batch in batches[:stop]]
    hp.save(tmp_path, {"model": wrap(stopped)})
    assert load(tmp_path, {"model": wrap(resumed)}).notes == ()
    assert_same(found + [resumed(batch) for batch in batches[stop:]], expected)
    assert_same(resumed.state_dict(), unbroken.state_dict())
    assert_same([stopped(batch) for batch in batches[stop:]], expected[stop:])


def test_grown_buffers_load_from_a_file_of_torch_save(tmp_path):
    saved, fresh = (nn.Sequential(per_channel_fake_quantize(), Collector(None)) for _ in range(2))
    saved(torch.randn(3, 4))
    torch.save(saved.state_dict(), tmp_path / "model.pt")
    hp.load(tmp_path / "model.pt", fresh)
    assert_same(fresh.state_dict(), saved.state_dict())


class Upgrading(Collector):
    def _load_from_state_dict(self, state, prefix, *rest):
        state.pop(f"{prefix}old", None)
        super()._load_from_state_dict(state, prefix, *rest)


STRICT = {
    "buffer": lambda size: Collector(torch.zeros(size)),
    "buffer beside a loader": lambda size: Upgrading(torch.zeros(size)),
    "batch norm": lambda size: nn.BatchNorm1d(size, affine=False),
    "batch norm without statistics": lambda size: nn.BatchNorm1d(3, track_running_stats=size > 1),
    "empty parameter": lambda size: nn.ParameterList([torch.zeros(size - 1)]),
}


@pytest.mark.parametrize("make", STRICT.values(), ids=STRICT)
def test_anything_else_of_the_wrong_shape_is_refused_before_any_change(tmp_path, make):
    saved, fresh = (nn.Sequential(nn.Linear(4, 4), per_channel_fake_quantize(), make(size)) for size in (3, 1))
    saved[1](torch.randn(3, 4))
    hp.save(tmp_path, saved)
    before = copy.deepcopy(fresh.state_dict())
    with pytest.raises(MismatchError, match=r"- 2\."):
        hp.load(tmp_path, fresh)
    assert_same(fresh.state_dict(), before)


def test_trainable_runs_post_hooks_and_warns_of_extra_state(tmp_path):
    saved, fresh = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False), History()) for _ in range(2))
    saved(torch.ones(3, 4))
    seen = []
    fresh[0].register_load_state_dict_post_hook(lambda module, _: seen.append(module.bias.tolist()))
    hp.save(tmp_path / "part", hp.Trainable(saved))
    assert load(tmp_path / "part", hp.Trainable(fresh)).notes[0].startswith("2._extra_state: Trainable does not")
    assert seen == [saved[0].bias.tolist()]

    hp.save(tmp_path / "whole", saved, ignore="1")
    assert load(tmp_path / "whole", fresh, ignore="1").notes == ()
    assert_same(fresh[2].history, saved[2].history)


class Scaled(nn.Linear):
    """Saves a scale, and has no code to load it."""

    scale = 1.0

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[f"{prefix}scale"] = torch.as_tensor(self.scale)


class ScaledWithAnotherLoader(Scaled):
    def _load_from_state_dict(self, *args):
        super()._load_from_state_dict(*args)


class OnlyGets(nn.Linear):
    def get_extra_state(self):
        return 1


class TakesScale(Scaled):
    def _load_from_state_dict(self, state, prefix, *rest):
        self.scale = state.pop(f"{prefix}scale").item()
        super()._load_from_state_dict(state, prefix, *rest)


@pytest.mark.parametrize("layer", [Scaled, ScaledWithAnotherLoader, OnlyGets])
def test_an_entry_that_cannot_be_loaded_is_refused_at_the_save(tmp_path, layer):
    saved, fresh = (nn.Sequential(nn.Linear(2, 2), checkpoint_wrapper(layer(2, 2))) for _ in range(2))
    with pytest.raises(InvalidValueError, match=r"1\.(scale|_extra_state): .* cannot take that back"):
        hp.save(tmp_path, saved)
    hp.save(tmp_path, saved, ignore="1")
    hp.load(tmp_path, fresh, ignore="1")
    assert_same(fresh[0].weight, saved[0].weight)


@pytest.mark.parametrize(("layer", "make"), [(TakesScale, float), (Scaled, torch.tensor)])
def test_an_added_entry_loads_through_the_modules_code_or_in_place(tmp_path, caplog, layer, make):
    saved, fresh = layer(2, 2), layer(2, 2)
    saved.scale, fresh.scale = make(3.0), make(1.0)
    hp.save(tmp_path, saved)
    hp.load(tmp_path, fresh)
    assert (fresh.scale, caplog.messages) == (3, [])


def test_an_entry_that_the_modules_code_discards_is_warned_of(tmp_path, caplog):
    saved, fresh = Scaled(2, 2), Scaled(2, 2)
    saved.scale = 3.0
    for model in (saved, fresh):
        model.register_load_state_dict_pre_hook(lambda _, state, *rest: state.pop("scale"))
    hp.save(tmp_path, saved)
    hp.load(tmp_path, fresh)
    assert caplog.messages[0].startswith("scale: load_state_dict was given the stored values")


@pytest.mark.parametrize("shape", [(), (0,), (1,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_a_placeholder_can_still_be_resized_after_a_save_and_a_load(tmp_path, shape, dtype):
    """An observer does that to its scale, whatever object has put that in the state."""
    saved, loaded = torch.ones(shape, dtype=dtype), torch.zeros(shape, dtype=dtype)
    hp.save(tmp_path / "blocking", {"scale": saved})
    hp.save_async(tmp_path / "async", {"scale": saved}).result()
    hp.load(tmp_path / "async", {"scale": loaded})
    assert torch.equal(loaded, saved)
    assert saved.resize_(64).shape == loaded.resize_(64).shape == (64,)
