from tests.core.conftest import base, gpt2, llama, mixtral, tied

__all__ = ["base", "gpt2", "llama", "mixtral", "tied"]
