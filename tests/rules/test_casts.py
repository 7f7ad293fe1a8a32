import itertools
import math
import tracemalloc

import numpy as np
import pytest

import hyperpar as hp
from hyperpar import dtypes
from hyperpar.checkpoint.rules import Cast, Rename, Transpose
from hyperpar.rules.casting import cast, family

BFLOAT16 = dtypes.numpy_dtype("bfloat16")


def test_a_cast_must_be_asked_for_and_is_reported(tmp_path):
    kernel = np.array([[1.0, 1 + 3 / 512, np.inf], [np.nan, -0.0, 1e-45]], "float32")
    hp.save(tmp_path, {"kernel": kernel, "count": np.array([7])})
    state, reports = {"weight": np.zeros((3, 2), BFLOAT16), "count": np.array([0])}, []
    rules = [Rename("weight", "kernel"), Transpose("kernel")]
    with pytest.raises(hp.HyperparError, match="ask for a cast"):
        hp.load(tmp_path, state, rules=rules)
    with pytest.raises(hp.HyperparError, match=r"kernel to be float16\[2, 3\], the checkpoint has float32"):
        hp.load(tmp_path, state, rules=[*rules, Cast("*", "float16")])
    for last in (Cast("*", "float32"), Cast("*")):
        hp.load(tmp_path, state, rules=[*rules, last], on_report=reports.append)
        np.testing.assert_array_equal(state["weight"].T.astype("f4"), [[1, 1 + 1 / 128, np.inf], [np.nan, 0, 0]])
        assert reports[-1].cast == {"weight": ("float32", "bfloat16")}
        assert (reports[-1].exact, reports[-1].renamed) == (("count",), {"weight": ("kernel",)})


def test_an_integer_that_does_not_fit_changes_nothing(tmp_path):
    hp.save(tmp_path, {"first": np.array([4]), "count": np.array([3, 2**33 + 5])})
    state = {"first": np.zeros(1, "int32"), "count": np.zeros(2, "int32")}
    with pytest.raises(hp.HyperparError, match="count holds the int64 value 8589934597, which does not fit int32"):
        hp.load(tmp_path, state, rules=[Cast("*")])
    assert state["first"] == 0
    assert hp.load(tmp_path, state, rules=[Cast("*")], ignore=["count"])["first"] == 4


def test_a_save_that_would_overflow_leaves_no_checkpoint(tmp_path):
    with pytest.raises(hp.HyperparError, match=r"w holds the float32 value 70000\.0, which does not fit float16"):
        hp.save(tmp_path / "c", {"w": np.array(7e4, "float32")}, rules=[Cast("w", "float16")])
    assert not (tmp_path / "c").exists()


def test_infinity_does_not_become_nan():
    with pytest.raises(hp.HyperparError, match="inf"):
        cast(np.array([np.inf], BFLOAT16), "bfloat16", "float8_e4m3fn", "w")


def test_whatever_is_not_rounding_is_exact_or_refused():
    """Python compares integers and floats exactly."""
    edges = [
        sign * 2**power + step
        for power in (0, 7, 8, 11, 24, 31, 32, 53, 63, 64)
        for sign in (1, -1)
        for step in (-1, 0, 1)
    ]
    names = ["bool", "uint8", "int8", "int32", "uint32", "int64", "uint64", "bfloat16", "float16", "float32", "float64"]

    def held(number, name):
        try:
            with np.errstate(all="ignore"):
                if "int" in name and not np.iinfo(name).min <= number <= np.iinfo(name).max:
                    return None
                array = np.array(float(number) if "float" in name else number).astype(dtypes.numpy_dtype(name))
        except (OverflowError, ValueError):
            return None
        return array if array.item() == number else None

    for source, target in itertools.permutations(names, 2):
        for number in () if family(source) == family(target) == "float" else (*edges, 0.5, math.inf):
            if (array := held(number, source)) is None:
                continue
            if (expected := held(number, target)) is None:
                with pytest.raises(hp.HyperparError, match="does not fit"):
                    cast(array, source, target, "w")
            else:
                assert cast(array, source, target, "w").tobytes() == expected.tobytes(), (number, source, target)


def test_casts_take_bounded_memory(tmp_path):
    weight, rules = np.ones((4096, 8192), "float32"), [Cast("w", "bfloat16")]
    tracemalloc.start()
    try:
        hp.save(tmp_path, {"w": weight}, rules=rules)
        weight[:] = 0
        hp.load(tmp_path, {"w": weight}, rules=rules)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < weight.nbytes / 2
    assert weight.min() == 1
