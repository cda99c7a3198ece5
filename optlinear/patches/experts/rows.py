"""The rows of the table of patches that only expert parallelism needs."""

from functools import partial

from optlinear.patches.experts import engines, gradients, optimizers, router_loss, zero
from optlinear.patches.gates import Gate
from optlinear.patches.patch import How, Patch, When

_TRAINER = "transformers.trainer:Trainer"
_OWN_PARAMETERS = Gate("The adapters of divided experts")
# If a target has changed, no engine takes the model.
_DOORS = (
    "torch.nn.parallel:DistributedDataParallel.__init__",
    "deepspeed:initialize",
    f"{_TRAINER}.__init__",
)
_row = partial(Patch, when=When.EXPERT_PARALLEL, doors=_DOORS)

ROWS = (
    _row(
        ("torch.nn.parallel:DistributedDataParallel.__init__",),
        "module",
        gate=engines.owns_experts("module"),
        wrap=engines.building_ddp,
        why="Leaves each rank its own experts' adapters",
    ),
    _row(
        ("torch.distributed.fsdp:fully_shard",),
        "module mesh ignored_params",
        gate=Gate("A module whose experts are divided"),
        wrap=engines.fully_shard,
        why="The same",
        how=How.CODE,
    ),
    _row(
        ("deepspeed.runtime.engine:DeepSpeedEngine.__init__",),
        "optimizer model_parameters config_class",
        gate=engines.owns_experts("model"),
        wrap=zero.building_deepspeed,
        why="The same, and steps those adapters beside ZeRO's",
    ),
    _row(
        ("torch.distributed.fsdp:FullyShardedDataParallel.__init__",),
        "",
        gate=engines.owns_experts("module"),
        wrap=engines.refuse_fsdp1,
        why="Refuses",
    ),
    _row(
        ("torch.nn.utils.clip_grad:_get_total_norm",),
        "tensors norm_type error_if_nonfinite foreach",
        gate=_OWN_PARAMETERS,
        wrap=gradients.total_norm,
        why="Counts every rank's experts once",
        how=How.CODE,
    ),
    _row(
        ("torch.nn.utils.clip_grad:_clip_grads_with_norm_",),
        "parameters",
        gate=_OWN_PARAMETERS,
        wrap=gradients.clip_with_norm,
        why="Scales them apart from FSDP2's shards",
        how=How.CODE,
    ),
    _row(
        ("torch.amp:GradScaler._unscale_grads_",),
        "optimizer",
        gate=_OWN_PARAMETERS,
        wrap=gradients.unscale,
        why="All ranks skip a step if one's experts overflow",
    ),
    _row(
        ("torch.optim:Optimizer.add_param_group",),
        "param_group",
        gate=_OWN_PARAMETERS,
        wrap=optimizers.add_param_group,
        why="The optimizer's state dict holds all experts, and each rank loads its own from it",
    ),
    _row(
        (f"{_TRAINER}._save_optimizer_and_scheduler",),
        "output_dir",
        gate=engines.owns_experts("self.model"),
        wrap=optimizers.save_optimizer,
        why="Every rank gives its part of that state",
    ),
    _row(
        (f"transformers.models.mixtral.modeling_mixtral:{router_loss.NAME}",),
        "gate_logits top_k attention_mask",
        gate=router_loss.IN_TRAINING,
        wrap=router_loss.over_all_ranks,
        why="In the model's own file too, the router's auxiliary loss is the whole batch's",
        how=How.CODE,
        owners=router_loss.modules_with_loss,
    ),
    _row(
        (f"{_TRAINER}.compute_loss",),
        "num_items_in_batch",
        gate=engines.owns_experts("self.model"),
        wrap=router_loss.compute_loss,
        why="That loss is not multiplied by the number of ranks",
    ),
)
