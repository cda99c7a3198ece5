"""The parts of `optlinear run` that know transformers and PEFT."""

# Refuses a version of transformers on which the modules here might not import.
import optlinear.loading.hf  # noqa: F401
