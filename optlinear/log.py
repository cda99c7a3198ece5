"""The library's logger. Below error level it speaks once per launch, from rank 0."""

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
    """For what the caller should act on. Like the log, it comes once per launch."""
    if is_first_rank():
        warnings.warn(message, stacklevel=3)
