import pytest

from tests.running.harness import run, write_script
from tests.support import llama_config, save_random, word_tokenizer


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    folder = save_random(llama_config(bos_token_id=1, eos_token_id=2), tmp_path_factory.mktemp("base"))
    word_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def script(base, tmp_path):
    """Runs a script's text under `optlinear run` with these flags."""
    return lambda text, *flags, **options: run(
        tmp_path, *flags, write_script(tmp_path, base, text), **options
    )
