"""Every patch of another library, and the one function that installs them.

Nothing else in optlinear changes another library. The manual's table of patches is made from this one.
"""

from functools import cache, partial
from typing import Any

from optlinear.loading.hf.version import check_names
from optlinear.patches import (
    bookkeeping,
    construction,
    counts,
    eight_bit,
    engines,
    gates,
    installing,
    scripts,
    state_dicts,
)
from optlinear.patches.experts import rows as expert_rows
from optlinear.patches.experts import zero
from optlinear.patches.gates import Gate
from optlinear.patches.patch import How, Patch, When
from optlinear.patches.peft import (
    answers,
    eva,
    functions,
    guards,
    optimizers,
    other_methods,
    recognition,
    stock_files,
    waiting_rows,
)
from optlinear.patches.transformers import (
    adapter_folders,
    generation,
    machines,
    methods,
    resizing,
    resuming,
    row_names,
    seams,
    trainer_saving,
)
from optlinear.patches.trl import fused_head, trainer_setup, vllm_sync

_MODELING = "transformers.modeling_utils"
_MODEL = f"{_MODELING}:PreTrainedModel"
_TRAINER = "transformers.trainer:Trainer"
_TUNER = "peft.tuners.tuners_utils:BaseTuner"
_VLLM = "trl.generation.vllm_generation:VLLMGeneration"

# Where a frozen model enters each library.
_INTO_PEFT = ("peft:PeftModel.__init__", f"{_TUNER}.__init__")
_INTO_TRAINER = (f"{_TRAINER}.__init__",)


def _into_trl(*kinds: str) -> tuple[str, ...]:
    return tuple(f"trl.trainer.{kind.lower()}_trainer:{kind}Trainer.__init__" for kind in kinds)


_LOAD_IS_CHECKED = "On an untested version, a tiny model must load as it does without optlinear"
_OVERLAID = Gate("A module with trained rows or an adapter's copy")

_inside_init = partial(Patch, when=When.INSIDE_INIT)
_first_model = partial(Patch, when=When.FIRST_MODEL)
_first_init = partial(Patch, when=When.FIRST_INIT)
_peft_function = partial(_first_init, gate=functions.ONLY_OURS, how=How.CODE)

_LOADING = (
    _inside_init(
        ("torch.nn:Linear.__init__",),
        "",
        gate=gates.INSIDE_INIT,
        wrap=construction.waiting_linear,
        why="A layer that is built by hand waits for `init_lora`",
    ),
    _inside_init(
        (f"{_MODEL}.from_pretrained",),
        "pretrained_model_name_or_path",
        gate=gates.INSIDE_INIT,
        wrap=partial(seams.entering, "_from_pretrained"),
        why="Runs optlinear's load",
    ),
    _inside_init(
        (f"{_MODEL}._from_config",),
        "config",
        gate=gates.INSIDE_INIT,
        wrap=partial(seams.entering, "_from_config"),
        why="Builds a random base, one block at a time",
    ),
    _inside_init(
        ("transformers.configuration_utils:PreTrainedConfig.get_config_dict",),
        "pretrained_model_name_or_path",
        gate=gates.INSIDE_INIT,
        wrap=seams.checked_config,
        why="Refuses absurd sizes before a config class acts on them",
    ),
    _inside_init(
        (f"{_MODELING}:get_hf_quantizer",),
        "config device_map",
        gate=seams.IN_LOAD,
        wrap=seams.no_quantizer,
        why="A quantized checkpoint is opened by our reader",
        check=_LOAD_IS_CHECKED,
    ),
    _inside_init(
        (f"{_MODELING}:get_checkpoint_shard_files",),
        "index_filename",
        gate=seams.IN_LOAD,
        wrap=seams.checked_index,
        why="Checks the index before its files are fetched",
    ),
    _inside_init(
        (f"{_MODELING}:_get_resolved_checkpoint_files",),
        "transformers_explicit_filename",
        gate=seams.IN_LOAD,
        wrap=seams.checked_files,
        why="Finds a packed base, and checks each file's header",
    ),
    _inside_init(
        (f"{_MODEL}.get_init_context",),
        "cls is_quantized",
        gate=seams.IN_LOAD,
        wrap=seams.meta_context,
        why="Builds the model without weights, under ZeRO-3 too",
    ),
    _inside_init(
        (f"{_MODEL}._load_pretrained_model",),
        "model state_dict checkpoint_files load_config",
        gate=seams.IN_LOAD,
        wrap=seams.load_weights,
        why="Reads and packs the weights",
        check=_LOAD_IS_CHECKED,
    ),
    _inside_init(
        (f"{_MODEL}._finalize_model_loading",),
        "loading_info",
        gate=seams.IN_LOAD,
        wrap=seams.already_finalized,
        why="Is skipped, since our load has tied and filled the weights",
        check=_LOAD_IS_CHECKED,
    ),
    _inside_init(
        ("transformers.models.auto.auto_factory:_BaseAutoModelClass.from_pretrained",),
        "",
        gate=gates.INSIDE_INIT,
        wrap=adapter_folders.auto_from_pretrained,
        why="In each `Auto` class, an adapter's folder opens the base that it records",
        owners=adapter_folders.auto_classes,
    ),
    _inside_init(
        (
            "transformers.models.auto.auto_factory:find_adapter_config_file",
            "transformers.integrations.peft:find_adapter_config_file",
        ),
        "model_id",
        gate=gates.INSIDE_INIT,
        wrap=adapter_folders.unless_looked_up,
        why="Keeps transformers from opening that adapter too",
    ),
    _inside_init(
        (f"{_MODELING}:maybe_load_adapters",),
        "",
        gate=gates.INSIDE_INIT,
        wrap=adapter_folders.only_outside_init,
        why="Refuses an adapter in a `from_pretrained` that was looked up before the block",
    ),
    _inside_init(
        (f"{_MODEL}._get_resized_lm_head",),
        "",
        gate=gates.INSIDE_INIT,
        wrap=construction.plain_layers,
        why="The new head stays plain",
    ),
)

_MODEL_METHODS = (
    _first_model(
        (f"{_MODEL}.save_pretrained",),
        "save_directory is_main_process state_dict",
        gate=gates.has_role("self"),
        wrap=methods.save_pretrained,
        why="Writes the adapters",
    ),
    _first_model(
        ("transformers.utils:PushToHubMixin._upload_modified_files",),
        "working_dir",
        gate=gates.is_whole("self"),
        wrap=methods.upload_with_card,
        why="Pushes the adapter's model card",
    ),
    _first_model(
        (f"{_MODEL}.resize_token_embeddings",),
        "new_num_tokens pad_to_multiple_of",
        gate=gates.is_whole("self"),
        wrap=resizing.resize_token_embeddings,
        why="Makes new and spare rows trainable, and refuses to drop trained ones",
    ),
    _first_model(
        (f"{_MODELING}:ModuleUtilsMixin.device", f"{_MODELING}:ModuleUtilsMixin.dtype"),
        "",
        gate=methods.STARTS_PACKED,
        wrap=methods.of_first_weight,
        why="Are those of that weight, and not an adapter's",
    ),
    _first_model(
        (f"{_MODELING}:ModuleUtilsMixin.num_parameters",),
        "only_trainable exclude_embeddings",
        gate=gates.has_base("self"),
        wrap=counts.num_parameters,
        why="Counts the packed weights too, and so `Trainer`'s `total_flos` does",
    ),
    _first_model(
        (f"{_MODEL}.get_memory_footprint",),
        "return_buffers",
        gate=gates.has_base("self"),
        wrap=counts.get_memory_footprint,
        why="Counts this rank's packed bytes too",
    ),
    _first_model(
        (f"{_MODEL}.forward",),
        "",
        gate=Gate("A frozen model's call with `adapter_names=`"),
        wrap=row_names.forward,
        why="In each of the model's classes, gives each row its adapter",
        owners=row_names.forwarding_classes,
    ),
    _first_model(
        ("transformers:GenerationMixin.generate",),
        "synced_gpus",
        gate=gates.has_role("self"),
        wrap=generation.generate,
        why="In each of the model's classes, decodes fused and lets ranks finish at different lengths",
        owners=generation.generating_classes,
    ),
    _first_model(
        tuple(f"{_MODEL}.{name}" for name in answers.NAMES),
        "",
        gate=Gate("A frozen model without stock PEFT's adapters"),
        wrap=answers.Answer,
        why="PEFT's and transformers' adapter methods work on our adapters",
        how=How.NEW_NAME,
    ),
    _first_model(
        (
            "torch.nn:Module.get_parameter",
            "torch.nn:Module.get_buffer",
            f"{_MODEL}.tie_weights",
            "accelerate:Accelerator.prepare",
            "accelerate:Accelerator.prepare_model",
        ),
        "self",
        gate=_OVERLAID,
        wrap=bookkeeping.on_registered,
        why="See the frozen original. All other code that reads `weight` gets the adapter's",
    ),
    _first_model(
        (
            "torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam.reset_sharded_param",
            "torch.distributed.checkpoint.state_dict:_get_fqns",
        ),
        "",
        gate=_OVERLAID,
        wrap=bookkeeping.on_registered,
        why="See the frozen original too",
        needs_ranks=True,
    ),
    _first_model(
        (
            "transformers.configuration_utils:PreTrainedConfig.save_pretrained",
            "accelerate:Accelerator.save_model",
        ),
        "save_directory",
        gate=Gate("A folder with a frozen model's state dict"),
        wrap=state_dicts.then_stop_plain_loads,
        why="Keep plain transformers from opening it, and making up the base",
    ),
)

_ENGINES = (
    _first_init(
        ("torch.nn.parallel:DistributedDataParallel.__init__",),
        "",
        gate=gates.has_base("module"),
        wrap=engines.building_ddp,
        why="Checks that all ranks have the same base, since no engine broadcasts it",
    ),
    _first_init(
        ("deepspeed.runtime.engine:DeepSpeedEngine.__init__",),
        "",
        gate=gates.has_base("model"),
        wrap=engines.building_deepspeed,
        why="Checks the same",
        doors=("deepspeed:initialize",),
    ),
    _first_init(
        ("deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer.load_state_dict",),
        "state_dict_list",
        gate=Gate("A checkpoint of a run with `expert_parallel=True`"),
        wrap=zero.refuse_divided_state,
        why="Says why another run cannot resume from it",
        check="DeepSpeed does not find its keys",
        doors=None,
    ),
    _first_init(
        ("accelerate.utils.fsdp_utils:fsdp2_prepare_model",),
        "accelerator",
        gate=gates.has_base("model"),
        wrap=engines.prepare_fsdp2,
        why="Checks the same, and does not move the model to the meta device",
        how=How.CODE,
        doors=("accelerate:Accelerator.prepare",),
    ),
    _first_init(
        ("accelerate.utils:is_peft_model",),
        "",
        gate=gates.is_adapter_model("model"),
        wrap=recognition.is_peft_model,
        why="Is true, so that TRL needs no second model",
        check="A trainer of TRL's that has loaded a second model raises",
        how=How.CODE,
        doors=None,
    ),
    _first_init(
        ("accelerate.utils.fsdp_utils:is_peft_model",),
        "",
        gate=gates.is_adapter_model("model"),
        wrap=recognition.is_not_peft_model,
        why="Stays false, so that accelerate's FSDP checkpoints keep their format",
        doors=("accelerate:Accelerator.prepare",),
    ),
    _first_init(
        ("torch.distributed.checkpoint.default_planner:DefaultLoadPlanner.create_local_plan",),
        "self",
        gate=Gate("A frozen model's state dict"),
        wrap=state_dicts.with_room_for_record,
        why="Loads one whose record is missing, or has another length",
        check="torch refuses an entry that is missing or has another size",
        doors=None,
    ),
)

_TRAINERS = (
    _first_init(
        (f"{_TRAINER}.__init__",),
        "model args",
        gate=Gate("A frozen base"),
        wrap=engines.building_trainer,
        why="Avoids `DataParallel`, has DDP look for unused adapters, and refuses to train alone in a launch",
    ),
    _first_init(
        (f"{_TRAINER}.save_model",),
        "output_dir _internal_call",
        gate=gates.has_base("self.model"),
        wrap=trainer_saving.save_model,
        why="Writes an adapter under every engine",
        doors=_INTO_TRAINER,
    ),
    _first_init(
        (f"{_TRAINER}._push_from_checkpoint",),
        "checkpoint_folder",
        gate=gates.has_base("self.model"),
        wrap=trainer_saving.push_from_checkpoint,
        why="Pushes all of the adapter's files",
        doors=_INTO_TRAINER,
    ),
    _first_init(
        (f"{_TRAINER}.train",),
        "resume_from_checkpoint",
        gate=gates.is_adapter_model("self.model"),
        wrap=resuming.watched_training,
        why="Checks that a resume has loaded the adapters, and reorders an optimizer's state from PEFT",
        doors=_INTO_TRAINER,
    ),
    _first_init(
        (f"{_TRAINER}.train",),
        "resume_from_checkpoint",
        gate=gates.has_base("self.model"),
        wrap=machines.checked_training,
        why="Checks that all ranks resume from one checkpoint, and share the folders that they must",
        doors=_INTO_TRAINER,
    ),
    _first_init(
        (f"{_TRAINER}._load_from_checkpoint",),
        "resume_from_checkpoint model",
        gate=gates.has_base("self.model"),
        wrap=resuming.load_from_checkpoint,
        why="Resumes from an adapter's folder",
        check="A resume that has loaded no adapter raises",
        doors=_INTO_TRAINER,
    ),
    _first_init(
        (f"{_TRAINER}._inner_training_loop",),
        "resume_from_checkpoint",
        gate=gates.has_base("self.model"),
        wrap=resuming.before_engine,
        why="Loads the adapters before DeepSpeed or FSDP2 splits the model",
        check="A resume that has loaded no adapter raises",
        doors=_INTO_TRAINER,
    ),
    _first_init(
        ("transformers.trainer:deepspeed_load_checkpoint",),
        "checkpoint_path load_module_strict",
        gate=gates.is_adapter_model("deepspeed_engine"),
        wrap=resuming.deepspeed_load,
        why="Opens ZeRO's state of a run with stock PEFT",
        check="DeepSpeed refuses keys that it does not know",
        doors=None,
    ),
    _first_init(
        (f"{_TRAINER}._load_best_model",),
        "",
        gate=gates.is_adapter_model("self.model"),
        wrap=resuming.load_best_model,
        why="Loads the best adapter",
        doors=_INTO_TRAINER,
    ),
    _first_init(
        ("sentence_transformers.base.trainer:BaseTrainer._load_from_checkpoint",),
        "checkpoint_path",
        gate=resuming.HOLDS_ADAPTER_MODEL,
        wrap=resuming.load_sentence_modules,
        why="Resumes without loading a second, dense model",
        # Where earlier versions have it. They can still train, and only refuse to resume.
        doors=("sentence_transformers.trainer:SentenceTransformerTrainer._load_from_checkpoint",),
    ),
    _first_init(
        ("bitsandbytes.optim:GlobalOptimManager.register_module_override",),
        "param_name config",
        gate=eight_bit.IS_OVERLAID,
        wrap=eight_bit.register_module_override,
        why="Reaches the adapters' copies, so that a trained embedding's optimizer stays in 32 bits",
    ),
)

_PEFT = (
    _first_init(
        _INTO_PEFT,
        "",
        gate=gates.has_base("model"),
        wrap=guards.stacking,
        why="Switch off an untrained adapter of ours, which PEFT would freeze",
        doors=_INTO_PEFT,
    ),
    _first_init(
        ("peft:PeftModel.__init__", "peft:PeftModel.add_adapter", f"{_TUNER}.inject_adapter"),
        "",
        gate=gates.INSIDE_INIT,
        wrap=construction.plain_layers,
        why="The layers of PEFT's adapter stay plain",
        check="A layer that waits for `init_lora` refuses to run",
        doors=None,
    ),
    _first_init(
        (f"{_TUNER}.inject_adapter",),
        "adapter_name",
        gate=gates.has_base("model"),
        wrap=guards.checking_targets,
        why="Refuses packed targets that PEFT would leave out",
        doors=_INTO_PEFT,
    ),
    _first_init(
        ("peft.utils:ModulesToSaveWrapper.update",),
        "adapter_name",
        gate=gates.has_base("self.original_module"),
        wrap=guards.dense_copy,
        why="`modules_to_save` trains a dense copy of a packed module",
        doors=_INTO_PEFT,
    ),
    _first_init(
        ("peft.tuners.tuners_utils:clone_module",),
        "share_weights",
        gate=gates.has_base("module"),
        wrap=other_methods.sharing_the_base,
        why="Repeated blocks share their packed weights",
        doors=_INTO_PEFT,
    ),
    _first_init(
        ("peft.tuners.adaption_prompt.layer:_BaseAdaptedAttention.__init__",),
        "",
        gate=gates.has_base("model"),
        wrap=other_methods.lending_a_parameter,
        why="LLaMA-Adapter finds the device of an attention that has no parameter",
        check="PEFT fails when it finds no parameter",
        doors=None,
    ),
    _first_init(
        ("peft:get_peft_model",),
        "peft_config",
        gate=gates.has_base("model"),
        wrap=waiting_rows.training_waiting_rows,
        why="Gives PEFT's adapter the new and repaired token rows",
        how=How.CODE,
        doors=_INTO_PEFT,
    ),
    _first_init(
        ("peft:prepare_model_for_kbit_training",),
        "use_gradient_checkpointing gradient_checkpointing_kwargs",
        gate=gates.has_base("model"),
        wrap=guards.prepare_for_kbit_training,
        why="Leaves our adapters trainable, and the dense weights in their dtype",
        check="A run in which nothing can train raises",
        how=How.CODE,
    ),
    _first_init(
        ("peft:get_peft_model_state_dict",),
        "state_dict adapter_name save_embedding_layers",
        gate=gates.is_adapter_model("model"),
        wrap=guards.get_state_dict,
        why="Gives our adapter's tensors under PEFT's keys",
        how=How.CODE,
    ),
    _first_init(
        ("peft:set_peft_model_state_dict",),
        "peft_model_state_dict adapter_name",
        gate=gates.is_adapter_model("model"),
        wrap=guards.set_state_dict,
        why="Takes them back",
        how=How.CODE,
    ),
    _first_init(
        ("peft:PeftModel.save_pretrained",),
        "save_directory selected_adapters is_main_process",
        gate=gates.has_base("self"),
        wrap=stock_files.save_pretrained,
        why="Writes the record of the base too",
        doors=_INTO_PEFT,
    ),
    _first_init(
        ("peft:PeftModel.load_adapter",),
        "model_id",
        gate=gates.is_from_init("self"),
        wrap=stock_files.load_adapter,
        why="Checks that record",
        doors=_INTO_PEFT,
    ),
    _first_init(
        ("peft:PeftModel.from_pretrained",),
        "model_id adapter_name is_trainable",
        gate=gates.is_from_init("model"),
        wrap=stock_files.from_pretrained,
        why="Checks that record, and switches on the adapters that were active",
        doors=_INTO_PEFT,
    ),
    _first_init(
        ("peft.auto:_BaseAutoPeftModel.from_pretrained",),
        "pretrained_model_name_or_path",
        gate=gates.INSIDE_INIT,
        wrap=stock_files.auto_from_pretrained,
        why="Takes the recorded dtype, and refuses to lose the recorded format",
        doors=_INTO_PEFT,
    ),
)

_PEFT_HELPERS = (
    _first_init(
        ("peft:PeftModel.get_nb_trainable_parameters", "peft:PeftMixedModel.get_nb_trainable_parameters"),
        "",
        gate=gates.has_base("self"),
        wrap=counts.get_nb_trainable_parameters,
        why="Count the packed weights too",
    ),
    _first_init(
        ("peft.optimizers:create_loraplus_optimizer", "peft.optimizers:create_riemannian_optimizer"),
        "",
        gate=optimizers.HAS_OUR_ADAPTERS,
        wrap=optimizers.on_stand_in,
        why="See our parameters under PEFT's names",
        how=How.CODE,
    ),
    _first_init(
        ("peft.optimizers:create_lorafa_optimizer",),
        "",
        gate=optimizers.HAS_OUR_ADAPTERS,
        wrap=optimizers.create_lorafa_optimizer,
        why="Sees them so too, pairs each A with its own B, and resumes by name",
        how=How.CODE,
    ),
    _peft_function(
        ("peft:get_eva_state_dict",),
        "dataloader peft_config forward_fn adapter_name",
        wrap=eva.get_state_dict,
        why="Watches the inputs of the layers that have our adapter",
    ),
    _peft_function(
        ("peft:initialize_lora_eva_weights",),
        "dataloader eva_state_dict adapter_name",
        wrap=eva.initialize,
        why="Gives our adapter EVA's start and ranks",
    ),
    *(
        _peft_function(
            (f"peft.tuners.tuners_utils:{function.__name__}",),
            parameters,
            wrap=functions.instead(function),
            why="Acts on our adapters",
        )
        for function, parameters in (
            (functions.set_adapter, "adapter_name inference_mode"),
            (functions.delete_adapter, "adapter_name prefix"),
            (functions.set_requires_grad, "adapter_names requires_grad"),
            (functions.set_training, "adapter_names training"),
            (functions.cast_adapter_dtype, "adapter_name autocast_adapter_dtype"),
        )
    ),
    _peft_function(
        ("peft.helpers:rescale_adapter_scale",),
        "multiplier",
        wrap=functions.instead(functions.rescale_adapter_scale),
        why="Rescales our LoRA",
    ),
    _peft_function(
        ("peft.utils.hotswap:hotswap_adapter",),
        "model_name_or_path adapter_name",
        wrap=functions.instead(functions.hotswap_adapter),
        why="Loads the values into our adapter",
    ),
    _peft_function(
        (
            "peft.utils.hotswap:prepare_model_for_compiled_hotswap",
            "peft.utils.hotswap:hotswap_adapter_from_state_dict",
        ),
        "",
        wrap=functions.refused(
            "hotswap_adapter and set_peft_model_state_dict need no preparation. They fill an adapter in "
            "place if its shapes stay the same."
        ),
        why="Raise, and name what works",
    ),
    _peft_function(
        ("peft:get_layer_status",),
        "",
        wrap=functions.instead(functions.get_layer_status),
        why="Describes our adapters' layers",
    ),
    _peft_function(
        ("peft:get_model_status",),
        "",
        wrap=functions.get_model_status,
        why="Describes our adapters, and counts the packed weights",
    ),
    _peft_function(
        ("peft:cast_mixed_precision_params",),
        "dtype",
        gate=gates.has_base("model"),
        wrap=functions.cast_mixed_precision_params,
        why="Has the packed weights decoded to that dtype too",
    ),
    _peft_function(
        ("peft:replace_lora_weights_loftq", "peft:replace_lora_weights_pissa"),
        "",
        gate=gates.has_base("peft_model"),
        wrap=functions.refused(
            "It is for bitsandbytes' layers. Name the start in the config that Init gets, as in "
            "LoRAConfig(init='loftq')."
        ),
        why="Raise, and name what works",
    ),
    _peft_function(
        ("peft:get_base_model_state_dict", "peft:set_base_model_state_dict"),
        "",
        gate=gates.has_base("model"),
        wrap=functions.refused(
            "A packed weight is in no state dict. To read the base, call merge_and_dequantize_lora with the "
            "adapters disabled. To write it, give dense weights to the model's load_state_dict."
        ),
        why="Raise, since they would leave out the packed weights",
    ),
)


def _patching_new_trainers(base: type, name: str) -> classmethod:
    """The `__init_subclass__` by which a trainer that TRL defines later gets its patches."""

    def __init_subclass__(cls: type, **kwargs: Any) -> None:
        super(base, cls).__init_subclass__(**kwargs)  # type: ignore[arg-type]
        if trainer_setup.is_trls(cls):
            for patch in _TRL_TRAINERS:
                installing.install_or_refuse(patch, patch.targets[0])

    return classmethod(__init_subclass__)


# These go on every subclass of `Trainer` in TRL, so that no list of them can fall behind.
_TRL_TRAINERS = (
    _first_init(
        (f"{_TRAINER}.__init__",),
        "model",
        gate=Gate("A frozen base"),
        wrap=trainer_setup.building,
        why="In each of TRL's trainers, makes the reference from a frozen copy of the adapter",
        check="A trainer that has loaded a second model raises",
        owners=trainer_setup.with_constructor,
    ),
    _first_init(
        (f"{_TRAINER}._precompute_ref_logps",),
        "",
        gate=trainer_setup.IN_CONSTRUCTOR,
        wrap=trainer_setup.checking_reference_first,
        why="In those that have it, checks the reference before it is used",
        check="Under FSDP, a trainer that has precomputed without this check raises",
        owners=trainer_setup.that_precompute,
    ),
)

_TRL = (
    *_TRL_TRAINERS,
    _first_init(
        (f"{_TRAINER}.__init_subclass__",),
        "",
        gate=Gate("A class of TRL's"),
        wrap=_patching_new_trainers,
        why="Gives those two patches to the trainers that are imported later",
        how=How.NEW_NAME,
        doors=_INTO_TRAINER,
    ),
    _first_init(
        ("trl.trainer.distillation_trainer:DistillationTrainer._get_last_hidden_state",),
        "",
        gate=gates.is_adapter_model("unwrapped_model"),
        wrap=trainer_setup.on_plain_model,
        why="Finds the backbone",
    ),
    _first_init(
        ("trl.trainer.utils:is_adapter_zero_initialized",),
        "",
        gate=gates.is_adapter_model("model"),
        wrap=trainer_setup.never_zero,
        why="Has TRL ask for a frozen copy, whatever the adapters are called",
        check="A trainer that would take the bare base for a trained adapter's reference raises",
        how=How.CODE,
        doors=None,
        since="1.21",
    ),
    _first_init(
        ("trl.trainer.utils:hash_module",),
        "",
        gate=gates.has_base("module"),
        wrap=trainer_setup.hash_with_base,
        why="Includes the packed base in the key of cached log-probabilities",
        how=How.CODE,
        doors=_into_trl("DPO", "KTO"),
    ),
    _first_init(
        ("trl.trainer.utils:maybe_gather_lm_head_ctx",),
        "params",
        gate=Gate("A head that is whole already"),
        wrap=fused_head.gathering_head,
        why="Does not have ZeRO-3 gather it",
        check="DeepSpeed refuses to release a parameter that is in use",
        how=How.CODE,
        doors=None,
    ),
    _first_init(
        ("trl.trainer.utils:align_module_device",),
        "",
        gate=fused_head.HAS_ONLY_ROWS,
        wrap=fused_head.with_rows_apart,
        why="Trains those rows without a copy or a gradient of the whole head",
        check="Without it TRL reads the whole trained head, which is right but takes more memory",
        doors=None,
    ),
    _first_init(
        ("trl.trainer.utils:_ChunkedLogProbFunction",),
        "hidden weight bias targets temperature chunk_size",
        gate=Gate("A head that is packed or adapted"),
        wrap=fused_head.projecting,
        why="Reads a packed head once in each direction, and keeps an adapter's rows, dropout and noise",
        check="A head that has left out the trained rows raises",
        how=How.AUTOGRAD_FUNCTION,
        doors=_into_trl("SFT", "DPO", "KTO", "GRPO", "RLOO"),
    ),
    _first_init(
        ("trl.trainer.distillation_trainer:ChunkedDivergenceFunction",),
        "student_hidden student_weight student_bias teacher_hidden teacher_weight",
        gate=Gate("A head with an adapter"),
        wrap=fused_head.distilling,
        why="Keeps its dropout and noise",
        how=How.AUTOGRAD_FUNCTION,
        doors=_into_trl("Distillation"),
    ),
)


def _asynchronous(module: str, trainer: str) -> tuple[Patch, ...]:
    """The rows for a trainer that goes on while vLLM generates."""
    doors = (f"{module}:{trainer}.__init__",)
    return (
        _first_init(
            (f"{module}:_iter_vllm_named_params",),
            "",
            gate=gates.has_base("model"),
            wrap=vllm_sync.manifest,
            why=f"`{trainer}` announces the packed weights too",
            doors=doors,
        ),
        _first_init(
            (f"{module}:{trainer}._streaming_iter",),
            "",
            gate=gates.has_base("self.model"),
            wrap=vllm_sync.streaming,
            why="Sends each weight decoded and merged",
            doors=doors,
        ),
        _first_init(
            (f"{module}:select_adapter_sync",),
            "server_info",
            gate=gates.has_base("model"),
            wrap=vllm_sync.never_adapter_alone,
            why=f"`{trainer}` never sends the adapter alone, since the server's base is not quantized",
            doors=doors,
        ),
    )


_VLLM_SYNC = (
    _first_init(
        (f"{_VLLM}.__init__",),
        "mode",
        gate=gates.has_base("model"),
        wrap=vllm_sync.checking,
        why="Refuses a model that vLLM could not take",
    ),
    _first_init(
        (f"{_VLLM}._iter_named_params",),
        "",
        gate=gates.has_base("self.model"),
        wrap=vllm_sync.named_params,
        why="Sends each weight decoded and merged",
        check="A sync that has not sent them all raises",
    ),
    _first_init(
        (f"{_VLLM}.sync_weights",),
        "",
        gate=gates.has_base("self.model"),
        wrap=vllm_sync.requiring_all_weights,
        why="Checks that they were all sent",
        check="A trainer with `use_vllm=True` that does not use this method is refused",
    ),
    _first_init(
        ("trl.generation.vllm_generation:select_adapter_sync",),
        "server_info",
        gate=gates.has_base("model"),
        wrap=vllm_sync.never_adapter_alone,
        why="Never sends stock PEFT's adapter alone, since the server's base is not quantized",
        check="A sync that has not sent all the packed weights raises",
        doors=None,
        since="1.21",
    ),
    *_asynchronous("trl.trainer.async_grpo_trainer", "AsyncGRPOTrainer"),
    *_asynchronous(
        "trl.experimental.async_distillation.async_distillation_trainer", "AsyncDistillationTrainer"
    ),
)

PATCHES = (
    *_LOADING,
    *_MODEL_METHODS,
    *_ENGINES,
    *_TRAINERS,
    *_PEFT,
    *_PEFT_HELPERS,
    *_TRL,
    *_VLLM_SYNC,
    *expert_rows.ROWS,
    *scripts.ROWS,
)

_passing = installing.Passing()


def install(when: When, model_class: type | None = None) -> None:
    """Install the patches of that time. Those of `INSIDE_INIT` last until as many calls of `leave_init`.

    Args:
        model_class: The model's class, which may have a `generate` or an auxiliary loss of its own.

    Raises:
        UnsupportedError: transformers or torch has changed, so that no frozen model would be right.
    """
    if when is When.INSIDE_INIT:
        check_names()
        _passing.acquire(patch for patch in PATCHES if patch.when is when)
    else:
        _install_lasting(when, model_class)


@cache
def _install_lasting(when: When, model_class: type | None) -> None:
    for patch in (patch for patch in PATCHES if patch.when is when):
        if when is When.FIRST_MODEL or (when is When.EXPERT_PARALLEL and patch.owners):
            installing.install_now(patch, model_class)
        else:
            installing.install_on_import(patch)


def leave_init() -> None:
    _passing.release()


class Installation:
    """Installs the lasting patches when it is made, and again when a model that holds it is unpickled."""

    def __init__(self, model_class: type | None, owns_experts: bool = False) -> None:
        self.model_class = model_class
        install(When.FIRST_INIT)
        install(When.FIRST_MODEL, model_class)
        if owns_experts:
            install(When.EXPERT_PARALLEL, model_class)

    def __reduce__(self) -> tuple[type, tuple[type | None]]:
        return Installation, (self.model_class,)
