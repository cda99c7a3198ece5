import pytest

from tests.distributed.harness import check, launch
from tests.gpu import rank_cases


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return launch(rank_cases.__file__, tmp_path_factory.mktemp("ranks"), on_gpus=True)


@pytest.mark.two_gpus
@pytest.mark.parametrize("case", rank_cases.CASES)
def test_on_two_ranks(results, case):
    check(results, case)
