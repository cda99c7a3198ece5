"""Launching the kernels of `gaussian.py`. Each step returns None if its kernel has failed its self-check."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor

from optlinear.kernels import gaussian_reference, triton_gaussian
from optlinear.kernels.gaussian_reference import MAX_LOGVAR, Draw, DrawGradients
from optlinear.kernels.self_checks import SelfChecks, is_near, sample, shortened
from optlinear.kernels.triton_launch import Launch, aligned

_DRAW_INPUTS = ("hidden", "gains", "eps", "up", "row_gains")
_GRADIENT_INPUTS = ("hidden", "gains", "eps", "up", "grad_z", "grad_kl", "grad_up")
_CHECK_TOKENS, _CHECK_ROWS = 133, 131


def _arguments(names: Sequence[str], given: Sequence[Tensor | None], rows: int, ranks: int) -> dict[str, Any]:
    named: dict[str, Any] = {
        name: t if t is None else aligned(t) for name, t in zip(names, given, strict=True)
    }
    m, r = len(named["hidden"]), named["hidden"].shape[1] // 2
    named |= {"m": m, "r": r, "rows": 0 if named["up"] is None else len(named["up"]), "share": 1 / (m * r)}
    return named | {"MAX_LOGVAR": MAX_LOGVAR, "ROWS": rows, "RANKS": ranks}


def draw_launch(given: Sequence[Tensor | None]) -> tuple[Launch, Draw]:
    named = _arguments(_DRAW_INPUTS, given, 32, 64)
    hidden, up, across = named["hidden"], named["up"], triton.cdiv(named["r"], named["RANKS"])
    tiles = triton.cdiv(len(hidden), named["ROWS"]) * across
    result = Draw(
        hidden.new_empty(len(hidden), named["r"]),
        hidden.new_empty(tiles, dtype=torch.float32),
        torch.empty_like(named["gains"]),
        None if up is None else hidden.new_empty(up.shape),
    )
    named |= dict(zip(("z", "kl_parts", "gains_copy", "scaled_up"), result, strict=True)) | {"tiles": tiles}
    programs = tiles + triton.cdiv(named["rows"], named["ROWS"]) * across
    return Launch(triton_gaussian.draw_kernel, programs, named, fuse=True), result


def gradients_launch(given: Sequence[Tensor | None], kept: float) -> tuple[Launch, DrawGradients]:
    named = _arguments(_GRADIENT_INPUTS, given, 128, 8)
    hidden, tiles = named["hidden"], triton.cdiv(named["r"], named["RANKS"])
    rows = 0 if named["grad_up"] is None else named["rows"]
    result = DrawGradients(
        torch.empty_like(hidden),
        hidden.new_empty(hidden.shape[1], dtype=torch.float32),
        hidden.new_empty(rows, dtype=torch.float32) if rows else None,
    )
    named |= dict(zip(("grad_hidden", "grad_gains", "grad_row_gains"), result, strict=True))
    named |= {"tiles": tiles, "kept": float(kept)}
    programs = tiles + triton.cdiv(rows, named["ROWS"])
    return Launch(triton_gaussian.draw_backward_kernel, programs, named, fuse=True), result


def draw(checks: SelfChecks, *given: Tensor | None) -> Draw | None:
    if not checks.passes("Gaussian draw", partial(_check_draw, checks.device), *_case(given)):
        return None
    launch, result = draw_launch(given)
    launch.run(checks.device)
    return result


def gradients(checks: SelfChecks, given: Sequence[Tensor | None], kept: float) -> DrawGradients | None:
    if not checks.passes("Gaussian gradient", partial(_check_gradients, checks.device), *_case(given)):
        return None
    launch, result = gradients_launch(given, kept)
    launch.run(checks.device)
    return result


def _case(given: Sequence[Any]) -> tuple[object, ...]:
    """The key of a self-check: the rank, and the dtype of each input that is given."""
    return shortened(given[0].shape[1] // 2), *(None if t is None else t.dtype for t in given)


def samples(names: Sequence[str], r: int, dtypes: Sequence[torch.dtype | None]) -> list[Any]:
    tokens, table = (_CHECK_TOKENS, r), (_CHECK_ROWS, r)
    shapes = {"hidden": (_CHECK_TOKENS, 2 * r), "gains": (2 * r,), "eps": tokens, "grad_z": tokens}
    shapes |= {"up": table, "grad_up": table, "row_gains": (_CHECK_ROWS,), "grad_kl": ()}  # type: ignore[dict-item]
    return [
        d if d is None else sample(*shapes[name], dtype=d) / 2 for name, d in zip(names, dtypes, strict=True)
    ]


def _on(device: torch.device, given: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [t if t is None else t.to(device) for t in given]


def _agree(results: Sequence[Tensor | None], expected: Sequence[Any], dtype: torch.dtype) -> bool:
    return all(t is None or is_near(t, right, dtype) for t, right in zip(results, expected, strict=True))


def _check_draw(device: torch.device, r: int, *dtypes: torch.dtype | None) -> bool:
    given = samples(_DRAW_INPUTS, r, dtypes)
    launch, result = draw_launch(_on(device, given))
    launch.run(device)
    return _agree(
        result._replace(kl_parts=result.kl_parts.sum()), gaussian_reference.draw(*given), given[0].dtype
    )


def _check_gradients(device: torch.device, r: int, *dtypes: torch.dtype | None) -> bool:
    given = samples(_GRADIENT_INPUTS, r, dtypes)
    launch, result = gradients_launch(_on(device, given), 0.75)
    launch.run(device)
    return _agree(result, gaussian_reference.gradients(*given, 0.75), given[0].dtype)  # type: ignore[call-arg]
