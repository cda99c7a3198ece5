"""Short numbers that stand for larger values, so that ranks and files can be compared."""

import hashlib

import torch
from torch import Tensor


def digest(*values: object) -> int:
    """56 bits that are the same in every process. A tensor counts by its bytes, all else by its `repr`."""
    state = hashlib.blake2b(digest_size=7)
    for value in values:
        if isinstance(value, Tensor):
            state.update(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())  # type: ignore[arg-type]
        else:
            state.update(repr(value).encode())
    return int.from_bytes(state.digest())
