"""Reading a known decoder block as the fused kernels take it, or finding why they cannot."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from optlinear.adapters.method import Adapter
from optlinear.interop import decoder_blocks
from optlinear.interop.stock_peft import is_adapted_layer
from optlinear.kernels.decoder_block import BlockLayer, BlockNorm
from optlinear.layers.linear import OptimizedLinear
from optlinear.layers.state import Obstacle

_ATTENTION_LAYERS = ("q_proj", "k_proj", "v_proj", "o_proj")
_MLP_LAYERS = ("gate_proj", "up_proj", "down_proj")

_STOCK_PEFT = Obstacle(
    "its adapter is stock PEFT's", "Give the config to Init, and not to get_peft_model or peft_config="
)
_UNQUANTIZED = Obstacle("a layer is not quantized", "Give Init a quant_config, and do not skip the layer")
_SPREAD = Obstacle("its weights are sharded or offloaded", "If they fit, keep them whole")
_SEVERAL = Obstacle("several adapters are active", "Train one at a time")
_DROPOUT = Obstacle("its adapter has dropout", "Set lora_dropout=0")
_ADAPTED_BIAS = Obstacle("its adapter trains the biases", 'Set bias="none"')


@dataclass
class BlockParts:
    """The arguments of a `FusedBlock`.

    Attributes:
        skipped: The modules whose calls the fused block leaves out.
    """

    head_width: int
    norms: list[BlockNorm | None]
    skipped: list[nn.Module]
    layers: list[BlockLayer] = field(default_factory=list)


def _layer_obstacle(layer: nn.Module) -> Obstacle | None:
    if type(layer) is not OptimizedLinear:
        if is_adapted_layer(layer):
            return _STOCK_PEFT
        if isinstance(layer, nn.Linear) and getattr(layer, "base", None) is None:
            return _UNQUANTIZED
        return Obstacle(f"a layer is a {type(layer).__name__}")
    base = layer.base
    if base is None or base.format.is_dense:
        return _UNQUANTIZED
    if base.dtype != torch.bfloat16:
        return Obstacle(f"its weights are {base.dtype}", "Load the model with dtype=torch.bfloat16")
    if not base.is_whole:
        return _SPREAD
    if len(layer.active) > 1:
        return _SEVERAL
    # Beside `adapters`, a child would be an adapter on the bias.
    return _ADAPTED_BIAS if len(layer._modules) > 1 else None


def _adapter_obstacle(adapter: Adapter) -> Obstacle:
    """Why it has no plain factors."""
    is_lora = adapter.peft_type == "LORA" and adapter.is_additive
    if is_lora and adapter.dropout and adapter.training:
        return _DROPOUT
    return Obstacle(
        f"its {type(adapter).__name__} adapter is not plain LoRA", "Use LoRA without its variants"
    )


def _add_layer(parts: BlockParts, layer: Any, as_in_training: bool) -> Obstacle | None:
    obstacle = _layer_obstacle(layer)
    if obstacle is not None:
        return obstacle
    parts.skipped.append(layer)
    low_rank = None
    if layer.active:
        adapter = layer._modules["adapters"]._modules[layer.active[0]]
        parts.skipped.append(adapter)
        low_rank = adapter.plain_factors()
        if low_rank is None:
            return _adapter_obstacle(adapter)
        if as_in_training and adapter.dropout:
            return _DROPOUT
    base = layer.base
    parts.layers.append(
        BlockLayer(base.resident, base.format, base.width, layer._parameters["bias"], low_rank)
    )
    return None


def read_parts(block: Any, as_in_training: bool = False) -> BlockParts | Obstacle:
    """For a known block. With `as_in_training`, dropout counts even if the block is in eval mode now."""
    # This runs for each block and generated token, and `nn.Module.__getattr__` is slow.
    children = block._modules
    attention, mlp = children["self_attn"], children["mlp"]
    head_norms = attention._modules.get("q_norm"), attention._modules.get("k_norm")
    norms = children["input_layernorm"], *head_norms, children["post_attention_layernorm"]
    skipped = [part for part in (attention, mlp, *norms) if part is not None]
    for part in skipped:
        if not decoder_blocks.is_of_family(part, block):
            return Obstacle(f"a part has been replaced with a {type(part).__name__}")
    activation = mlp._modules.get("act_fn")
    if type(activation) not in decoder_blocks.silu_classes():
        return Obstacle("its activation is not SiLU")
    if attention.attention_dropout and (as_in_training or attention.training):
        return Obstacle("its attention has dropout", "Load the model with attention_dropout=0")
    weights = [norm and (norm._parameters["weight"], norm.variance_epsilon) for norm in norms]
    parts = BlockParts(attention.head_dim, weights, [*skipped, activation])
    for owner, names in ((attention, _ATTENTION_LAYERS), (mlp, _MLP_LAYERS)):
        for name in names:
            obstacle = _add_layer(parts, owner._modules[name], as_in_training)
            if obstacle is not None:
                return obstacle
    return parts
