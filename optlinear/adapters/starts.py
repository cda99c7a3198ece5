"""LoRA's initial values: those that are drawn, and those that are taken from the base."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from optlinear.basics.checks import check_int
from optlinear.errors import ConfigError
from optlinear.interop.progress import progress_bar
from optlinear.weight.decompositions import Pair, decoded_rows, exact_svds, iterated_svd, truncated_qr
from optlinear.weight.frozen import FrozenWeight

FROM_ERROR = ("loftq", "residual")
_DRAWN = ("zero", "gaussian", "random", "orthogonal", "nora")
_NAMES = (*_DRAWN, "pissa", "pissa_niter_N", "olora", "eva", *FROM_ERROR)
_ITERATED = re.compile(r"pissa_niter_([0-9]{1,9})")
_MOST_ITERATIONS = 1000


def check_start(init: object) -> None:
    iterated = _ITERATED.fullmatch(init) if isinstance(init, str) else None
    if iterated is not None:
        check_int("N in init='pissa_niter_N'", int(iterated[1]), 0, _MOST_ITERATIONS)
    elif init not in _NAMES or init == "pissa_niter_N":
        raise ConfigError(f"init={init!r}, but it must be one of {_NAMES}, where N is a number.")


def from_peft(start: object) -> str | None:
    """Our name for a value of PEFT's `init_lora_weights`, or None if there is no such start here."""
    if isinstance(start, bool):
        return "zero" if start else "random"
    if not isinstance(start, str):
        return None
    # PEFT reads these two in any case.
    if start.lower() in ("gaussian", "olora"):
        return start.lower()
    return start if start in ("orthogonal", "nora", "eva", "pissa") or _ITERATED.fullmatch(start) else None


def is_from_base(init: str) -> bool:
    """Whether the adapter starts as a part of the base, which PEFT takes out of the weight."""
    return init == "olora" or init.startswith("pissa")


def draw(init: str, a: Tensor, b: Tensor, experts: int, generator: torch.Generator) -> None:
    """Fill a layer's A, and its B unless that stays zero."""
    rank = len(a) // experts
    if init == "gaussian":
        a.normal_(std=1 / rank, generator=generator)
    elif init == "orthogonal":
        for expert in range(experts):
            _draw_orthogonal(a[expert * rank : (expert + 1) * rank], b[:, expert::experts], generator)
    else:
        for factor in (a, b) if init == "random" else (a,):
            nn.init.kaiming_uniform_(factor, a=math.sqrt(5), generator=generator)
    if init == "nora":
        by_expert = a.view(experts, rank, -1)
        by_expert /= by_expert.norm(dim=1, keepdim=True).clamp_min(1e-6)


def draw_for_embedding(init: str, a: Tensor, b: Tensor, generator: torch.Generator) -> None:
    """As in PEFT it is A that starts at zero, whatever the layers' start."""
    b.normal_(generator=generator)
    if init == "random":
        a.normal_(generator=generator)
    else:
        a.zero_()


def _draw_orthogonal(a: Tensor, b: Tensor, generator: torch.Generator) -> None:
    """Neither factor is zero, but their product is: each lies in its own half of the ranks' space."""

    def normal(*shape: int) -> Tensor:
        return a.new_empty(shape).normal_(generator=generator)

    rank = len(a)
    for_a, for_b = torch.linalg.qr(normal(rank, rank)).Q.chunk(2, dim=1)
    a.copy_(for_a @ normal(rank // 2, a.shape[1]) / 10)
    b.copy_(normal(len(b), rank // 2) @ for_b.T / 10)


def _with_progress(parts: Iterator[Pair], count: int) -> Iterator[Pair]:
    with progress_bar("Finding PiSSA's start", count) as progress:
        for part in parts:
            progress.update()
            yield part


def parts_of_bases(init: str, layers: Sequence[tuple[FrozenWeight, int, float]]) -> Iterator[Pair]:
    """For each `(base, rank, scale)`, two factors whose product is the term with which the adapter starts."""
    if init == "pissa":
        parts = exact_svds([(base, rank) for base, rank, _ in layers])
        yield from _with_progress(parts, len(layers)) if len(layers) > 1 else parts
        return
    iterated = _ITERATED.fullmatch(init)
    for base, rank, scale in layers:
        if iterated is not None:
            yield iterated_svd(base, partial(decoded_rows, base), rank, int(iterated[1]) + 1)
        else:
            # OLoRA's B and A are Q and R themselves, so its term grows with the scale.
            q, r = truncated_qr(base, rank)
            yield q * math.sqrt(scale), r * math.sqrt(scale)
