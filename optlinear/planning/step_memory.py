"""An estimate of the activations that a training step holds on a GPU at its fullest moment."""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch

from optlinear.config import ActivationConfig
from optlinear.kernels.backend import GPU_PANEL_WEIGHTS
from optlinear.layers.sites import Site
from optlinear.routes.loss import chunk_rows
from optlinear.routes.sliced_loss import GPU_LOGITS
from optlinear.routes.spare import step_reserve
from optlinear.routes.token_parts import candidates
from optlinear.selection.structure import block_of, find_blocks
from optlinear.weight.expert_rounds import most_rows
from optlinear.weight.sliced import SLICE_WEIGHTS

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The outputs of a block's two norms, and that of its attention.
_OTHER_VECTORS = 3
# A block's backward also holds gradients, beside what its forward kept.
_BACKWARD_SHARE = 1.4
# With offloaded checkpoints: the model's input, the running block's, and the one that is being copied.
_INPUTS_HELD = 3
# Copies of a row that its sender holds at once: the result, its gradient, and their product in fp32.
_SENT_COPIES = 4


class Step(NamedTuple):
    """What the estimate depends on, beside the number of tokens.

    Attributes:
        activations: None without gradient checkpointing.
        slices_head: The head is sharded or offloaded.
        gather_buffers: Their bytes, which are free during the loss.
        trained: How many values this rank trains.
        spare: With `budget="auto"`, the device's usable bytes beside all but the activations.
        expert_owners: Among how many ranks the experts are divided, if tokens are sent to them.
    """

    activations: ActivationConfig | None
    is_quantized: bool
    slices_head: bool
    gather_buffers: int
    trained: int
    spare: int
    expert_owners: int = 1


class StepMemory:
    """A fused block keeps about each projection's output, and a few vectors. Experts keep their inputs too.

    Args:
        keeps_inputs: Whether every layer does, as with DoRA.
    """

    def __init__(
        self, model: "PreTrainedModel", frozen: Sequence[Site], dtype: torch.dtype, keeps_inputs: bool
    ) -> None:
        text, blocks, self.itemsize = model.config.get_text_config(), find_blocks(model), dtype.itemsize
        chosen = getattr(text, "num_experts_per_tok", None) or 1
        self.vocabulary = getattr(text, "vocab_size", 1)
        try:
            self.hidden = model.get_input_embeddings().weight.shape[1]
        except (AttributeError, NotImplementedError):
            # With no token table to say, the narrowest input is taken for the blocks' width.
            self.hidden = min((site.shape[2] for site in frozen), default=0)
        tiled = {m for block in blocks.values() for part in candidates(block) for m in part.modules()}
        # Each block's bytes for a token: under 0 what is never tiled, and the rest by its number of experts.
        widths: dict[str | None, Counter[int]]
        widths = defaultdict(lambda: Counter({0: _OTHER_VECTORS * self.hidden * self.itemsize}))
        for site in frozen:
            _, outputs, inputs = site.shape
            values = chosen * (outputs + inputs) if site.is_experts else outputs + keeps_inputs * inputs
            width = values * self.itemsize
            widths[block_of(site.path, blocks)][site.shape[0] * (site.module in tiled)] += width
        # For each module of experts: their number, and a token's bytes on its way to them and back.
        self.trips: list[tuple[int, int]] = []
        for module in dict.fromkeys(site.module for site in frozen if site.is_experts):
            first, *others = (site.shape for site in frozen if site.module is module)
            self.trips.append((first[0], chosen * (first[2] + (others or [first])[-1][1]) * self.itemsize))
        self.chosen = chosen
        self.blocks = list(widths.values())
        # A block that keeps its activations does so for all its tiles.
        self.whole_widths = [own.total() for path, own in widths.items() if path is not None]
        self.largest = max((math.prod(site.shape[1:]) for site in frozen if not site.is_experts), default=0)

    def checkpoint_bytes(self, tokens: int) -> int:
        return tokens * len(self.blocks) * self.hidden * self.itemsize

    def kept_blocks(self, step: Step, tokens: int) -> list[int]:
        """The bytes of each block that keeps its activations. As in training, those are the last that fit."""
        config = step.activations
        if config is None or config.budget is None:
            return []
        sizes = [tokens * width for width in self.whole_widths]
        if isinstance(config.budget, int):
            budget = config.budget
        else:
            reserve = step_reserve(tokens * self.vocabulary, step.trained, max(sizes, default=0))
            taken = max(self._input_bytes(config, tokens) + reserve, self.device_bytes(step, tokens))
            budget = step.spare - taken
        fitting = [size for size in reversed(sizes) if size <= budget]
        return fitting[: bisect.bisect_right(list(itertools.accumulate(fitting)), budget)]

    def _at_once(self, step: Step, tokens: int, experts: int) -> int:
        """How many tokens a part with so many experts works on at a time. With none it is never tiled."""
        config = step.activations
        size = config.tile_size(True, experts) if config is not None and experts else None
        if step.expert_owners > 1 and experts > 1:
            size = most_rows(tokens * self.chosen, size and size * self.chosen) // self.chosen
        return min(tokens, size or tokens)

    def token_traffic(self, step: Step, tokens: int, kept_blocks: int) -> int:
        """Rows go there and back in forward, recomputation and backward. In rounds they go once more."""
        recomputed = 0 if step.activations is None else len(self.trips) - kept_blocks
        total = 0.0
        for number, (experts, width) in enumerate(self.trips):
            in_rounds = self._at_once(step, tokens, experts) < tokens
            total += tokens * width * (2 + (number < recomputed) + in_rounds / 2)
        return round(total * (step.expert_owners - 1) / step.expert_owners)

    def _input_bytes(self, config: ActivationConfig, tokens: int) -> int:
        """The part of the checkpoints that is on the device."""
        every = self.checkpoint_bytes(tokens)
        return min(every, _INPUTS_HELD * tokens * self.hidden * self.itemsize) if config.offload else every

    def device_bytes(self, step: Step, tokens: int, kept_bytes: int = 0) -> int:
        """The peak is in the last block's backward, or else in the loss.

        Args:
            kept_bytes: What blocks keep under a budget. It is freed before any block is recomputed.
        """
        config, at_once = step.activations, partial(self._at_once, step, tokens)
        held = [sum(at_once(experts) * width for experts, width in own.items()) for own in self.blocks]
        kept, working = sum(held), (_BACKWARD_SHARE - 1) * max(held, default=0)
        if config is not None:
            kept = self._input_bytes(config, tokens) + kept_bytes
            working += max(0, max(held, default=0) - kept_bytes)
        if step.expert_owners > 1:
            working += tokens * _SENT_COPIES * max(width for _, width in self.trips) / 2
        panel = min(self.largest, GPU_PANEL_WEIGHTS) * self.itemsize * step.is_quantized
        return round(kept + max(working + panel, self._loss_bytes(step, tokens) - step.gather_buffers))

    def _loss_bytes(self, step: Step, tokens: int) -> int:
        states = tokens * self.hidden * (4 + 4 * self.itemsize)
        if step.slices_head:
            logits = min(tokens * self.vocabulary, GPU_LOGITS)
            piece = min(self.hidden * self.vocabulary, SLICE_WEIGHTS) * self.itemsize
            return states + tokens * self.hidden * self.itemsize + logits * (4 + 2 * self.itemsize) + piece
        rows = min(tokens, chunk_rows(self.vocabulary, on_gpu=True))
        return states + rows * self.vocabulary * (4 + self.itemsize)
