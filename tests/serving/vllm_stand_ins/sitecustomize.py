"""Lets PyPI's torchvision, which is built for CUDA, be imported beside a CPU build of torch.

vLLM imports it for any model with a vision tower. These two operators are never called.
"""

from importlib import metadata

if "+cpu" in metadata.version("torch") and "+cpu" not in metadata.version("torchvision"):
    import torch

    for name in ("nms", "qnms"):
        torch.library.define(
            f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        )
