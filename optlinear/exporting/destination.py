"""The folder that a merged or exported model goes into."""

import re
from contextlib import suppress
from pathlib import Path

from optlinear.checkpoint import companions
from optlinear.checkpoint.atomic import finished_files
from optlinear.checkpoint.files import read_json
from optlinear.checkpoint.peft_keys import CONFIG_FILE, WEIGHTS_FILE
from optlinear.checkpoint.sentence_modules import MODULES_FILE
from optlinear.errors import CheckpointError, ConfigError
from optlinear.exporting.targets.model_folder import MARK
from optlinear.exporting.targets.modelfile import MODELFILE
from optlinear.exporting.targets.to_gguf import TEMPLATE_FILE, is_our_file

_WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_GGUF_FILES = ("base.gguf", "adapter.gguf", "model.gguf", MODELFILE, TEMPLATE_FILE)


def check_output(output: Path, overwrite: bool, **inputs: Path) -> None:
    """Refuse an output folder whose contents would be lost. `inputs` are the folders being read."""
    for role, folder in inputs.items():
        if output.resolve() == folder.resolve():
            raise ConfigError(f"The output {output} is the {role}'s own folder. Choose another.")
    if (output / CONFIG_FILE).exists():
        raise ConfigError(f"{output} holds an adapter, which transformers would apply again. Choose another.")
    if not overwrite and any(finished_files(output)):
        raise ConfigError(
            f"{output} exists and is not empty. Pass overwrite=True (--overwrite) to replace it."
        )


def is_model_file(name: str) -> bool:
    """Whether a file that an earlier model left would change how a new one loads."""
    kin = (*companions.OUTDATED, *companions.PROCESSOR, companions.GENERATION_FILE, MODULES_FILE)
    return bool(_WEIGHT_FILE.fullmatch(name)) or companions.is_among(name, kin)


def _is_our_export(folder: Path) -> bool:
    with suppress(CheckpointError):
        return MARK in read_json(folder / "config.json")
    return False


def replaced_by_export(output: Path, new: Path) -> set[str]:
    """The names of the files in `output` that must go for the export that has been written into `new`.

    These are an earlier export's, and those that would change how one of the new models loads.
    """
    names = {name for name in _GGUF_FILES if (output / name).is_file() and is_our_file(output / name)}
    if (new / MODELFILE).exists() and (output / MODELFILE).exists() and MODELFILE not in names:
        raise ConfigError(f"{output / MODELFILE} is not an export's, and would be lost. Move it away.")
    for part in ("", "base", "adapter"):
        is_ours = _is_our_export(output / ("base" if part == "adapter" else part))
        if is_ours or (new / part / "config.json").exists():
            own = (file.name for file in (output / part).glob("*"))
            kin = ("config.json", CONFIG_FILE, WEIGHTS_FILE)
            names |= {Path(part, name).as_posix() for name in own if is_model_file(name) or name in kin}
    return names
