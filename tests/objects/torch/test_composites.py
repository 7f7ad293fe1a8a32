"""Tensor subclasses that list their inner tensors, from torchao, in one process and on several."""

import sys
from pathlib import Path

import pytest

import hyperpar as hp
from hyperpar.errors import MismatchError
from hyperpar.testing import run_ranks

torch = pytest.importorskip("torch")
pytest.importorskip("torchao")

from torchao import quantization  # noqa: E402
from torchao.optim.subclass_8bit import OptimState8bit  # noqa: E402

from tests.objects.torch import job_composites as job  # noqa: E402


@pytest.mark.parametrize("kind", job.KINDS)
def test_a_subclass_is_loaded_in_place(kind, tmp_path):
    saved = job.KINDS[kind](job.weight(0))
    target = job.KINDS[kind](job.weight(1))
    hp.save(tmp_path / "c", {"w": saved})
    state = {"w": target}
    hp.load(tmp_path / "c", state)
    assert state["w"] is target
    job.assert_same(target, saved)


def quantized_model(seed, config):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
    quantization.quantize_(model, config)
    model[1].weight = model[0].weight
    return model


def test_a_quantized_model_keeps_its_outputs_and_its_ties(tmp_path):
    saved = quantized_model(0, quantization.Int8WeightOnlyConfig())
    target = quantized_model(1, quantization.Int8WeightOnlyConfig())
    hp.save(tmp_path / "c", {"model": saved})
    hp.load(tmp_path / "c", {"model": target})
    inputs = torch.randn(3, 64)
    assert torch.equal(target(inputs), saved(inputs))
    assert target[1].weight is target[0].weight
    stored_bytes = sum(file.stat().st_size for file in (tmp_path / "c").glob("*.safetensors"))
    assert stored_bytes < 2 * 64 * 64


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"signed": False}, "context.0 is True, not False"), ({"signed": True, "block_size": 128}, "w.scale")],
)
def test_another_encoding_is_refused_and_changes_nothing(arguments, message, strict, tmp_path):
    hp.save(tmp_path / "c", {"w": job.KINDS["adam8"](job.weight(0))})
    target = OptimState8bit.zeros(job.SHAPE, **arguments)
    with pytest.raises(MismatchError, match=message):
        hp.load(tmp_path / "c", {"w": target}, strict=strict)
    assert not target.codes.any()


def test_a_float8_training_weight_is_stored_as_the_plain_one(tmp_path):
    hp.save(tmp_path / "plain", {"w": job.weight(0)})
    wrapped = job.KINDS["float8 training"](job.weight(1))
    wrapped._precomputed_scale = torch.tensor(3.0)
    state = {"w": wrapped}
    hp.load(tmp_path / "plain", state)
    assert state["w"] is wrapped
    assert wrapped._precomputed_scale is None
    hp.save(tmp_path / "wrapped", state)
    assert torch.equal(torch.tensor(hp.read(tmp_path / "wrapped")["w"]), job.weight(0))


class Scaled(torch.Tensor):
    """Its values are `data * factor`. Only a running one knows its greatest value."""

    def __new__(cls, data, factor, greatest=None):
        tensor = cls._make_wrapper_subclass(cls, data.shape, dtype=data.dtype)
        vars(tensor).update(inner=data, factor=factor, _greatest=greatest)
        return tensor

    def __tensor_flatten__(self):
        return ["inner"] if self._greatest is None else ["inner", "_greatest"], self.factor

    @staticmethod
    def __tensor_unflatten__(inner, factor, shape, strides):
        return Scaled(inner["inner"], factor, inner.get("_greatest"))

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.detach.default:
            return Scaled(args[0].inner, args[0].factor, args[0]._greatest)
        return function(*[each.inner * each.factor if isinstance(each, Scaled) else each for each in args])


def test_a_wrapper_that_changes_the_values_is_not_taken_for_its_inner_tensor(tmp_path):
    hp.save(tmp_path / "plain", {"w": torch.ones(2)})
    with pytest.raises(MismatchError, match=r"w\.inner: missing"):
        hp.load(tmp_path / "plain", {"w": Scaled(torch.zeros(2), 2)})


def test_a_fresh_subclass_gains_the_scalar_of_a_running_one(tmp_path):
    hp.save(tmp_path / "c", {"w": Scaled(torch.ones(2), 2, torch.tensor(2.0))})
    target = Scaled(torch.zeros(2), 2)
    hp.load(tmp_path / "c", {"w": target})
    assert (target.inner.tolist(), target._greatest.item()) == ([1, 1], 2)


def test_the_layout_of_a_quantized_model_has_the_weights_own_shapes():
    model = quantized_model(0, quantization.Int8WeightOnlyConfig())
    assert hp.get_current_layout(model)["0"]["0.weight"]["full_shape"] == [64, 64]


def test_training_of_quantized_weights_resumes_exactly(tmp_path):
    model, optimizer = job.trainer(0)
    job.train(model, optimizer, range(2))
    hp.save(tmp_path / "c", {"model": model, "optimizer": optimizer})
    fresh_model, fresh_optimizer = job.trainer(1)
    hp.load(tmp_path / "c", {"model": fresh_model, "optimizer": fresh_optimizer})
    assert "optimizer.exp_avg.0.weight" in hp.read(tmp_path / "c")
    assert job.train(fresh_model, fresh_optimizer, range(2, 4)) == job.train(model, optimizer, range(2, 4))


def test_two_ranks_then_four_then_one(tmp_path):
    script = Path(__file__).with_name("job_composites.py")
    for world_size, phase in (2, "save"), (4, "load"):
        outputs = run_ranks([sys.executable, script, phase, tmp_path], world_size, timeout=280)
        assert [output.split()[-1] for output in outputs] == ["passed"] * world_size
    for kind, dim in job.RESHARDABLE:
        target = job.KINDS[kind](job.weight(1))
        hp.load(tmp_path / f"{kind}-{dim}", {"w": target})
        job.assert_same(target, job.KINDS[kind](job.weight(0)))
