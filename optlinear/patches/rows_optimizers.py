"""Rows on their way into the table."""

from functools import partial

from optlinear.patches import counts, eight_bit, gates
from optlinear.patches.patch import How, Patch, When
from optlinear.patches.peft import optimizers

_MODELING = "transformers.modeling_utils"
_MODEL = f"{_MODELING}:PreTrainedModel"
_first_model = partial(Patch, when=When.FIRST_MODEL)
_first_init = partial(Patch, when=When.FIRST_INIT)

ROWS: tuple[Patch, ...] = (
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
    _first_init(
        ("bitsandbytes.optim:GlobalOptimManager.register_module_override",),
        "param_name config",
        gate=eight_bit.IS_OVERLAID,
        wrap=eight_bit.register_module_override,
        why="Reaches the adapters' copies, so that a trained embedding's optimizer stays in 32 bits",
    ),
)
