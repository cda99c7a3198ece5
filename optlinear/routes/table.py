"""Every route that stands in for a module's own `forward`, with what can keep a module from it.

A route never changes a result. So it is not taken where it would skip a hook or a patch, and never under
`torch.compile`. `report` shows each verdict.
"""

from typing import Any

from optlinear.routes import head_obstacles, tile_obstacles, widening
from optlinear.routes.decisions import Route
from optlinear.routes.parts import finding, gates, layers, norms, owners

_BOTH = "training, generate"

# One kernel in each direction, which keeps only its input.
FUSED_NORM = Route("fused norm", _BOTH, finding.norms_in, norms.obstacle)
# An MLP's activation and second factor, in the node of its last layer.
FUSED_GATE = Route("fused gate", _BOTH, finding.mlps_in, gates.obstacle)
# Queries and keys in one kernel.
FUSED_ROTATION = Route("fused rotation", _BOTH, finding.rotating_in, owners.rotation_obstacle)
# An attention's own code, whose layers are fused, together where they share an input.
SHARED_INPUT = Route("fused projections", _BOTH, finding.attentions_in, owners.sharing_obstacle)
# A layer of either kind of module joins in, with its LoRA terms and their dropout.
FUSED_LAYER = Route("fused layer", _BOTH, finding.layers_in, layers.obstacle)
# A few hundred tokens at a time, so that backward holds one tile's activations.
TILES = Route("tiles", "long batches", tile_obstacles.checkpointed_parts, tile_obstacles.of_tiles)
# The head and the loss in chunks of tokens, so that the logits never exist whole.
LAZY_LOGITS = Route("lazy logits", "training", head_obstacles.heads_of, head_obstacles.of_lazy_logits)
# On a CPU without hardware bf16, where the backward of bf16 is hundreds of times slower.
FP32_ATTENTION = Route("fp32 attention", "training", widening.widened_parts, widening.obstacle)

PARTS: tuple[Route[Any], ...] = (FUSED_NORM, FUSED_GATE, FUSED_ROTATION, SHARED_INPUT, FUSED_LAYER)
ROUTES: tuple[Route[Any], ...] = (*PARTS, TILES, LAZY_LOGITS, FP32_ATTENTION)
