"""The names in PEFT's adapter files, and in the file of our own that sits beside them."""

from collections.abc import Sequence

from torch import Tensor

from optlinear.layers.sites import Site

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PICKLED_FILE = "adapter_model.bin"
NOTES_FILE = "optlinear.json"
FORMAT_VERSION = 1

PROJECTION_KEYS = ("base_model.pvera_A", "base_model.pvera_B")
TOKEN_ROWS = "token_adapter.trainable_tokens_delta"


def key(*parts: str) -> str:
    return ".".join(part for part in ("base_model.model", *parts) if part)


def site_prefixes(targets: Sequence[Site]) -> dict[str, str]:
    """PEFT wraps an experts module once for each adapted parameter, the first innermost."""
    prefixes = {}
    for position, site in enumerate(targets):
        depth = sum(later.module is site.module for later in targets[position + 1 : position + 3])
        prefixes[site.name] = key(site.path, *["base_layer"] * depth)
    return prefixes


def is_flipped(site: Site) -> bool:
    """Whether PEFT takes these experts' inputs for their outputs, as it does for Llama 4."""
    return site.is_experts and site.transposed != getattr(site.module, "is_transposed", False)


def flip(a: Tensor, b: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The A and B of each expert's transposed update. Flipping twice gives them back."""
    by_expert_a, by_expert_b = a.view(experts, -1, a.shape[1]), b.view(len(b), -1, experts)
    return by_expert_b.permute(2, 1, 0).flatten(0, 1).contiguous(), by_expert_a.permute(2, 1, 0).flatten(
        1
    ).contiguous()
