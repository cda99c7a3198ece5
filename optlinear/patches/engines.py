"""Patches for DDP, DeepSpeed and FSDP2, which copy rank 0's parameters to all ranks but not the base.

So ranks must have loaded the same checkpoint, the base must stay where it is, and `DataParallel` cannot run.
"""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn

from optlinear.errors import ConfigError
from optlinear.interop.engines import is_divided
from optlinear.layers.ownership import ownership
from optlinear.layers.sites import frozen_weights
from optlinear.layers.state import loaded_states
from optlinear.log import logger
from optlinear.patches import scripts
from optlinear.patches.patch import Function, given_arguments
from optlinear.routes.activations import forgo_reentrance
from optlinear.weight import ranks
from optlinear.weight.devices import is_launched

if TYPE_CHECKING:
    from accelerate import Accelerator
    from deepspeed import DeepSpeedEngine
    from torch.nn.parallel import DistributedDataParallel
    from transformers import Trainer, TrainingArguments


def _require_one_base(model: nn.Module) -> None:
    if ranks.has_peers():
        samples = {
            f"{path}.{key}".lstrip("."): sample
            for path, state in loaded_states(model).items()
            for key, sample in state.base.digests.exact.items()
        }
        ranks.require_same_weights(partial(ranks.exchange, "Starting the engine"), samples)


def building_ddp(stock: Function) -> Function:
    def __init__(self: "DistributedDataParallel", *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        if ranks.is_everyone(getattr(self, "process_group", None)):
            _require_one_base(self.module)
        if self.find_unused_parameters and not self.static_graph:
            # DDP cannot see into a reentrant checkpoint, and would take all its adapters for unused.
            forgo_reentrance(self.module)

    return __init__


def building_deepspeed(stock: Function) -> Function:
    def __init__(self: "DeepSpeedEngine", *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        if ranks.is_everyone(getattr(self, "data_parallel_group", None)):
            _require_one_base(self.module)

    return __init__


def prepare_fsdp2(stock: Function) -> Function:
    """With `cpu_ram_efficient_loading` accelerate moves the model to the meta device, and then restores rank
    0's state dict, which lacks the base. Here rank 0's values are sent in place instead."""

    def prepare(accelerator: "Accelerator", model: nn.Module) -> Any:
        plugin = accelerator.state.fsdp_plugin
        _require_one_base(model)
        if not plugin.cpu_ram_efficient_loading:
            return stock(accelerator, model)
        with torch.no_grad():
            for tensor in dict.fromkeys(model.state_dict(keep_vars=True).values()):
                if not is_divided(tensor):
                    values = tensor.detach().to(accelerator.device).contiguous()
                    dist.broadcast(values, 0)
                    tensor.copy_(values)
        plugin.cpu_ram_efficient_loading = False
        try:
            return stock(accelerator, model)
        finally:
            plugin.cpu_ram_efficient_loading = True

    return prepare


def building_trainer(stock: Function) -> Function:
    """Keep `Trainer` from `DataParallel`, which would copy the model at each step, and set it up for DDP."""

    def __init__(self: "Trainer", *args: Any, **kwargs: Any) -> None:
        given = given_arguments(stock, self, *args, **kwargs)
        scripts.note_trainer(self, given)
        _leave_other_gpus(given["model"], given["args"])
        stock(self, *args, **kwargs)
        # It may have made the model or the arguments itself.
        if _leave_other_gpus(self.model, self.args):
            self._train_batch_size = self.args.train_batch_size
        if ownership(self.model).has_base:
            _require_all_ranks(self)
            _look_for_unused_adapters(self)

    return __init__


def _require_all_ranks(trainer: "Trainer") -> None:
    count = ranks.world_size()
    if is_launched() and count > 1 and trainer.accelerator.num_processes == 1 and not ranks.is_simulated():
        raise ConfigError(
            f"This launch has {count} processes, but Trainer is set up for one, so each would train an "
            "adapter of its own. On CPUs, pass use_cpu=True in its arguments."
        )


def _look_for_unused_adapters(trainer: "Trainer") -> None:
    """A batch may miss a vision tower or an expert, and DDP must be told so, or it waits for their gradients.

    `Trainer` tells it for a `PeftModel`, but not for a transformers model with gradient checkpointing.
    """
    handler = trainer.accelerator.ddp_handler
    if handler is not None and trainer.args.ddp_find_unused_parameters is None and not handler.static_graph:
        handler.find_unused_parameters = True


def _leave_other_gpus(model: object, args: "TrainingArguments | None") -> bool:
    if args is None or not isinstance(model, nn.Module) or args.n_gpu <= 1:
        return False
    devices = {weight.device for weight in frozen_weights(model)}
    if len(devices) == 1:
        logger.warning("Training on one of %d GPUs. To use all of them, launch with torchrun.", args.n_gpu)
    if devices:
        args._n_gpu = 1
    return bool(devices)
