import pytest

from tests.support import llama_config, save_random


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_random(llama_config(), tmp_path_factory.mktemp("llama"))
