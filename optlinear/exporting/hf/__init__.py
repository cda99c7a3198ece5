"""Reading a trained model, live or from files, through transformers' internals."""

# Refuses a version of transformers on which the modules here might not import.
import optlinear.loading.hf  # noqa: F401
