"""The names in PEFT's adapter files, and in the file of our own that sits beside them."""

from collections import Counter
from collections.abc import Sequence

from optlinear.adapters.stored import Slot
from optlinear.integrations.internals.expert_forwards import peft_sees_transposed
from optlinear.layers.sites import Site

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PICKLED_FILE = "adapter_model.bin"
NOTES_FILE = "optlinear.json"
# Only the adapter of a calibrated base is written as version 2: a release that reads version 1 would quantize
# the original weights again, and take that for the base.
FORMAT_VERSION = 2
# In the notes: the digest of that base.
CALIBRATED_BASE = "calibrated_base"
# Set in the notes beside an adapter that stock PEFT has written.
BY_STOCK_PEFT = "by_stock_peft"
# In the notes: the keys of the tensors that only PEFT needs, and whether the token tables lost rows.
FOR_PEFT, SHRUNK = "only_for_peft", "shrunk"

TOKEN_ROWS = "token_adapter.trainable_tokens_delta"


def key(*parts: str) -> str:
    return ".".join(part for part in ("base_model.model", *parts) if part)


def slots(targets: Sequence[Site]) -> list[Slot]:
    """The key prefixes in PEFT's file.

    PEFT wraps a module once for each adapted parameter, the first innermost.
    """
    found, later = [], Counter(site.path for site in targets)
    for site in targets:
        later[site.path] -= 1
        prefix = key(site.path, *["base_layer"] * later[site.path])
        flipped = site.is_experts and site.transposed != peft_sees_transposed(site.module)
        found.append(
            Slot(site.name, site.shape, site.dtype, prefix, flipped, False, site.kind == "embedding")
        )
    return found


def bias_key(path: str, targets: Sequence[Site]) -> str:
    """The key of a trained bias, which includes each wrapper that PEFT has put around its module."""
    return key(path, *["base_layer" for site in targets if site.path == path], "bias")
