"""The permanent patches that make PEFT and the trainers treat a frozen model as an adapter model.

Each is made once its library is imported, and acts on our models alone.
"""

from functools import cache

from optlinear.model import state_record
from optlinear.patches import replicas
from optlinear.patches.patching import install_on_import
from optlinear.patches.peft import answers, guards, other_methods, recognition, stock_files, waiting_rows
from optlinear.patches.transformers import resuming, trainer_saving
from optlinear.patches.trl import trainer_setup, vllm_sync

_MODULES = [
    ("accelerate", recognition.patches),
    ("accelerate", state_record.accelerate_patches),
    ("transformers.configuration_utils", state_record.config_patches),
    ("torch.distributed.checkpoint.default_planner", state_record.planner_patches),
    ("transformers.modeling_utils", answers.patches),
    ("peft", guards.patches),
    ("peft", waiting_rows.patches),
    ("peft", stock_files.patches),
    ("peft", other_methods.patches),
    ("transformers.trainer", resuming.trainer_patches),
    ("transformers.trainer", trainer_saving.patches),
    ("sentence_transformers.base.trainer", resuming.sentence_patches),
    *replicas.MODULES,
    *trainer_setup.MODULES,
    *vllm_sync.MODULES,
]


@cache
def install() -> None:
    for name, make in _MODULES:
        install_on_import(name, make)
