"""An estimate of what calibration holds on the device, beside the model."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from optlinear.config import Sample
from optlinear.formats import Format
from optlinear.formats.feedback import column_spans
from optlinear.layers.sites import Site
from optlinear.loading.calibration import PIECE_WEIGHTS
from optlinear.selection.structure import block_of, find_blocks
from optlinear.weight.moments import moment_bytes

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def calibration_bytes(
    model: "PreTrainedModel", sites: Sequence[Site], fmt: Format, sample: Sample, hidden_bytes: int
) -> int:
    """The memory that the largest block needs, plus the sample's embeddings and hidden states.

    `hidden_bytes` is the size of one token's hidden state.
    """
    blocks, by_block = find_blocks(model), defaultdict(list)
    for site in sites:
        path = block_of(site.key, blocks)
        if path is not None:
            by_block[path].append(site)
    chosen = getattr(model.config.get_text_config(), "num_experts_per_tok", None) or 1
    largest = max((_block_bytes(own, fmt, sample, chosen) for own in by_block.values()), default=0)
    return largest + 2 * sample.tokens * hidden_bytes


def _block_bytes(sites: Sequence[Site], fmt: Format, sample: Sample, chosen: int) -> int:
    """A block's weights and statistics, plus the larger of one batch's activations and the encoder's work."""
    held = running = encoding = 0
    batch, alike = max(ids.numel() for ids in sample.batches), Counter[tuple[str, int]]()
    for site in sites:
        (experts, height, width), itemsize = site.shape, site.dtype.itemsize
        spans, repeats = column_spans(width, fmt, sample.max_columns), chosen if site.is_experts else 1
        held += math.prod(site.shape) * itemsize + experts * height * fmt.row_bytes(width)
        # Siblings of one width, such as attention's four, seldom have more than two different inputs.
        alike[kind := (site.path.rpartition(".")[0], width)] += 1
        if alike[kind] <= 2:
            held += min(experts * moment_bytes(spans), sample.tokens * repeats * width * itemsize)
        running += batch * repeats * (width + height) * itemsize
        running = max(running, batch * repeats * width * (2 * itemsize + 4))
        rows = min(height, max(1, PIECE_WEIGHTS // min(width, sample.max_columns)))
        piece = rows * (2 * width + (4 + itemsize) * len(spans[0]))
        encoding = max(encoding, moment_bytes(spans) + max(piece, 3 * moment_bytes(spans[:1])))
    return held + max(running, encoding)
