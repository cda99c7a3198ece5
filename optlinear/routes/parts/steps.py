"""Keeping a part's quickest form from one token of `generate` to the next."""

from collections.abc import Callable, Sequence

from torch import Tensor

from optlinear.kernels.parts.specs import Step


def layout_of(x: Tensor) -> tuple[object, ...]:
    return type(x), x.shape, x.stride(), x.dtype, x.is_cpu


class Stepper:
    """Runs a part by the step that `prepare` gives for its input's layout, or else by `otherwise`."""

    def __init__(self, prepare: Callable[[Tensor], Step | None], otherwise: Step) -> None:
        self._prepare, self._otherwise = prepare, otherwise
        self._layout: tuple[object, ...] = ()
        self._step = otherwise

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        layout = layout_of(x)
        if layout != self._layout:
            self._layout, self._step = layout, self._prepare(x) or self._otherwise
        return self._step(x)
