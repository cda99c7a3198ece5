import pytest


@pytest.fixture(params=[True, False], ids=["tied", "untied"])
def tied(request):
    return request.param
