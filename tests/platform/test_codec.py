import json
import random
import struct
from collections import Counter, OrderedDict, defaultdict

import numpy as np
import pytest

from hyperpar import dtypes
from hyperpar.errors import InvalidValueError
from hyperpar.platform import codec

NAN_WITH_PAYLOAD = struct.unpack(">d", bytes.fromhex("7ff8000000000123"))[0]
LEAVES = [
    *(None, True, False, 0, -1, 2**53, -(2**53) + 1, 2**127 + 1, -(2**64)),
    *(0.0, -0.0, 1.0, 0.1, 1e300, 1e16, 5e-324, float("inf"), -float("inf"), NAN_WITH_PAYLOAD, complex(1, -0.0)),
    *("", "é😀\0", "\ud800", b"", b"\xff\0", np.float32(0.1), np.float64(0.1), np.int64(2**62 + 1), np.bool_(True)),
]


def exact(value):
    """Equal only for values with the same types, order and bits."""
    if isinstance(value, np.ndarray | np.generic):
        body = value.dtype, value.shape, value.tobytes()
    elif isinstance(value, float | complex):
        body = np.array(value).tobytes()
    elif isinstance(value, dict):
        body = [(exact(key), exact(item)) for key, item in value.items()]
    elif isinstance(value, list | tuple):
        body = [exact(item) for item in value]
    else:
        body = value
    return type(value), body


def round_trip(value):
    return codec.loads(codec.dumps(value))


@pytest.mark.parametrize(
    "value",
    [
        *LEAVES,
        *({1: 0}, {"1": 0, 1: 1, (1, None): 2}, {"tuple": [1]}, (), [()], {1, 2}, frozenset("ab"), bytearray(b"a")),
        *(OrderedDict(b=1, a=2), Counter("aab"), np.zeros((0, 3)), np.array(2), np.arange(6).reshape(2, 3).T),
    ],
    ids=lambda value: type(value).__name__,  # a set prints differently in each process, and workers must agree on ids
)
def test_values_keep_their_types_and_bits(value):
    assert exact(round_trip(value)) == exact(value)
    json.loads(codec.dumps(value), parse_constant=pytest.fail)


def test_random_nests():
    generator = random.Random(0)

    def nest(depth):
        kind = generator.choice([None, list, tuple, dict]) if depth else None
        if kind is None:
            return generator.choice(LEAVES)
        items = [nest(depth - 1) for _ in range(generator.randrange(4))]
        return (
            dict(zip(generator.sample([1, "1", None, b"1", (1,)], len(items)), items, strict=True))
            if kind is dict
            else kind(items)
        )

    for _ in range(300):
        value = nest(4)
        assert exact(round_trip(value)) == exact(value)


@pytest.mark.parametrize("name", dtypes.DTYPES)
def test_arrays_of_every_dtype_come_back_writable(name):
    array = np.arange(1, 7).reshape(2, 3).astype(dtypes.numpy_dtype(name))
    decoded = round_trip(array)
    assert exact(decoded) == exact(array)
    assert decoded.flags.writeable


def test_big_endian_arrays_keep_their_values():
    assert round_trip(np.array([1, 256], ">i4")).tolist() == [1, 256]


def test_equal_sets_encode_equally():
    assert list({0, 8}) != list({8, 0})
    assert codec.dumps({0, 8}) == codec.dumps({8, 0})


@pytest.mark.parametrize(
    "value",
    [object(), print, defaultdict(list), np.array([None]), np.ma.array([1])],
    ids=lambda value: type(value).__name__,
)
def test_what_would_come_back_changed_is_refused(value):
    with pytest.raises(InvalidValueError, match=r"cannot encode|not supported"):
        codec.dumps({"nested": [value]})


def test_a_cycle_is_refused():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(InvalidValueError, match="contains itself"):
        codec.dumps(cycle)


@pytest.mark.parametrize("wrap", [list, tuple])
@pytest.mark.parametrize("leaf", [0, 1j, complex("inf")])
def test_the_deepest_value_that_encodes_also_decodes(wrap, leaf):
    value = leaf
    for _ in range(codec.MAX_DEPTH):
        value = wrap([value])
    assert round_trip(value) == value


@pytest.mark.parametrize(
    "encoded",
    [
        {},
        {"pickle": "gAQu"},
        {"int": "zz"},
        {"float": "00"},
        {"bytes": "*"},
        {"dict": [[[], 1]]},
        {"tuple": 1},
        {"array": ["object", [1], "AAAAAAAAAAA="]},
        {"array": ["float32", [2], "AAAAAA=="]},
        json.loads("[" * 100 + "]" * 100),
    ],
    ids=lambda encoded: str(encoded)[:30],
)
def test_malformed_input_is_a_clear_error(encoded):
    with pytest.raises(InvalidValueError, match="not a validly encoded value"):
        codec.decode(encoded)
