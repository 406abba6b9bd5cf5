"""These tests run on a GPU if there is one, and otherwise under Triton's interpreter."""

from importlib.util import find_spec

import pytest
import torch

collect_ignore = [] if find_spec("triton") else ["test_triton.py", "test_compile.py"]


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"
