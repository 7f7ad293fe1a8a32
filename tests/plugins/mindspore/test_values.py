"""MindSpore's own values in a state, and state that grew."""

import mindspore as ms
import pytest

from tests.support.growth import *  # noqa: F403
from tests.support.places import assert_comes_back


@pytest.fixture
def make():
    return ms.Tensor


@pytest.mark.parametrize("saved", [ms.float16, ms.bfloat16, ms.bool_, ms.uint8, ms.string], ids=str)
def test_a_dtype_comes_back_wherever_it_sits(tmp_path, saved):
    assert_comes_back(tmp_path, saved, ms.float32)
