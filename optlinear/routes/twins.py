"""Trying a module's code on a copy with made-up values, which changes nothing and involves no other rank."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from optlinear.interop.engines import full_shape, own_class
from optlinear.layers.host import AdapterHost

CONTAINERS = (list, dict, set)
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_MOST_SAMPLE_VALUES = 1 << 24


def sample_like(tensor: Tensor, shape: Sequence[int], generator: torch.Generator) -> Tensor:
    if torch.Size(shape).numel() > _MOST_SAMPLE_VALUES:
        raise ValueError("The part is too large to try.")
    if tensor.is_floating_point():
        return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") + 0.25
    return torch.randint(2, tuple(shape), generator=generator, device="cpu").to(tensor.dtype)


def twin_of(
    module: nn.Module, forwards: Mapping[nn.Module, Callable[..., Tensor]], generator: torch.Generator
) -> Any:
    """A copy on the CPU, in fp32 and without hooks. Each module in `forwards` only runs that function."""
    twin: Any = object.__new__(own_class(module))
    own = vars(twin)
    # In one step, since a call in another thread may give the module an attribute.
    own.update(vars(module))
    own.update({name: copy.copy(value) for name, value in own.items() if isinstance(value, CONTAINERS)})
    for name in ("forward", "_compiled_call_impl"):
        own.pop(name, None)
    for table in HOOK_TABLES:
        own[table] = {}
    if module in forwards:
        own["forward"] = forwards[module]
        return twin
    if isinstance(module, AdapterHost):
        twin.active = ()
    for table in ("_parameters", "_buffers"):
        tensors = vars(module)[table].items()
        own[table] = {n: t if t is None else sample_like(t, full_shape(t), generator) for n, t in tensors}
    twin._modules = {
        n: m if m is None else twin_of(m, forwards, generator) for n, m in module._modules.items()
    }
    return twin


def state_of_twin(twin: nn.Module, inputs: Sequence[Tensor]) -> list[object]:
    """What a call must not change."""
    objects = [v for m in twin.modules() for v in (*vars(m).values(), *m._buffers.values())] + [*inputs]
    counts: list[object] = [v._version for v in objects if isinstance(v, Tensor)]
    counts += [len(v) for v in objects if isinstance(v, CONTAINERS)]
    return [*counts, *map(id, objects)]


@contextmanager
def unseen() -> Iterator[None]:
    """For a trial. It is hidden from modes that count or record the model's operations."""
    with (
        torch._C._DisableTorchDispatch(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        yield
