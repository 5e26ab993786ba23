import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def hardware(request):
    """Like `device`, for cases that compile too many variants to simulate each."""
    return request.param
