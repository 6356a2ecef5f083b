import pytest
import torch


@pytest.fixture(autouse=True)
def _as_attacks_run():
    with torch.no_grad():
        yield
