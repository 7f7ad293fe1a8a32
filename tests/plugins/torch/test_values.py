"""PyTorch's own values in a state, and state that grew."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import hyperpar as hp
from hyperpar.errors import MismatchError
from hyperpar.formats.packing import MIN_ITEMS
from hyperpar.runs import open_checkpoint
from hyperpar.state import Branch, kinds, register_kind
from tests.support.growth import *  # noqa: F403
from tests.support.growth import described
from tests.support.holder import Holder
from tests.support.places import assert_comes_back, load_with_report


@pytest.fixture
def make():
    return torch.tensor


@pytest.mark.parametrize(
    ("saved", "other"),
    [
        (torch.bfloat16, torch.float32),
        (torch.qint8, torch.float32),
        (torch.device("cuda", 3), torch.device("cpu")),
        (torch.channels_last, torch.contiguous_format),
        (torch.sparse_coo, torch.strided),
        (torch.Size([2, 3]), torch.Size([])),
        (torch.Size([2]), torch.Size([1, 1, 1])),
        (torch.Size([]), torch.Size([1])),
        ({torch.float16: 2, torch.Size([1]): 3}, {}),
    ],
    ids=repr,
)
def test_a_value_comes_back_wherever_it_sits(tmp_path, saved, other):
    assert_comes_back(tmp_path, saved, other)


def test_a_process_without_pytorch_reads_its_values_and_does_not_import_it(tmp_path):
    hp.save(tmp_path, {"dtype": torch.bfloat16})
    script = "import sys, hyperpar as hp; print(hp.read(sys.argv[1])['dtype'], 'torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True, timeout=60)
    assert output == "torch.dtype(bfloat16) False\n"


def test_a_dtype_in_an_optimizers_group_is_a_required_feature(tmp_path):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD([{"params": model.parameters(), "dtype": torch.bfloat16}], lr=0.1)
    hp.save(tmp_path, {"model": model, "optimizer": optimizer})
    assert open_checkpoint(tmp_path).metadata.requires == ["typed_values"]


def test_a_version_loads_into_a_string(tmp_path):
    hp.save(tmp_path, {"version": torch.__version__})
    loaded, report = load_with_report(tmp_path, {"version": ""})
    assert (loaded["version"], report.notes) == (str(torch.__version__), ())


@pytest.mark.parametrize("wrap", [list, Holder, hp.PerRank])
def test_a_list_of_parameters_does_not_shrink(tmp_path, wrap):
    def parameters(count):
        return {"parameters": wrap([torch.nn.Parameter(torch.ones(1)) for _ in range(count)])}

    hp.save(tmp_path, parameters(MIN_ITEMS))
    with pytest.raises(MismatchError, match=f"{MIN_ITEMS}: missing"):
        hp.load(tmp_path, parameters(MIN_ITEMS + 1))


def test_a_model_is_not_loaded_into_none(tmp_path):
    hp.save(tmp_path, {"step": 1, "model": torch.nn.Linear(1, 1)})
    with pytest.raises(MismatchError, match=r"model\.weight: stored, but unused"):
        hp.load(tmp_path, {"step": 0, "model": None})


def test_a_long_list_of_any_tensors_loads(tmp_path):
    weight = torch.ones(2, 3, requires_grad=True)
    odd = [weight.sum(), weight.detach().T, torch.ones(2, dtype=torch.bfloat16), torch.tensor([1j]).conj()]
    saved = [torch.tensor([True]) for _ in range(MIN_ITEMS)] + odd
    hp.save(tmp_path, {"own": hp.PerRank(saved)})
    for fresh in ([], [torch.zeros_like(tensor) for tensor in saved]):
        assert described(hp.load(tmp_path, {"own": hp.PerRank(fresh)})["own"].value) == described(saved)
    assert type(hp.read(tmp_path)["own"][0][0]) is np.ndarray


def test_a_ranks_optimizer_finds_its_parameters_in_a_long_list(tmp_path):
    def own(steps):
        parameters = [torch.nn.Parameter(torch.ones(1)) for _ in range(MIN_ITEMS)]
        optimizer = torch.optim.SGD(parameters, lr=0.1, momentum=0.9)
        for _ in range(steps):
            sum(parameters).backward()
            optimizer.step()
        return hp.PerRank({"parameters": parameters, "optimizer": optimizer})

    saved = own(steps=2)
    hp.save(tmp_path, {"own": saved})
    loaded = hp.load(tmp_path, {"own": own(steps=0)})["own"]
    torch.testing.assert_close(*(held.value["optimizer"].state_dict()["state"] for held in (loaded, saved)))


def test_a_script_teaches_a_tensor_subclass_and_an_optimizer(tmp_path, monkeypatch):
    class Measured(torch.Tensor):
        unit = "m"

    class Counting(torch.optim.SGD):
        count = 0

    def expand_measured(tensor):
        def rebuild(loaded):
            tensor.unit = loaded["unit"]
            return tensor

        return Branch({"data": tensor.as_subclass(torch.Tensor), "unit": tensor.unit}, rebuild)

    def expand_counting(optimizer):
        def rebuild(loaded):
            optimizer.count = loaded["count"]
            return optimizer

        return Branch({"count": optimizer.count}, rebuild)

    def state(number):
        lengths = {name: torch.full((2,), float(number)).as_subclass(Measured) for name in "ab"}
        return {**lengths, "optimizer": Counting([torch.zeros(1)], lr=0.1)}

    monkeypatch.setattr(kinds, "_registered", {})
    register_kind(Measured, expand_measured)
    register_kind(Counting, expand_counting)
    saved = state(3)
    saved["b"].unit = "km"
    saved["optimizer"].count = 4
    hp.save(tmp_path, saved)
    loaded = hp.load(tmp_path, state(0))
    assert (loaded["b"].tolist(), loaded["b"].unit, loaded["optimizer"].count) == ([3, 3], "km", 4)
