from tests.core.conftest import base, gpt2, llama, mixtral, tied  # noqa: F401
