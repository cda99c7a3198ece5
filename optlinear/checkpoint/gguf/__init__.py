"""GGUF files, as llama.cpp has them: the container, each family of models, and opening one as a base."""
