import re

import pytest

from tests.distributed import ecosystem_cases, memory_cases, serving_cases
from tests.distributed.harness import check, launch


def chosen(request):
    """A pattern for the cases that this run has selected, so that the launch leaves the others out."""
    tests = [item for item in request.session.items if request.fixturename in item.fixturenames]
    return "|".join(f"^{re.escape(item.callspec.params['case'])}$" for item in tests)


@pytest.fixture(scope="module")
def engines(request, tmp_path_factory):
    folder = serving_cases.prepare(tmp_path_factory.mktemp("engines"))
    return launch(ecosystem_cases.__file__, folder, select=chosen(request))


@pytest.fixture(scope="module")
def shards(request, tmp_path_factory):
    return launch(memory_cases.__file__, tmp_path_factory.mktemp("shards"), 3, select=chosen(request))


@pytest.mark.parametrize("case", ecosystem_cases.ALL_CASES)
def test_engine(engines, case):
    check(engines, case)


@pytest.mark.parametrize("case", memory_cases.SHARDING_CASES)
def test_sharding(shards, case):
    check(shards, case)
