"""The folder that a merged or exported model goes into."""

import re
from pathlib import Path

from optlinear.checkpoint import companions
from optlinear.checkpoint.peft_keys import CONFIG_FILE
from optlinear.errors import ConfigError

_WEIGHT_FILE = re.compile(r"(model|pytorch_model)(-[-\w]+)?\.(safetensors|bin)(\.index\.json)?")


def check_output(output: Path, overwrite: bool, **inputs: Path) -> None:
    """Refuse an output folder whose contents would be lost. `inputs` are the folders being read."""
    for role, folder in inputs.items():
        if output.resolve() == folder.resolve():
            raise ConfigError(f"The output {output} is the {role}'s own folder. Choose another.")
    if (output / CONFIG_FILE).exists():
        raise ConfigError(f"{output} holds an adapter, which transformers would apply again. Choose another.")
    occupied = output.is_dir() and any(not f.name.startswith(".") and f.exists() for f in output.iterdir())
    if occupied and not overwrite:
        raise ConfigError(
            f"{output} exists and is not empty. Pass overwrite=True (--overwrite) to replace it."
        )


def is_model_file(name: str) -> bool:
    """Whether a file that an earlier model left would change how a new one loads."""
    kin = (*companions.OUTDATED, *companions.PROCESSOR, "generation_config.json")
    return bool(_WEIGHT_FILE.fullmatch(name)) or companions.is_among(name, kin)
