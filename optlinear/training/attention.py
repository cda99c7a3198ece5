"""Attention in fp32 while training on a CPU without hardware bf16. Pickles of models name this module."""

from typing import Any

import torch.nn.functional as F
from torch import nn

from optlinear.training.widening import widened_forward


def attention_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return widened_forward(F.scaled_dot_product_attention, module, *args, **kwargs)
