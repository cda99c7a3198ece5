"""The router's auxiliary loss, over all ranks' tokens.

It multiplies each expert's share of the tokens by its mean probability. So the mean of the ranks' own losses
is not the whole batch's loss, and would ask each rank's few tokens to be spread evenly.
"""

import sys
from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from optlinear.basics.scoped import scoped
from optlinear.errors import UnsupportedError
from optlinear.layers.experts import owned_experts
from optlinear.patches.gates import Gate
from optlinear.patches.patch import Function, given_arguments
from optlinear.routes.twins import unseen
from optlinear.weight import passes, ranks

if TYPE_CHECKING:
    from transformers import Trainer

NAME = "load_balancing_loss_func"
# What `Trainer` is going to multiply the model's loss by.
_trainers_factor: ContextVar[int] = ContextVar("optlinear_trainers_factor", default=1)


def _trains_divided_experts(_: object) -> bool:
    model = passes.running_model()
    return torch.is_grad_enabled() and ranks.has_peers() and model is not None and bool(owned_experts(model))


IN_TRAINING = Gate("A pass with gradients, of such a model", _trains_divided_experts)


def modules_with_loss(mixtrals: Any, model_class: type | None) -> list[Any]:
    """Each family has its own copy of the function, and TRL calls Mixtral's for all."""
    homes = (sys.modules.get(cls.__module__) for cls in (model_class or object).__mro__)
    found = (vars(home)[NAME] for home in homes if NAME in getattr(home, "__dict__", ()))
    return list(dict.fromkeys([mixtrals, *(sys.modules[function.__module__] for function in found)]))


def _sums(logits: Sequence[Tensor], top_k: int, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Over all layers: each expert's tokens followed by their total, and its summed probability."""
    device, experts = logits[0].device, logits[0].shape[-1]
    counts, total = torch.zeros(experts + 1, device=device), torch.zeros(experts, device=device)
    for layer in logits:
        probabilities = layer.to(device).softmax(-1)
        weights = counts.new_ones(len(layer)) if mask is None else mask.reshape(-1).to(counts)
        chosen = probabilities.topk(top_k).indices
        counts.scatter_add_(0, chosen.flatten(), weights.repeat_interleave(top_k))
        counts[-1] += weights.sum()
        total = total + (probabilities.float() * weights[:, None]).sum(0)
    return counts, total


def _loss(counts: Tensor, probabilities: Tensor) -> Tensor:
    return len(probabilities) * (counts[:-1] * probabilities).sum() / counts[-1].square()


@cache
def _check_formula(stock: Function) -> None:
    with unseen(), torch.device("cpu"):
        logits, mask = torch.arange(48.0).view(2, 6, 4).sin().unbind(), torch.tensor([[1, 1, 1], [1, 1, 0]])
        is_same = torch.allclose(stock(logits, 4, 2, mask), _loss(*_sums(logits, 2, mask)))
    if not is_same:
        raise UnsupportedError(
            "This model's auxiliary loss is not one that optlinear can sum over ranks. Leave out "
            "output_router_logits=True or expert_parallel=True."
        )


def over_all_ranks(stock: Function) -> Function:
    def loss(*args: Any, **kwargs: Any) -> Any:
        given = given_arguments(stock, *args, **kwargs)
        if not isinstance(given["gate_logits"], tuple):
            return stock(*args, **kwargs)
        _check_formula(stock)
        counts, own = _sums(given["gate_logits"], given["top_k"], given["attention_mask"])
        every = torch.cat([counts, own.detach()])
        dist.all_reduce(every)
        counts, total = every.split([len(counts), len(own)])
        # The value is the whole batch's. The engine divides this rank's gradient by the number of ranks.
        total = total + dist.get_world_size() * (own - own.detach())
        return _loss(counts, total) / _trainers_factor.get()

    return loss


def compute_loss(stock: Function) -> Function:
    """`Trainer` scales the loss as one rank's share of a sum over tokens, which the auxiliary loss is not."""

    def compute(self: "Trainer", *args: Any, **kwargs: Any) -> Any:
        has_count = given_arguments(stock, self, *args, **kwargs)["num_items_in_batch"] is not None
        takes_count = self.model_accepts_loss_kwargs or self.compute_loss_func is not None
        is_summed = has_count and takes_count and self.args.average_tokens_across_devices
        with scoped(_trainers_factor, self.accelerator.num_processes if is_summed else 1):
            return stock(self, *args, **kwargs)

    return compute
