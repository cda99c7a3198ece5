"""The library's logger. Only rank 0 logs messages below the error level."""

import logging
import os
import warnings

import torch.distributed as dist


def is_first_rank() -> bool:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank() == 0
    return os.environ.get("RANK", "0") == "0"


logger = logging.getLogger("optlinear")
logger.addFilter(lambda record: record.levelno >= logging.ERROR or is_first_rank())


def warn(message: str) -> None:
    """Warn about something that the user should act on. Only rank 0 shows it."""
    if is_first_rank():
        warnings.warn(message, stacklevel=3)
