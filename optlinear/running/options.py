"""What the user has asked of `optlinear run`, from its flags and its settings file."""

import dataclasses
import difflib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from ruamel.yaml import YAML, YAMLError

from optlinear.adapters.method import methods_by_peft_type
from optlinear.basics.checks import check_flags, check_int, check_names
from optlinear.checkpoint.files import read_json
from optlinear.config import ActivationConfig, AdapterConfig, CalibrationConfig, Sample, Settings, Sharding
from optlinear.errors import ConfigError
from optlinear.foreign import make_settings
from optlinear.formats import QuantizationConfig

# Each section of the settings holds the fields of one of `Init`'s configs.
Section = dict[str, Any]
SECTIONS = ("lora_config", "quant_config", "activations", "calibration")
DTYPES = ("bfloat16", "float16", "float32")
# These fields of an adapter's config are about the base, and so serve a model that has no adapter too.
_PLACEMENT = ("offload", "offload_ratio", "offload_dir")
_TARGETS = ("target_mods", "target_modules")


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """The first fields are `Init`'s arguments, with a mapping in place of each config.

    Attributes:
        lora_config: Fields that replace those of the script's adapter. `method` is "lora" or "pvera".
        calibration: Its `data` is the path of a file.
        repair_tokens: Stands for `Init`'s `tokenizer` and `train_dataset`, which are the script's own.
        dtype: Replaces the one that the script gives `from_pretrained`.
        trained: The number of the load, from 1, that gives the model which the script trains.
        report: Print `report` of that model before its first step.
    """

    lora_config: Section = dataclasses.field(default_factory=dict)
    quant_config: Section = dataclasses.field(default_factory=dict)
    activations: Section = dataclasses.field(default_factory=dict)
    calibration: Section = dataclasses.field(default_factory=dict)
    new_tokens: Collection[str] = ()
    skip_modules: Collection[str] = ()
    base_weight_sharding: Sharding | None = None
    device: str | int | None = None
    local: bool = False
    embedding_format: str | None = None
    allow_other_base: bool = False
    expert_parallel: bool = False
    repair_tokens: bool = False
    dtype: str | None = None
    trained: int | None = None
    report: bool = False

    def __post_init__(self) -> None:
        check_flags(self, "local", "allow_other_base", "expert_parallel", "repair_tokens", "report")
        check_names("new_tokens", self.new_tokens)
        if self.trained is not None:
            check_int("trained", self.trained, 1)
        if self.dtype not in (None, *DTYPES):
            raise ConfigError(f"dtype={self.dtype!r}, but it must be one of {', '.join(DTYPES)}.")
        if self.calibration:
            self.calibration_config()
        # A wrong setting fails here, before the script. Its device is not looked for yet, since the script
        # may still choose which GPUs are visible.
        self._settings(None, None, None)
        adapter = self.adapter()
        start = adapter and adapter.start_from_error()
        if start and self.trained is None:
            raise ConfigError(
                f"{start} is computed while the model loads, so say which of the script's models is the "
                "trained one. For its first, add --trained 1."
            )

    @property
    def takes_every_model(self) -> bool:
        """Whether a format or sharding is named."""
        return bool(self.quant_config) or self._sharding() is not None or self.expert_parallel

    @property
    def adapter_fields(self) -> Section:
        shared = (*_PLACEMENT, "base_weight_sharding")
        return {name: value for name, value in self.lora_config.items() if name not in shared}

    @property
    def changes_tokens(self) -> bool:
        return self.repair_tokens or bool(self.new_tokens)

    def adapter(self, scripts: AdapterConfig | None = None) -> AdapterConfig | None:
        """The script's adapter, if it has one, with the options' fields in place of its own."""
        fields = self.adapter_fields
        if not fields:
            return scripts
        method = fields.pop("method", None)
        kind = type(scripts) if scripts and method is None else _config_class(method or "lora")
        names = [field.name for field in dataclasses.fields(kind)]
        if "r" in fields and "lora_r" in names and "lora_r" not in fields:
            fields["lora_r"] = fields.pop("r")
        _check_keys("lora_config", fields, names)
        own = (
            {} if scripts is None else {f.name: getattr(scripts, f.name) for f in dataclasses.fields(scripts)}
        )
        kept = {name: value for name, value in own.items() if name in names}
        if fields.keys() & _TARGETS:
            kept |= dict.fromkeys(_TARGETS) | {"target_parameters": ()}
        return kind(**kept | fields)

    def calibration_config(self) -> CalibrationConfig:
        """Its `data` is still the file's path."""
        _check_keys("calibration", self.calibration, [f.name for f in dataclasses.fields(CalibrationConfig)])
        file = self.calibration.get("data")
        if not isinstance(file, str) or not Path(file).is_file():
            raise ConfigError(f"The calibration's data is {file!r}, which is not a file.")
        return CalibrationConfig(**self.calibration)

    def settings(self, scripts_format: object, sample: Sample | None, is_trained: bool) -> Settings:
        """For one load. Only a model that is known to be the trained one gets the options' adapter."""
        adapter = self.adapter() if is_trained else None
        return self._settings(scripts_format, sample, adapter, self.device)

    def _settings(
        self,
        scripts_format: object,
        sample: Sample | None,
        adapter: AdapterConfig | None,
        device: str | int | None = None,
    ) -> Settings:
        settings = make_settings(
            adapter,
            self._format() or scripts_format,
            self.skip_modules,  # type: ignore[arg-type]
            self._sharding(),
            device,
            self.local,
            _built(ActivationConfig, "activations", self.activations),
            self.embedding_format,
            sample,
            self.allow_other_base,
            self.expert_parallel,
        )
        # The plain config checks these fields, as it does for `Init`.
        placement = _config_class("lora")(**{n: v for n, v in self.lora_config.items() if n in _PLACEMENT})
        return dataclasses.replace(
            settings, frozen=True, offload_ratio=placement.offload_ratio, offload_dir=placement.offload_dir
        )

    def torch_dtype(self) -> torch.dtype | None:
        return None if self.dtype is None else getattr(torch, self.dtype)

    def _sharding(self) -> Sharding | None:
        if self.base_weight_sharding is not None:
            return self.base_weight_sharding
        return self.lora_config.get("base_weight_sharding")

    def _format(self) -> QuantizationConfig | str | None:
        fields = self.quant_config
        if fields.keys() == {"format"} and str(fields["format"]).strip().lower() == "none":
            return "none"
        if fields and fields.get("format") is None and fields.get("q_bits") is None:
            raise ConfigError(
                f"{next(iter(fields))} is set, but no format is. Add one, such as --format nf4."
            )
        return _built(QuantizationConfig, "quant_config", fields)


def _config_class(method: object) -> Any:
    methods = methods_by_peft_type()
    if str(method).upper() not in methods:
        raise ConfigError(f"method={method!r} is unknown. Use one of {', '.join(methods).lower()}.")
    return methods[str(method).upper()].config_class


def _built(kind: Any, name: str, fields: Section) -> Any:
    _check_keys(name, fields, [field.name for field in dataclasses.fields(kind)])
    return kind(**fields) if fields else None


def _check_keys(where: str, given: Mapping[Any, object], known: Collection[str]) -> None:
    for key in given:
        if key not in known:
            near = difflib.get_close_matches(str(key), known, 1)
            advice = f"Did you mean {near[0]}?" if near else f"It takes: {', '.join(known)}."
            raise ConfigError(f"{where} has no setting {key!r}. {advice}")


def read_settings(path: str) -> dict[str, Any]:
    """The contents of a settings file, in YAML or JSON, without the entries that are left empty."""
    try:
        # From bytes, YAML finds the encoding by itself.
        load = read_json if path.lower().endswith(".json") else YAML(typ="safe", pure=True).load
        found = load(Path(path))
    except (YAMLError, RecursionError, ValueError) as error:
        raise ConfigError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(found, dict):
        raise ConfigError(f"{path} must hold lines such as `base_weight_sharding: auto`, and has none.")
    _check_keys(path, found, [field.name for field in dataclasses.fields(RunOptions)])
    found = {name: value for name, value in found.items() if value is not None}
    # A section that has only its main field may be written as that value.
    for name, main in (("quant_config", "format"), ("calibration", "data")):
        if isinstance(found.get(name), str):
            found[name] = {main: found[name]}
    for name in found.keys() & SECTIONS:
        if not isinstance(found[name], dict):
            raise ConfigError(
                f"In {path}, {name} is {found[name]!r:.60}, but it must hold `name: value` lines."
            )
    return found
