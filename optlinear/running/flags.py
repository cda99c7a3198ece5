"""The command line of `optlinear run`: its flags, and where they end."""

import argparse
from collections.abc import Sequence
from typing import Any, NamedTuple

from optlinear.errors import ConfigError
from optlinear.formats import FORMAT_NAMES
from optlinear.peft_options import ALL_LINEAR
from optlinear.running.options import DTYPES, SECTIONS, RunOptions, read_settings

USAGE = "optlinear run [OPTIONS] (SCRIPT | -m MODULE) [ARGS...]"
_METHODS = {
    "lora": {"method": "lora", "use_dora": False},
    "dora": {"method": "lora", "use_dora": True},
    "pvera": {"method": "pvera"},
}


class Program(NamedTuple):
    """What to run: a script's path or a module's name."""

    name: str
    is_module: bool
    arguments: list[str]


def sharding(text: str) -> int | str:
    return "auto" if text.lower() == "auto" else int(text)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


# For each flag: the setting that it stands for, its value's name and type, and its help.
_WITH_VALUE: dict[str, tuple[str, str, Any, str]] = {
    "--settings": ("settings", "FILE", str, "a YAML file with any of Init's settings; flags win over it"),
    "--format": ("quant_config.format", "NAME", str, f"{', '.join(FORMAT_NAMES)} or none"),
    "--group-size": ("quant_config.group_size", "N", int, "weights that share a scale"),
    "--embedding-format": (
        "embedding_format",
        "NAME",
        str,
        "dense or a format, for the embedding and the head",
    ),
    "--skip-modules": ("skip_modules", "A,B", _names, "modules to leave as they are"),
    "--calibration": ("calibration.data", "FILE", str, "text or JSON lines to fit the quantized weights to"),
    "--dtype": ("dtype", "NAME", str.lower, ", ".join(DTYPES)),
    "--shard": ("base_weight_sharding", "N", sharding, "ranks that share one base, or auto for all"),
    "--device": ("device", "NAME", str, "where the weights go"),
    "--offload-ratio": ("lora_config.offload_ratio", "SHARE", float, "the share of the base to offload"),
    "--offload-dir": ("lora_config.offload_dir", "FOLDER", str, "offload to a file there"),
    "--adapter": ("adapter", "NAME", str.lower, ", ".join(_METHODS)),
    "--rank": ("lora_config.r", "N", int, "the adapter's rank"),
    "--alpha": ("lora_config.lora_alpha", "X", float, "LoRA's alpha"),
    "--targets": ("lora_config.target_mods", "A,B", _names, "layers to adapt, or all-linear"),
    "--trained": ("trained", "N", int, "the script trains the Nth model that it loads"),
    "--new-tokens": ("new_tokens", "A,B", _names, "tokens to add to the tokenizer and the model"),
    "--tile-tokens": ("activations.tile_tokens", "N", int, "the most that an MLP or a norm works on at once"),
    "--activation-budget": ("activations.budget", "SIZE", str.lower, "memory for kept activations, or auto"),
}
_SWITCHES = {
    "--offload-checkpoints": ("activations.offload", "keep checkpoints in host memory"),
    "--expert-parallel": ("expert_parallel", "give each rank whole experts, and send the tokens to them"),
    "--repair-tokens": ("repair_tokens", "repair a bad pad token and untrained tokens"),
    # torchrun would take `--local` for the beginning of one of its own flags.
    "--load-alone": ("local", "do not wait for other ranks"),
    "--allow-other-base": ("allow_other_base", "open an adapter that was trained on other weights"),
    "--report": ("report", "print what was done to each layer, before the first step"),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.allow_abbrev = USAGE, False
    parser.description = "Run a script as python would, with its model loaded inside Init."
    for flag, (setting, value, kind, text) in _WITH_VALUE.items():
        parser.add_argument(flag, dest=setting, metavar=value, type=kind, help=text)
    for flag, (setting, text) in _SWITCHES.items():
        parser.add_argument(flag, dest=setting, action="store_true", default=None, help=text)


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], Program | None]:
    """Our flags, and the program that follows them. argparse would look into the program's own too."""
    position = 0
    while position < len(arguments):
        word = arguments[position]
        flags, rest = list(arguments[:position]), list(arguments[position + 1 :])
        if word in ("-m", "--"):
            return flags, Program(rest[0], word == "-m", rest[1:]) if rest else None
        if word.startswith("-m"):
            return flags, Program(word.removeprefix("-m"), True, rest)
        if not word.startswith("-"):
            return flags, Program(word, False, rest)
        position += 2 if word in _WITH_VALUE else 1
    return list(arguments), None


def options_of(args: argparse.Namespace) -> RunOptions:
    """The settings file's, with the flags' in their place."""
    settings = [row[0] for row in (*_WITH_VALUE.values(), *_SWITCHES.values())]
    given = {name: getattr(args, name) for name in settings if getattr(args, name) is not None}
    fields = read_settings(given.pop("settings")) if "settings" in given else {}
    for name in SECTIONS:
        fields.setdefault(name, {})
    adapter = fields["lora_config"]
    if "adapter" in given:
        method = given.pop("adapter")
        if method not in _METHODS:
            raise ConfigError(f"--adapter {method} is unknown. Use one of {', '.join(_METHODS)}.")
        adapter |= _METHODS[method]
    _drop_replaced(fields, given)
    for setting, value in given.items():
        section, _, name = setting.rpartition(".")
        (fields[section] if section else fields)[name] = value
    if adapter.get("target_mods") == [ALL_LINEAR]:
        adapter["target_mods"] = None
    if adapter.get("offload_ratio"):
        adapter.setdefault("offload", True)
    return RunOptions(**fields)


def _drop_replaced(fields: dict[str, Any], given: dict[str, Any]) -> None:
    """Take out of the file's settings those that a flag gives under another name."""
    other_names = {
        "lora_config.r": ("lora_r",),
        "lora_config.target_mods": ("target_modules", "target_parameters"),
        "quant_config.format": ("q_bits", "mantissa_bits"),
    }
    for setting in given.keys() & other_names:
        for name in other_names[setting]:
            fields[setting.partition(".")[0]].pop(name, None)
