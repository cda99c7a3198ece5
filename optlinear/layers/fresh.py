"""New adapters for a set of layers."""

from collections.abc import Mapping

import torch
from torch import Tensor

from optlinear.adapters.base import LinearAdapter
from optlinear.adapters.lora import LoRA
from optlinear.adapters.pvera import Projection, PVeRA
from optlinear.config import AdapterConfig, PVeRAConfig
from optlinear.layers.frozen import seeded


def fresh_adapters(
    config: AdapterConfig,
    shapes: Mapping[str, tuple[int, int, int]],
    dtype: torch.dtype,
    seed: int | None,
    starts: Mapping[str, tuple[Tensor, Tensor] | None] | None = None,
) -> dict[str, LinearAdapter]:
    """An adapter on the CPU for each name with its `(experts, out, in)`. With no seed LoRA has no storage."""
    if isinstance(config, PVeRAConfig):
        max_out, max_in = (max(shape[axis] for shape in shapes.values()) for axis in (1, 2))
        projection = Projection.draw(config, max_out, max_in, dtype)
        return {name: PVeRA(config, projection, *shape[1:]) for name, shape in shapes.items()}
    made: dict[str, LinearAdapter] = {}
    for name, shape in shapes.items():
        made[name] = lora = LoRA.fresh(config, name, shape, None if seed is None else seeded(seed, name))
        if start := (starts or {}).get(name):
            lora.start_at(start[0].cpu(), start[1].cpu())
    return made
