import mindspore as ms
import pytest

import hyperpar as hp
from tests.support.holder import Holder, key_order, mixture


@pytest.mark.parametrize("wrap", [Holder, hp.PerRank])
def test_tensors_and_values_come_back_in_the_saved_order(tmp_path, wrap):
    saved = mixture(lambda size: ms.Tensor([1.0] * size))
    hp.save(tmp_path, {"data": wrap(saved)})
    loaded = hp.load(tmp_path, {"data": wrap({})})["data"].value
    assert key_order(loaded) == key_order(saved)
    assert type(loaded["web"]) is type(saved["web"])
