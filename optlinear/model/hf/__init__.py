"""What a live transformers model needs beyond any other."""

# Refuses a version of transformers on which the modules here might not import.
import optlinear.loading.hf  # noqa: F401
