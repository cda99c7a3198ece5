import pytest

from tests.support import gpt2_config, llama_config, mixtral_config, save_random


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_random(llama_config(attention_bias=True), tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def tied(tmp_path_factory):
    return save_random(llama_config(tie_word_embeddings=True), tmp_path_factory.mktemp("tied"))


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return save_random(gpt2_config(), tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def mixtral(tmp_path_factory):
    return save_random(mixtral_config(), tmp_path_factory.mktemp("mixtral"))


@pytest.fixture
def base(request):
    """The checkpoint that an indirect parameter names."""
    return request.getfixturevalue(request.param)
