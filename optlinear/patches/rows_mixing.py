"""Rows on their way into the table."""

from functools import partial

from optlinear.patches import gates
from optlinear.patches.gates import Gate
from optlinear.patches.patch import How, Patch, When
from optlinear.patches.peft import functions
from optlinear.patches.transformers import row_names

_peft_function = partial(Patch, when=When.FIRST_INIT, gate=functions.ONLY_OURS, how=How.CODE)

ROWS: tuple[Patch, ...] = (
    Patch(
        ("transformers.modeling_utils:PreTrainedModel.forward",),
        "",
        when=When.FIRST_MODEL,
        gate=Gate("A frozen model's call with `adapter_names=`"),
        wrap=row_names.forward,
        why="In each of the model's classes, gives each row its adapter",
        owners=row_names.forwarding_classes,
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
