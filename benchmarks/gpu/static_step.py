"""One step of greedy decoding whose inputs and outputs never move, so that a CUDA graph can hold it."""

import torch
from transformers import StaticCache


class StaticStep:
    """Each call feeds `token` to the model, and overwrites it with the next one.

    The cache counts its length on the GPU, and the model takes positions and the mask from that. So a
    replay of a captured call advances just as a call does.

    Args:
        model: A causal language model in eval mode.
        prompt: Token ids `[batch, length]` on the model's device, without padding.
        steps: The most calls between two restarts. One more would write beyond the cache.

    Attributes:
        token: `[batch, 1]`, the newest token of each sequence.

    Example:
        >>> step = StaticStep(model, prompt, steps=8)
        >>> tokens = step.decode()
    """

    def __init__(self, model, prompt, steps):
        self.model = model
        self.prompt = prompt
        self.steps = steps
        self.cache = StaticCache(config=model.config, max_cache_len=prompt.shape[1] + steps)
        self.token = prompt.new_zeros(len(prompt), 1)
        self.restart()

    def __call__(self):
        self._advance(self.token)

    def restart(self):
        """Goes back to just after the prompt, in the same memory."""
        self.cache.reset()
        self._advance(self.prompt)

    def decode(self, replay=None):
        """Restarts, and returns all `[batch, steps + 1]` new tokens. `replay` stands in for each call."""
        step = replay or self
        self.restart()
        tokens = [self.token.clone()]
        for _ in range(self.steps):
            step()
            tokens.append(self.token.clone())
        return torch.cat(tokens, dim=1)

    @torch.no_grad()
    def _advance(self, ids):
        logits = self.model(input_ids=ids, cache=self.cache, use_cache=True, logits_to_keep=1).logits
        self.token.copy_(logits.argmax(dim=-1))
