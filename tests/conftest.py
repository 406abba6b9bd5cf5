import os

import pytest
import torch
from hypothesis import settings

os.environ["HF_HUB_OFFLINE"] = "1"  # bitsandbytes looks for kernels on the Hub as it is imported

os.environ.setdefault("TRITON_INTERPRET", str(int(not torch.cuda.is_available())))

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")

pytest.register_assert_rewrite("support")


@pytest.fixture(autouse=True)
def _seeded():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=["reference", "numba"])
def backend(request):
    return request.param
