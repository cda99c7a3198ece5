from tests.core.conftest import llama  # noqa: F401
