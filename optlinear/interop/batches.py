"""How transformers' models lay a batch out: which input has its rows, and where they are hard to follow."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

_PROMPTS = ("inputs", "input_ids", "inputs_embeds", "decoder_input_ids", "decoder_inputs_embeds")
_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")
# Inside these the batch is the second dimension. With as many tokens as rows, no shape would show that.
_TIME_FIRST = ("fsmt", "led", "longformer", "prophetnet", "xlnet")


def main_inputs(model: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Tensor]:
    """The tensors of a call to `forward` or `generate` that have one entry for each row."""
    names = (getattr(model, "main_input_name", ""), *_PROMPTS)
    known = [value for value in (*args[:1], *map(kwargs.get, names)) if isinstance(value, Tensor)]
    others = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor) and value.dim()]
    return known or others[:1]


def is_time_first(model: nn.Module) -> bool:
    return getattr(getattr(model, "config", None), "model_type", None) in _TIME_FIRST


def has_even_media(model: Any, prompt: Tensor) -> bool:
    """Whether each row is known to hold as much of the call's images, videos and sound as any other."""
    declared = [getattr(model.config, name, None) for name in _PLACEHOLDERS]
    placeholders = [token for token in declared if token is not None]
    if not placeholders:
        return True
    if prompt.is_floating_point() or prompt.dim() != 2:
        return False
    counts = [prompt.eq(token).sum(1) for token in placeholders]
    return any(count.any() for count in counts) and all(count.eq(count[0]).all() for count in counts)


def takes_all_tokens(experts: nn.Module) -> bool:
    """Whether these experts are called once, with the batch's tokens in their order."""
    return "has_gate" in vars(experts)


def shows_routing(model: nn.Module, kwargs: Mapping[str, object]) -> bool:
    """Whether the call returns the outputs of its routers."""
    config = getattr(model, "config", None)
    text_config = config.get_text_config() if hasattr(config, "get_text_config") else config  # type: ignore[union-attr]
    return bool(kwargs.get("output_router_logits", getattr(text_config, "output_router_logits", False)))
