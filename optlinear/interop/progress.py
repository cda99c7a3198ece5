"""Progress bars that follow transformers' own switch for them."""

from typing import Any

from optlinear.log import is_first_rank


def progress_bar(description: str, total: int) -> Any:
    """A tqdm bar, which only rank 0 shows."""
    from transformers.utils.logging import tqdm

    return tqdm(total=total, desc=description, disable=not is_first_rank())
