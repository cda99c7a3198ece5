"""Giving values to the tensors that no checkpoint provides, so that none is left as stale memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from optlinear.errors import UnsupportedError
from optlinear.interop.architectures import mark_initialized
from optlinear.loading.hf.construction import is_custom
from optlinear.weight.devices import has_own_memory


@contextmanager
def seeded_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Draw from `seed` inside the block, and leave the caller's generators as they were."""
    is_gpu = has_own_memory(device)
    with torch.random.fork_rng([device] * is_gpu, device_type=device.type if is_gpu else "cpu"):
        torch.default_generator.manual_seed(seed)
        if is_gpu:
            with torch.accelerator.device_index(device.index):
                torch.get_device_module(device).manual_seed(seed)
        yield


def set_tensor(model: nn.Module, key: str, value: Tensor) -> None:
    path, _, name = key.rpartition(".")
    module = model.get_submodule(path)
    if name in module._parameters:
        value = value if isinstance(value, nn.Parameter) else nn.Parameter(value, value.is_floating_point())
    setattr(module, name, mark_initialized(value))


@dataclass(frozen=True)
class Vacancy:
    """A parameter or buffer that is on meta, as `placeholder`."""

    key: str
    module: nn.Module
    table: dict[str, Any]
    name: str
    placeholder: Tensor

    @property
    def tensor(self) -> Tensor:
        return self.table[self.name]


def vacancies(modules: Iterable[tuple[str, nn.Module]]) -> list[Vacancy]:
    return [
        Vacancy(f"{path}.{name}" if path else name, module, table, name, tensor)
        for path, module in modules
        for table in (module._parameters, module._buffers)
        for name, tensor in table.items()
        if tensor is not None and tensor.is_meta
    ]


class Filler:
    """Fills tensors with their constructor's values, where known, before the model's `_init_weights` runs.

    Args:
        constructed: The values that the constructor gave, by key.
        rebuild: Runs the constructor again for those values, if they turn out to be needed.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        constructed: Mapping[str, Tensor],
        rebuild: Callable[[], Mapping[str, Tensor]] = dict,
    ) -> None:
        self.model_name, self.constructed, self.rebuild = type(model).__name__, constructed, rebuild
        self.has_custom_code = any(is_custom(type(module)) for module in model.modules())
        self._versions: dict[str, tuple[int, int]] = {}

    def start(self, vacancy: Vacancy, device: torch.device) -> None:
        like = vacancy.placeholder
        with torch.inference_mode(False):
            # NaN shows what the model's initialisation never reaches.
            value = torch.full_like(like, torch.nan if like.is_floating_point() else 0, device=device)
        if vacancy.key in self.constructed:
            value.copy_(self.constructed[vacancy.key].detach())
        value = nn.Parameter(value, like.requires_grad) if isinstance(like, nn.Parameter) else value
        vacancy.table[vacancy.name] = value
        self._versions[vacancy.key] = id(value), value._version

    def _is_unset(self, vacancy: Vacancy) -> bool:
        tensor = vacancy.tensor
        if tensor.is_floating_point():
            return tensor.numel() > 0 and bool(tensor.max().isnan())
        unwritten = self._versions[vacancy.key] == (id(tensor), tensor._version) and not tensor.any()
        return (
            self.has_custom_code and vacancy.key not in self.constructed and tensor.numel() > 0 and unwritten
        )

    @torch.no_grad()
    def complete(self, vacancy: Vacancy) -> None:
        """After `_init_weights`: what that left alone gets the value that its constructor would give it."""
        module, key = vacancy.module, vacancy.key
        if not self._is_unset(vacancy):
            return
        if key in self.constructed and not isinstance(vacancy.placeholder, nn.Parameter):
            # A buffer that its constructor left unset on purpose, such as a cache.
            vacancy.tensor.nan_to_num_(0, torch.inf, -torch.inf)
        elif callable(reset := getattr(module, "reset_parameters", None)):
            reset()
        elif isinstance(module, Conv1D):
            vacancy.tensor.copy_(getattr(Conv1D(module.nf, module.nx), vacancy.name))
        if self._is_unset(vacancy) and key in self.rebuild():
            vacancy.tensor.copy_(self.rebuild()[key])
        if self._is_unset(vacancy):
            raise UnsupportedError(
                f"{key} is in no checkpoint, and {self.model_name}._init_weights does not set it, so it "
                "would hold stale memory. Set it there, or build and save the model outside Init."
            )
