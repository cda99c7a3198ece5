"""Turning a script's `from_pretrained` call into a load inside `Init`."""

import copy
import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, BitsAndBytesConfig, PreTrainedConfig
from transformers.utils import cached_file, find_adapter_config_file

from optlinear.basics.checks import check_names
from optlinear.checkpoint.files import read_json
from optlinear.checkpoint.gguf.finding import fetch, named_file
from optlinear.checkpoint.gguf.view import view_of
from optlinear.checkpoint.hub import place_options
from optlinear.config import Sample, Settings
from optlinear.context import Init
from optlinear.errors import ConfigError
from optlinear.loading.hf.inspection import side_settings
from optlinear.patches.peft.stock_files import notes_of
from optlinear.running.options import RunOptions
from optlinear.tokens.sample import take_sample


class _Settled(Init):
    """A block whose settings have been worked out already."""

    def __init__(self, settings: Settings) -> None:
        self._settled = settings
        super().__init__()

    @property
    def settings(self) -> Settings:
        return self._settled


@dataclass
class ScriptLoad:
    """How to load one of the script's models.

    Attributes:
        keywords: What is left of the script's own for `from_pretrained`.
        notes: A sentence for each of those that is not followed to the letter.
    """

    block: Init
    keywords: dict[str, Any]
    notes: list[str]


def plan_load(options: RunOptions, path: Any, given: dict[str, Any], is_trained: bool) -> ScriptLoad | None:
    """None if the model is not ours, and loads as it would without optlinear."""
    keywords, notes = dict(given), list[str]()
    asked = _as_config(keywords.pop("quantization_config", None))
    is_bitsandbytes = isinstance(asked, BitsAndBytesConfig)
    is_stored = _is_quantized(path, keywords)
    if not (options.takes_every_model or is_bitsandbytes or is_stored or _records_a_format(path, keywords)):
        return None
    _choose_dtype(options, asked if is_bitsandbytes else None, keywords, notes)
    name = f"the script's {type(asked).__name__}"
    scripts_format = None
    if asked is not None and options.quant_config:
        notes.append(f"The options' format replaces {name}.")
    elif asked is not None and is_stored:
        notes.append(f"The checkpoint is quantized already and stays as it is, whatever {name} says.")
    elif is_bitsandbytes:
        notes.append(f"That format stands for {name}.")
        scripts_format = copy.copy(asked)
        # The model's dtype has been settled above.
        scripts_format.bnb_4bit_compute_dtype = BitsAndBytesConfig().bnb_4bit_compute_dtype
    elif asked is not None:
        raise ConfigError(f"optlinear cannot shard a model with {name}. Name a format, such as --format nf4.")
    settings = options.settings(scripts_format, _sample(options, path, keywords), is_trained)
    if is_bitsandbytes:
        spared = check_names("llm_int8_skip_modules", asked.llm_int8_skip_modules or ())
        settings = dataclasses.replace(settings, unquantized=spared)
    if options.device is not None and keywords.pop("device_map", None) is not None:
        notes.append("The options' device replaces the script's device_map.")
        keywords.pop("max_memory", None)
    return ScriptLoad(_Settled(settings), keywords, notes)


def _as_config(value: Any) -> Any:
    """A YAML file gives bitsandbytes' config as a mapping."""
    if isinstance(value, dict) and (value.get("load_in_4bit") or value.get("load_in_8bit")):
        return BitsAndBytesConfig.from_dict(value)
    return value


def _is_quantized(path: Any, keywords: dict[str, Any]) -> bool:
    config, where = keywords.get("config"), place_options(keywords)
    gguf = named_file(path, keywords)
    if gguf is not None:
        hub = {name: value for name, value in where.items() if name != "subfolder"}
        return view_of(fetch(gguf, **hub)).is_quantized
    if isinstance(config, PreTrainedConfig):
        fields = config.to_dict()
    else:
        file = path and cached_file(path, "config.json", _raise_exceptions_for_missing_entries=False, **where)
        fields = read_json(file) if file else {}
    holders = (fields, fields.get("text_config") or {})
    if any(holder.get("quantization_config") for holder in holders):
        return True
    return path is not None and side_settings(str(path), **where) is not None


def _records_a_format(path: Any, keywords: dict[str, Any]) -> bool:
    """Whether the call names an adapter that optlinear has trained on a quantized base."""
    for_adapter = keywords.get("adapter_kwargs") or {}
    # An auto class has put the base in the adapter's place.
    folder = for_adapter.get("_adapter_model_path")
    where = place_options(for_adapter if folder else keywords)
    if folder is None and (path is None or find_adapter_config_file(str(path), **where) is None):
        return False
    return bool(notes_of(folder or path, where).get("formats"))


def _choose_dtype(options: RunOptions, asked: Any, keywords: dict[str, Any], notes: list[str]) -> None:
    """bitsandbytes has a dtype of its own for the quantized layers. Ours compute in the model's."""
    own = keywords.get("dtype") or keywords.get("torch_dtype") or "auto"
    compute = asked.bnb_4bit_compute_dtype if asked is not None and asked.load_in_4bit else None
    # float32 is also what an unset field reads as.
    compute = compute if compute is not None and compute.itemsize == 2 else None
    chosen = options.torch_dtype()
    if chosen is not None:
        notes.append("The options' dtype replaces the script's.")
    elif compute is not None and own == "auto":
        chosen = compute
        notes.append("Its dtype is the script's bnb_4bit_compute_dtype.")
    elif compute is not None and own not in (compute, str(compute).removeprefix("torch.")):
        notes.append("All layers compute in that dtype, and not in the script's bnb_4bit_compute_dtype.")
    if chosen is not None:
        keywords.pop("torch_dtype", None)
        keywords["dtype"] = chosen


def _sample(options: RunOptions, path: Any, keywords: dict[str, Any]) -> Sample | None:
    if not options.calibration:
        return None
    config = options.calibration_config()
    config.data = _rows(Path(str(config.data)))
    trusted = keywords.get("trust_remote_code")
    return take_sample(
        config, AutoTokenizer.from_pretrained(path, trust_remote_code=trusted, **place_options(keywords))
    )


def _rows(file: Path) -> list[object]:
    if file.suffix.lower() not in (".txt", ".jsonl"):
        raise ConfigError(f"The calibration's data is {file}, but it must be a .txt or a .jsonl file.")
    try:
        lines = file.read_text("utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text. Save it as that.") from None
    rows: list[object] = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            rows.append(line if file.suffix.lower() == ".txt" else json.loads(line))
        except json.JSONDecodeError as error:
            raise ConfigError(f"Line {number} of {file} is not JSON: {error.msg}.") from None
    return rows
