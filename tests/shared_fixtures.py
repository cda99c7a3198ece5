"""The tiny checkpoints, and the switches, that tests in several folders use."""

import pytest

from optlinear.kernels import hardware
from tests.routes.fused_models import (
    family_folder,  # noqa: F401
    kernel_calls,  # noqa: F401
)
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


@pytest.fixture(params=[False, True], ids=["fp32 route", "16-bit route"])
def either_route(request, monkeypatch):
    """CPUs with and without 16-bit instructions multiply differently. Any CPU can run both ways."""
    monkeypatch.setattr(hardware, "_cpu_multiplies", lambda dtype: request.param)
    hardware._compute_dtype.cache_clear()
    yield
    hardware._compute_dtype.cache_clear()
