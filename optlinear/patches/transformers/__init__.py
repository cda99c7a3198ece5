"""The patches of transformers' models and of its `Trainer`."""

# Refuses a version of transformers on which the modules here might not import.
import optlinear.loading.hf  # noqa: F401
