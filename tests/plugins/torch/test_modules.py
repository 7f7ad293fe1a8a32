from itertools import permutations

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper

import hyperpar as hp
from hyperpar.checkpoint.rules import Rename
from hyperpar.errors import InvalidValueError

PLATFORM = hp.get_platform("torch")


class Net(nn.Module):
    def __init__(self, wrap=lambda module: module):
        super().__init__()
        self.module = wrap(nn.Linear(2, 2, bias=False))
        self._orig_mod = wrap(nn.Linear(2, 2, bias=False))
        self.tied = self.module
        self.register_buffer("count", torch.randn(()))
        self.register_buffer("scratch", torch.zeros(1), persistent=False)


def compiled(module):
    return torch.compile(module, backend="eager")


WRAPPERS = [nn.DataParallel, compiled, checkpoint_wrapper, offload_wrapper]


def round_trip(source, target, path):
    hp.save(path / "saved", {"model": source})
    assert hp.load(path / "saved", {"model": target})["model"] is target


@pytest.mark.parametrize(("outer", "inner"), list(permutations(WRAPPERS, 2)))
def test_wrappers_lose_their_names_and_look_alikes_keep_theirs(outer, inner):
    model = outer(inner(Net(lambda module: inner(outer(module)))))
    assert set(PLATFORM.expand(model).children) == {"count", "module.weight", "_orig_mod.weight", "tied.weight"}
    assert [name for name, _ in PLATFORM.named_parameters(model)] == ["module.weight", "_orig_mod.weight"]


def test_a_wrapped_model_loads_into_a_bare_one(tmp_path):
    source, target = Net(), Net()
    round_trip(compiled(nn.DataParallel(source)), target, tmp_path)
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)


class Counting(nn.Linear):
    seen = 0

    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]


def test_extra_state_is_restored_through_wrappers(tmp_path):
    source, target = Counting(2, 2), Counting(2, 2)
    source.seen = 7
    round_trip(source, nn.DataParallel(checkpoint_wrapper(target)), tmp_path)
    assert target.seen == 7
    assert torch.equal(target.weight, source.weight)


def test_copies_made_by_a_hook_reach_the_parameters(tmp_path):
    source, target = nn.Linear(2, 2), nn.Linear(2, 2)
    target.register_state_dict_post_hook(lambda _, state, *rest: state.update(weight=state["weight"].clone()))
    round_trip(source, target, tmp_path)
    assert torch.equal(target.weight, source.weight)


def test_load_hooks_see_the_loaded_values(tmp_path):
    source, target, seen = nn.Linear(2, 2), nn.Linear(2, 2), []
    target.register_load_state_dict_post_hook(lambda module, _: seen.append(module.bias.tolist()))
    round_trip(source, target, tmp_path)
    assert seen == [source.bias.tolist()]


def test_a_state_dict_without_options_works(tmp_path):
    class Plain(nn.Linear):
        def state_dict(self):
            return super().state_dict()

    source, target = Plain(2, 2), Plain(2, 2)
    round_trip(source, target, tmp_path)
    assert torch.equal(target.weight, source.weight)


def test_names_that_collide_without_wrappers_are_refused():
    model = nn.DataParallel(nn.Linear(2, 2))
    model.register_buffer("bias", torch.zeros(2))
    with pytest.raises(InvalidValueError, match="both 'bias'"):
        PLATFORM.expand(model)


def test_parameters_need_a_module():
    with pytest.raises(InvalidValueError, match="found a int"):
        PLATFORM.named_parameters(3)


class Counters:
    """A fresh one holds one zero under both names."""

    def __init__(self):
        self.counts = dict.fromkeys(["seen", "used"], torch.tensor(0))

    def state_dict(self):
        return self.counts

    def load_state_dict(self, counts):
        self.counts = counts


def test_tied_scalars_stay_tied_under_an_unrelated_rule(tmp_path):
    rules = [Rename("w", "weight")]
    saved = Counters()
    saved.counts["seen"].add_(3)
    hp.save(tmp_path, {"counters": saved, "w": torch.ones(2)}, rules=rules)
    counts = hp.load(tmp_path, {"counters": Counters(), "w": torch.zeros(2)}, rules=rules)["counters"].counts
    assert counts["seen"] is counts["used"]
    assert counts["seen"].item() == 3
