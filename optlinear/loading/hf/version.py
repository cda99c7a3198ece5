"""The versions of transformers that optlinear supports, and the internals that it needs of them."""

import inspect
from pkgutil import resolve_name

import transformers
from packaging.version import Version

from optlinear.errors import UnsupportedError

# The minor versions that the test suite runs on. The first is the oldest that is supported.
TESTED = ("5.20", "5.27")

# What is called or imported beyond the public API, with the parameters that are passed by name. What is
# patched is checked where the patch is defined.
_MODEL = "modeling_utils:PreTrainedModel"
_NEEDED = {
    f"{_MODEL}._adjust_missing_and_unexpected_keys": "",
    f"{_MODEL}._get_dtype_plan": "",
    f"{_MODEL}._init_weights": "",
    f"{_MODEL}._keep_in_fp32_modules": "",
    f"{_MODEL}._keep_in_fp32_modules_strict": "",
    f"{_MODEL}._keys_to_ignore_on_save": "",
    f"{_MODEL}._move_missing_keys_from_meta_to_device": "device_map device_mesh hf_quantizer",
    f"{_MODEL}.get_expanded_tied_weights_keys": "all_submodels",
    f"{_MODEL}.initialize_weights": "",
    f"{_MODEL}.mark_tied_weights_as_initialized": "",
    f"{_MODEL}.tie_weights": "missing_keys recompute_mapping",
    "conversion_mapping:get_model_conversion_mapping": "",
    "core_model_loading:WeightConverter.add_tensor": "",
    "core_model_loading:WeightConverter.convert": "model config",
    "core_model_loading:WeightRenaming.was_used": "",
    "core_model_loading:dot_natural_key": "",
    "core_model_loading:rename_source_key": "",
    "core_model_loading:revert_weight_conversion": "",
    "initialization:meta_device_safe_creation_ops": "",
    "integrations.deepspeed:_hf_deepspeed_config_weak_ref": "",
    "loss.loss_utils:ForCausalLMLoss": "num_items_in_batch ignore_index shift_labels",
    "loss.loss_utils:LOSS_MAPPING": "",
    "loss.loss_utils:fixed_cross_entropy": "",
    "models.auto.auto_factory:_BaseAutoModelClass": "",
    "modeling_utils:ModuleUtilsMixin": "",
    "modeling_utils:_get_resolved_checkpoint_files": "variant gguf_file user_agent is_remote_code",
    "modeling_utils:logger": "",
    "modeling_utils:set_quantized_state": "",
    "pytorch_utils:Conv1D": "",
    "quantizers.quantizers_utils:should_convert_module": "",
    "utils.loading_report:LoadStateDictInfo": "missing_keys unexpected_keys mismatched_keys",
    "utils.loading_report:log_state_dict_report": "model pretrained_model_name_or_path loading_info logger",
    "utils.logging:tqdm": "",
}


def is_tested() -> bool:
    version = Version(transformers.__version__)
    return f"{version.major}.{version.minor}" in TESTED


def changed(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"transformers {transformers.__version__} has changed {what}, which optlinear relies on, so a load "
        f"could be wrong. Install transformers=={TESTED[-1]}.*, or upgrade optlinear."
    )


def check_names() -> None:
    """Raise `UnsupportedError` if transformers is too old, or lacks something that optlinear uses."""
    if Version(transformers.__version__).release < Version(TESTED[0]).release:
        raise UnsupportedError(
            f"optlinear needs transformers {TESTED[0]} or later, and this is {transformers.__version__}. "
            "Run `pip install --upgrade transformers`."
        )
    for name, parameters in _NEEDED.items():
        try:
            found = resolve_name(f"transformers.{name}")
        except (AttributeError, ImportError):
            raise changed(name) from None
        if parameters and not {*parameters.split()} <= inspect.signature(found).parameters.keys():
            raise changed(f"the arguments of {name}")
