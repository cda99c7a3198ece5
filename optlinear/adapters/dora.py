"""DoRA, which trains the length of each of a weight's rows apart from its direction:

    V = W + scale * B @ A
    y = magnitude / |V| * (x @ V.T) + bias

`|V|` is each row's norm. As in PEFT and in the paper (Liu et al., 2024), it gets no gradient.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from optlinear import kernels
from optlinear.adapters.fused import dropout_mask
from optlinear.adapters.lora import LoRA, LoRAConfig
from optlinear.adapters.method import Shape, Size, Target, register_method
from optlinear.adapters.stored import AdapterFiles, Slot, StoredTensors, Value
from optlinear.adapters.updates import Chunks, RowUpdate
from optlinear.config import AdapterConfig
from optlinear.interop.engines import unsharded, whole
from optlinear.weight.derivatives import refuse_transforms
from optlinear.weight.frozen import FrozenWeight, row_chunks
from optlinear.weight.matmul import linear

_KEY = "lora_magnitude_vector"


def _squares(rows: Tensor) -> Tensor:
    return rows.float().square().sum(1)


def _gain(magnitude: Tensor, squares: Tensor) -> Tensor:
    """What each row is multiplied by. A row of zeros has no direction, and is left as it is."""
    empty = squares <= 0
    return (magnitude.float() / squares.masked_fill(empty, 1).sqrt()).masked_fill(empty, 1)


@dataclass
class _Rescaled(RowUpdate):
    direction: RowUpdate
    gain: Tensor

    def apply(self, rows: Tensor, start: int) -> Tensor:
        return self.direction.apply(rows, start) * self.gain[start : start + len(rows), None].to(rows.device)

    def revert(self, rows: Tensor, start: int) -> Tensor:
        return self.direction.revert(rows / self.gain[start : start + len(rows), None].to(rows.device), start)


@register_method
class DoRA(LoRA):
    """One layer's DoRA. `V` is never built: its norms come from one more product, with the rows of A."""

    is_additive = can_grow = False

    def __init__(self, config: LoRAConfig, name: str, a: Tensor, b: Tensor, experts: int = 1) -> None:
        super().__init__(config, name, a, b, experts)
        self.lora_magnitude_vector = nn.Parameter(b.new_zeros(len(b)))
        # The squared norms of the base's rows, and the state of the base that they are valid for.
        self._base_squares = b.new_empty(0)
        self._measured: tuple[int, torch.dtype] | None = None
        self._first_magnitudes: Tensor | None = None

    @classmethod
    def serves(cls, config: AdapterConfig) -> bool:
        return isinstance(config, LoRAConfig) and config.use_dora

    @classmethod
    def create(cls, config: LoRAConfig, targets: Sequence[Target]) -> list[Self]:
        """The magnitudes start at the norms of the rows of `V`, so that they rescale nothing yet."""
        made = super().create(config, targets)
        for dora, target in zip(made, targets, strict=True):
            if target.seed is not None:
                drawn = None if LoRA.is_neutral(dora) else LoRA.row_update(dora, ())
                squares = torch.zeros(target.base.rows, dtype=torch.float32, device=target.base.device)
                for start, rows in target.base.own_chunks():
                    rows = rows if drawn is None else drawn.apply(rows.float(), start)
                    squares[start : start + len(rows)] = _squares(rows)
                dora.lora_magnitude_vector.data = target.base.sum_over_shards(squares).sqrt().cpu()
                dora._first_magnitudes = dora.lora_magnitude_vector.detach().clone()
        return made

    @classmethod
    def size(cls, config: LoRAConfig, shapes: Mapping[str, Shape]) -> Size:
        return Size(super().size(config, shapes).parameters + sum(shape[1] for shape in shapes.values()))

    def forward(  # type: ignore[override]
        self, x: Tensor, base: FrozenWeight, bias: Tensor | None = None, y: Tensor | None = None
    ) -> Tensor:
        refuse_transforms(x, self.lora_A, self.lora_B)
        return base.use(partial(self._forward, x, base, bias, y))

    def _forward(
        self, x: Tensor, base: FrozenWeight, bias: Tensor | None, y: Tensor | None, packed: Tensor
    ) -> Tensor:
        """Compute the row norms and the output from one gather of the base."""
        mask = dropout_mask(self, x, self.dropout, self.training)
        gain = _gain(self.lora_magnitude_vector, self._squared_norms(base, packed))
        if mask is not None:
            return self._with_dropout(x, mask, gain, base, bias, y)
        if y is None:
            product = self._product(x, base, None, None)
        else:
            product = self._product(x, None, None, None) + (y if bias is None else y - bias.to(y.dtype))
        return (product * gain if bias is None else torch.addcmul(bias, product, gain)).to(product.dtype)

    def _with_dropout(
        self, x: Tensor, mask: Tensor, gain: Tensor, base: FrozenWeight, bias: Tensor | None, y: Tensor | None
    ) -> Tensor:
        """The output with dropout.

        As in PEFT, the rescaling of the base is applied to the dropped input too.
        """
        dropped = x * mask.view(x.shape) / (1 - self.dropout)
        if y is None:
            # One product for both inputs, so that backward too gathers and decodes the base once.
            y, through_base = linear(torch.stack([x, dropped]), base, exact=False).unbind()
            y = y if bias is None else y + bias.to(y.dtype)
        else:
            through_base = linear(dropped, base, exact=False)
        # The offset counts as a part of the base.
        y, through_base = self._less_offset(y, x), self._less_offset(through_base, dropped)
        trained = self._run(x, self.lora_A, self.lora_B, self.scale / (1 - self.dropout), mask=mask)
        return (y + (gain - 1) * through_base + gain * trained).to(y.dtype)

    @torch.no_grad()
    def _squared_norms(self, base: FrozenWeight, packed: Tensor) -> Tensor:
        """Row by row, `|W + B @ A|^2 = |W|^2 + B . (2 * W @ A.T + B @ A @ A.T)`."""
        if self._measured != (base.version, base.dtype):
            parts = (packed[start:stop] for start, stop in row_chunks(range(base.rows), base.width))
            self._base_squares = torch.cat([_squares(base.decode(part)) for part in parts])
            self._measured = base.version, base.dtype
        a, b = self._with_offset(self.lora_A, self.lora_B)
        a, b = a.float(), b.float() * self.scale
        crossed = base.matmul(a.to(kernels.compute_dtype(a.device, base.dtype)), packed).T.float()
        # `out=` keeps autocast from changing the dtype.
        gram = torch.mm(a, a.T, out=a.new_empty(len(a), len(a)))
        return self._base_squares + torch.addmm(crossed, b, gram, beta=2, out=torch.empty_like(b)).mul_(
            b
        ).sum(1)

    def term_factors(self) -> None:
        return None

    def adapted_weight(self, weight: Tensor) -> Tensor:
        direction = super().adapted_weight(weight)
        return direction * _gain(unsharded(self.lora_magnitude_vector), _squares(direction.detach()))[:, None]

    def is_neutral(self) -> bool:
        first, now = self._first_magnitudes, self.lora_magnitude_vector
        return super().is_neutral() and first is not None and torch.equal(first.to(now), now)

    @classmethod
    def join(cls, shape: Shape, parts: Mapping[tuple[int, int], Self]) -> None:
        return None

    def row_update(self, original: Chunks) -> RowUpdate:
        direction, magnitude = super().row_update(original), whole(self.lora_magnitude_vector)
        squares = torch.zeros_like(magnitude, dtype=torch.float32)
        for start, rows in original:
            squares[start : start + len(rows)] = _squares(direction.apply(rows.float(), start))
        return _Rescaled(direction, _gain(magnitude, squares))

    @classmethod
    def save(cls, adapters: Mapping[Slot, Self], files: AdapterFiles, value: Value) -> None:
        super().save(adapters, files, value)
        files.config["use_dora"] = True
        for slot, dora in adapters.items():
            files.tensors[f"{slot.prefix}.{_KEY}"] = value(dora.lora_magnitude_vector)

    @classmethod
    def load(cls, config: LoRAConfig, slots: Sequence[Slot], stored: StoredTensors) -> list[Self]:
        made = super().load(config, slots, stored)
        for dora, slot in zip(made, slots, strict=True):
            key = f"{slot.prefix}.{_KEY}"
            # PEFT reads either spelling.
            key += "" if stored.shape_of(f"{key}.weight") is None else ".weight"
            dora.lora_magnitude_vector.data = stored.take(key, (slot.shape[1],))
        return made
