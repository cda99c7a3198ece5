"""Keeping a part's quickest form from one token of `generate` to the next."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from optlinear.kernels.parts.specs import Step
from optlinear.routes.parts.tapes import recorder


def layout_of(x: Tensor) -> tuple[object, ...]:
    return type(x), x.shape, x.stride(), x.dtype, x.is_cpu


class Stepper:
    """Runs a part by the step that `prepare` gives for its input's layout, or else by `otherwise`."""

    def __init__(self, prepare: Callable[[Tensor], Step | None], otherwise: Step) -> None:
        self._prepare, self._otherwise = prepare, otherwise
        self._layout: tuple[object, ...] = ()
        self._step = otherwise

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        own = recorder.get()
        if own is None:
            return self._step_for(x)(x)
        with torch._C.DisableTorchFunction():
            step = self._step_for(x)
        if step is self._otherwise:
            own.spoil()
            return step(x)
        return own.step(step, x)

    def _step_for(self, x: Tensor) -> Step:
        layout = layout_of(x)
        if layout != self._layout:
            self._layout, self._step = layout, self._prepare(x) or self._otherwise
        return self._step
