"""These tests run on a GPU if there is one, and otherwise under Triton's interpreter."""

import pytest
import torch

pytest.importorskip("triton")


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"
