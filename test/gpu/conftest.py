import pytest
import torch


@pytest.fixture(autouse=True)
def memory_given_back(request):
    """Tests with `32_bits` in their names take up to 18 GB, which other processes may need next."""
    yield
    if "32_bits" in request.node.name:
        torch.cuda.empty_cache()
