"""Which calls of a model's checkpointed blocks keep their activations, within a number of bytes.

Every call begins by keeping them, and each saved tensor is counted as it comes. When the budget is full the
oldest call is dropped. So no size is guessed, and it is the last blocks that keep theirs: backward has
freed those by the time that it recomputes a block.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from optlinear.adapters.method import Adapter
from optlinear.interop.checkpoints import has_saving_hooks
from optlinear.interop.engines import held_bytes
from optlinear.log import warn
from optlinear.routes.keeping import Activations
from optlinear.routes.partners import common_items, find_partners
from optlinear.routes.spare import spare_bytes, step_reserve
from optlinear.weight import passes

if TYPE_CHECKING:
    from optlinear.routes.partners import Partners

_Result = TypeVar("_Result")
# The most that may be kept on a device, from the bytes that the running block has saved.
_Limit = Callable[[int], int]


class _Place(NamedTuple):
    """The numbers of a call's stack, of that stack's pass, and of the call in it. Partners share them."""

    stack: int
    turn: int
    position: int


class _Need(NamedTuple):
    """What a block saved for an input of so many values."""

    values: int
    nbytes: int


class _Call(Activations):
    """One call of a block, which charges the ledger for what it saves."""

    def __init__(
        self, stack: "BlockStack", device: torch.device, limit: _Limit, resident: Iterable[Tensor]
    ) -> None:
        super().__init__(resident)
        self.ledger, self.device, self.limit = stack.ledger, device, limit
        self.place = _Place(stack.number, stack.turn, len(stack.calls))
        self.partners = frozenset(stack.partners)

    def grow(self, nbytes: int) -> None:
        super().grow(nbytes)
        self.ledger.charge(self, nbytes)


class _Ledger:
    """The calls that keep their activations, in all of a model's stacks and passes, from the oldest on.

    Attributes:
        widest: The most outputs that a layer has for a token, which in a language model are its logits.
        trained_outside: How many values are trained outside the stacks.
    """

    def __init__(self) -> None:
        self.calls: list[_Call] = []
        self.held: Counter[torch.device] = Counter()
        self.stacks = self.widest = self.trained_outside = 0

    def recount(self) -> None:
        """Forget what has been freed, by a backward pass or with a graph that had none."""
        self.calls = [call for call in self.calls if call.is_kept and call.is_in_use()]
        self.held.clear()
        for call in self.calls:
            call.recount()
            self.held[call.device] += call.nbytes

    def drop(self, call: _Call) -> None:
        call.drop()
        self.calls.remove(call)
        self.held[call.device] -= call.nbytes

    def charge(self, call: _Call, nbytes: int) -> None:
        """Note that the running call has grown, and drop calls until the rest fit."""
        # With "auto" even a call that keeps nothing lowers the limit, since it needs room to be recomputed.
        limit = call.limit(call.nbytes)
        if call.is_kept:
            self.held[call.device] += nbytes
            if call.nbytes > limit:
                self.drop(call)
        if self.held[call.device] <= limit:
            return
        # A call with other partners stays, since they would not hear of its end.
        for oldest in [c for c in self.calls if c.device == call.device and c.partners <= call.partners]:
            self.drop(oldest)
            if self.held[call.device] <= limit:
                return

    def agree(self, partners: "Partners") -> None:
        """Drop the calls that any of those ranks has dropped."""
        shared = [call for call in self.calls if call.partners and call.partners <= {*partners}]
        common = common_items({call.place for call in shared}, partners)
        for call in shared:
            if call.place not in common:
                self.drop(call)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"calls": [], "held": Counter()}


class BlockStack:
    """The blocks that one module calls. As that module's forward hook, it ends the pass that `open` began.

    Attributes:
        turn: The number of its last pass.
        calls: Those of that pass.
    """

    def __init__(self, ledger: _Ledger) -> None:
        self.ledger, self.number, self.turn = ledger, ledger.stacks, 0
        ledger.stacks += 1
        self.calls: list[_Call] = []
        self.partners: Partners = ()
        self._budget: int | str | None = None
        self._trained = 0
        # By the call's position in a pass.
        self._needs: dict[int, _Need] = {}

    def open(self, caller: nn.Module, budget: int | str | None) -> None:
        self.ledger.recount()
        self.turn += 1
        self.calls, self.partners, self._budget = [], find_partners(caller), budget
        if budget == "auto":
            self._trained = self.ledger.trained_outside + _trained_values(caller.parameters())

    def __call__(self, caller: nn.Module, args: object, output: object) -> None:
        if torch.compiler.is_compiling() or self._budget is None:
            return
        self._budget = None
        # After an exception there is no output, and the other ranks may be anywhere.
        if output is None or not self.partners:
            return
        # A sharded base is still being gathered until the whole model's pass has ended.
        if not passes.join(partial(self._end, self.partners)):
            self._end(self.partners, is_complete=True)

    def _end(self, partners: "Partners", is_complete: bool) -> None:
        if is_complete:
            self.ledger.agree(partners)

    def keeping(
        self, function: Callable[..., _Result], block: nn.Module, keywords: object, leaves_inputs: bool
    ) -> Callable[..., _Result]:
        """The function to checkpoint in place of `function`.

        Args:
            keywords: The arguments that are bound to it already.
            leaves_inputs: Whether the checkpoint keeps the other arguments on their device.
        """
        if self._budget is None or not torch.is_grad_enabled():
            return function

        def run(*args: object, **kwargs: object) -> _Result:
            if self._budget is None or passes.in_backward():
                return function(*args, **kwargs)
            bound = _tensors((kwargs, keywords))
            inputs = [*_tensors(args), *bound]
            if not inputs or not torch.is_grad_enabled() or not has_saving_hooks():
                warn(
                    f"ActivationConfig's budget is not used for {type(block).__name__}. It needs a block "
                    "that is given a tensor, in torch's own checkpoint function."
                )
                return function(*args, **kwargs)
            call = self._begin(inputs[0], [*(inputs if leaves_inputs else bound), *_constants(block)])
            with call.running():
                result = function(*args, **kwargs)
            self._needs[call.place.position] = _Need(inputs[0].numel(), call.nbytes)
            return result

        return run

    def _begin(self, x: Tensor, resident: Sequence[Tensor]) -> _Call:
        call = _Call(self, x.device, self._limit(x), resident)
        self.calls.append(call)
        self.ledger.calls.append(call)
        # A block that is too large would push out all the others, and then be dropped itself.
        last = self._needs.get(call.place.position)
        if last is not None and x.numel() >= last.values and last.nbytes > call.limit(last.nbytes):
            self.ledger.drop(call)
        return call

    def _limit(self, x: Tensor) -> _Limit:
        budget = self._budget
        if isinstance(budget, int):
            return lambda own: budget
        room = spare_bytes(x.device) + self.ledger.held[x.device]
        logits, trained = x.shape[:-1].numel() * self.ledger.widest, self._trained
        largest = max((call.nbytes for call in self.calls), default=0)
        return lambda own: room - step_reserve(logits, trained, max(own, largest))

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"calls": [], "partners": (), "_budget": None}


def _tensors(values: object) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _constants(block: nn.Module) -> list[Tensor]:
    adapters = (module for module in block.modules() if isinstance(module, Adapter))
    return [*block.buffers(), *(tensor for adapter in adapters for tensor in adapter.shared_tensors())]


def _trained_values(parameters: Iterable[nn.Parameter]) -> int:
    return sum(held_bytes(p) // p.element_size() for p in parameters if p.requires_grad)


def _output_width(module: nn.Module) -> int:
    """An embedding counts, since a model may compute its logits with that table."""
    if isinstance(module, nn.Embedding):
        return module.num_embeddings
    return module.out_features if isinstance(module, nn.Linear) else 0


def _stacks_in(model: nn.Module) -> dict[nn.Module, BlockStack]:
    hooks = ((module, hook) for module in model.modules() for hook in module._forward_hooks.values())
    return {module: hook for module, hook in hooks if isinstance(hook, BlockStack)}


def budget_stacks(model: nn.Module, callers: Sequence[nn.Module]) -> dict[nn.Module, BlockStack]:
    """Give each of these modules a stack, unless it has one. They share one budget."""
    stacks = _stacks_in(model)
    ledger = next((stack.ledger for stack in stacks.values()), _Ledger())
    for caller in callers:
        if caller not in stacks:
            stacks[caller] = BlockStack(ledger)
            caller.register_forward_hook(stacks[caller], always_call=True)
    inside = {p for caller in callers for p in caller.parameters()}
    ledger.trained_outside = _trained_values(p for p in model.parameters() if p not in inside)
    ledger.widest = max(ledger.widest, *map(_output_width, model.modules()))
    return stacks


def count_kept(model: nn.Module) -> tuple[int, int]:
    """How many blocks kept their activations in the last training pass with a budget, and how many ran."""
    calls = [call for stack in _stacks_in(model).values() for call in stack.calls]
    return sum(call.is_kept for call in calls), len(calls)
