"""Sharded, quantized linear layers with LoRA, DoRA and PVeRA adapters. Importing this patches nothing."""

from optlinear.adapters.lora import LoRAConfig
from optlinear.adapters.pvera import PVeRAConfig
from optlinear.checkpoint.saving import save_adapter
from optlinear.checkpoint.writers.base_files import save_base
from optlinear.config import ActivationConfig, CalibrationConfig
from optlinear.context import Init, init_lora
from optlinear.errors import (
    CheckpointError,
    ConfigError,
    DistributedError,
    NonFiniteError,
    OffloadError,
    OptlinearError,
    StateError,
    UnsupportedError,
)
from optlinear.exporting.export import export
from optlinear.exporting.merge import merge_and_overwrite_lora
from optlinear.formats import QuantizationConfig
from optlinear.interop.stock_peft import get_lora_layer_modules
from optlinear.layers.linear import OptimizedLinear
from optlinear.layers.merge import merge_adapters, unmerge_adapters
from optlinear.model.adapter_loading import load_adapter
from optlinear.model.manage import adapters_disabled, add_adapter, delete_adapter, set_adapter
from optlinear.model.merging import merge_and_dequantize_lora
from optlinear.model.references import reference_model
from optlinear.model.report import Report, report
from optlinear.patches.peft import as_peft
from optlinear.planning.plan import plan
from optlinear.planning.sizes import Plan
from optlinear.selection.regions import get_peft_regex
from optlinear.selection.sensitive import SKIP_QUANTIZATION_MODULES
from optlinear.tokens import (
    add_new_tokens,
    find_untrained_tokens,
    fix_untrained_tokens,
    mean_of_trained_tokens,
    patch_tokenizer,
)
from optlinear.training.checkpointing import requires_grad_for_gradient_checkpointing
from optlinear.training.kl import pvera_kl
from optlinear.training.optimizers import configure_optimizers, freeze_and_subset, is_frozen
from optlinear.training.uncertainty import Prediction, predict_with_uncertainty, sampling

__all__ = [
    "SKIP_QUANTIZATION_MODULES",
    "ActivationConfig",
    "CalibrationConfig",
    "CheckpointError",
    "ConfigError",
    "DistributedError",
    "Init",
    "LoRAConfig",
    "NonFiniteError",
    "OffloadError",
    "OptimizedLinear",
    "OptlinearError",
    "PVeRAConfig",
    "Plan",
    "Prediction",
    "QuantizationConfig",
    "Report",
    "StateError",
    "UnsupportedError",
    "adapters_disabled",
    "add_adapter",
    "add_new_tokens",
    "as_peft",
    "configure_optimizers",
    "delete_adapter",
    "export",
    "find_untrained_tokens",
    "fix_untrained_tokens",
    "freeze_and_subset",
    "get_lora_layer_modules",
    "get_peft_regex",
    "init_lora",
    "is_frozen",
    "load_adapter",
    "mean_of_trained_tokens",
    "merge_adapters",
    "merge_and_dequantize_lora",
    "merge_and_overwrite_lora",
    "patch_tokenizer",
    "plan",
    "predict_with_uncertainty",
    "pvera_kl",
    "reference_model",
    "report",
    "requires_grad_for_gradient_checkpointing",
    "sampling",
    "save_adapter",
    "save_base",
    "set_adapter",
    "unmerge_adapters",
]
