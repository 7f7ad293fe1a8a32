from contextlib import suppress

import pytest


@pytest.fixture(autouse=True, scope="session")
def _first_operation():
    """On NumPy 2, one of MindSpore's first operations raises. The jobs' own processes get no such help."""
    import mindspore as ms

    with suppress(SystemError):
        ms.Tensor([1.0]).view(ms.int32)
