"""Every route that stands in for a module's own `forward`, with what can keep a module from it.

A route never changes a result. So it is not taken where it would skip a hook or a patch, and never under
`torch.compile`. `report` shows each verdict.
"""

from collections.abc import Iterable
from typing import Any

from torch import nn

from optlinear.routes import block_obstacles, head_obstacles, tile_obstacles, widening
from optlinear.routes.decisions import Route
from optlinear.selection.structure import find_blocks


def _blocks(model: nn.Module) -> Iterable[nn.Module]:
    return find_blocks(model).values()


def _generating_blocks(model: nn.Module) -> Iterable[nn.Module]:
    return _blocks(model) if head_obstacles.heads_of(model) else ()


# All of a block but its attention, in two native calls and two autograd nodes.
FUSED_BLOCK = Route("fused block", "training", _blocks, block_obstacles.in_training)
# The same two calls, with nothing kept for backward.
FUSED_DECODING = Route("fused decoding", "generate", _generating_blocks, block_obstacles.in_decoding)
# A few hundred tokens at a time, so that backward holds one tile's activations.
TILES = Route("tiles", "long batches", tile_obstacles.checkpointed_parts, tile_obstacles.of_tiles)
# The head and the loss in chunks of tokens, so that the logits never exist whole.
LAZY_LOGITS = Route("lazy logits", "training", head_obstacles.heads_of, head_obstacles.of_lazy_logits)
# On a CPU without hardware bf16, where the backward of bf16 is hundreds of times slower.
FP32_ATTENTION = Route("fp32 attention", "training", widening.widened_parts, widening.obstacle)

ROUTES: tuple[Route[Any], ...] = (FUSED_BLOCK, FUSED_DECODING, TILES, LAZY_LOGITS, FP32_ATTENTION)
