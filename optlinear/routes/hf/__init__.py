"""Putting the routes on a transformers model."""

# Refuses a version of transformers on which the modules here might not import.
import optlinear.loading.hf  # noqa: F401
