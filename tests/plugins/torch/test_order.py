import pytest
import torch

import hyperpar as hp
from tests.support.holder import Holder, key_order, mixture


@pytest.mark.parametrize("wrap", [Holder, hp.PerRank])
def test_tensors_and_values_come_back_in_the_saved_order(tmp_path, wrap):
    saved = mixture(torch.ones)
    hp.save(tmp_path, {"data": wrap(saved)})
    loaded = hp.load(tmp_path, {"data": wrap({})})["data"].value
    assert key_order(loaded) == key_order(saved)
    assert type(loaded["web"]) is type(saved["web"])


def test_a_file_of_torch_save_keeps_its_order(tmp_path):
    saved = mixture(torch.ones)
    torch.save({"data": saved}, tmp_path / "state.pt")
    hp.convert(tmp_path / "state.pt", tmp_path / "converted")
    for name in ("state.pt", "converted"):
        assert key_order(hp.load(tmp_path / name, {"data": Holder({})})["data"].value) == key_order(saved)
