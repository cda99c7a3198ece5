"""Opening a saved adapter with its base as files, for a merge or an export. No weight is loaded."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_QUESTION_ANSWERING_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    AutoConfig,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.conversion_mapping import get_model_conversion_mapping

from optlinear.checkpoint import companions, sentence_modules
from optlinear.checkpoint import peft_keys as names
from optlinear.checkpoint.adapter_source import StoredAdapter
from optlinear.checkpoint.base_source import as_folder, files_of, revision_to_load
from optlinear.checkpoint.calibrated_base import check_calibrated_base
from optlinear.checkpoint.files import PathLike, WeightFiles, read_json, write_json
from optlinear.checkpoint.fingerprint import Fingerprint
from optlinear.checkpoint.gguf.finding import named_file
from optlinear.checkpoint.overrides import CONFIG, GENERATION, apply_changes, set_labels
from optlinear.checkpoint.same_base import check_same_base
from optlinear.errors import ConfigError, UnsupportedError
from optlinear.exporting.hf.adapted_files import AdaptedFiles
from optlinear.exporting.hf.published_files import open_published
from optlinear.exporting.published import Published
from optlinear.foreign import make_settings
from optlinear.formats.format import DTYPES_BY_NAME
from optlinear.interop.architectures import task_heads
from optlinear.layers.arrangement import describe_arrangement
from optlinear.layers.sites import find_sites
from optlinear.layers.state import BaseSource
from optlinear.loading.hf.arguments import check_config_file
from optlinear.loading.hf.config_limits import check_stored_config
from optlinear.loading.hf.construction import is_text_class, skeleton
from optlinear.loading.hf.inspection import (
    reader_without_config,
    route_checkpoint,
    stored_layout,
    take_reader,
)
from optlinear.loading.hf.model_config import prepare_config
from optlinear.loading.hf.weight_files import resolve_files
from optlinear.log import warn
from optlinear.selection.decision import decide
from optlinear.selection.token_tables import find_tables
from optlinear.weight.calibrated import base_digest

_TASK_CLASSES = {
    "SEQ_CLS": MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "TOKEN_CLS": MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    "QUESTION_ANS": MODEL_FOR_QUESTION_ANSWERING_MAPPING,
}
_LAST_LAYER = re.compile(r"\.(classifier(\.out_proj)?|score|qa_outputs)\.weight$")


@dataclasses.dataclass(frozen=True)
class BaseRequest:
    """What the user has said of the base.

    Attributes:
        name: Its folder, hub id or GGUF file, or None for the one that the adapter names.
        quant: Its format in training, or None for the recorded one.
        as_trained: Whether to give it that format and the dtype of training. If not, it stays as stored.
    """

    name: PathLike | None
    quant: object
    trust_remote_code: bool
    allow_other_base: bool
    as_trained: bool = True

    def source_for(self, stored: StoredAdapter) -> BaseSource:
        named = stored.named_base()
        gguf = named_file(self.name, {})
        if gguf is not None:
            return gguf
        if self.name is not None:
            name = os.path.abspath(self.name) if os.path.isdir(self.name) else os.fspath(self.name)
            # The same base, named again, still has the revision and the subfolder of training.
            if named is None or named.name not in (name, os.fspath(self.name)):
                return BaseSource(name)
        if self.as_trained and (own := stored.own_base()) is not None:
            return BaseSource(str(own))
        if named is None:
            raise ConfigError(
                f"{stored.describe(names.CONFIG_FILE)} does not name its base. Give the base too."
            )
        return named


@contextmanager
def open_adapted(
    stored: StoredAdapter, base: BaseSource, request: BaseRequest
) -> Iterator[tuple[AdaptedFiles, Callable[[], Published]]]:
    """The model, with the adapters that were active, and a function that opens its published checkpoint."""
    _check_has_all_blocks(stored)
    active = list(stored.active().values())
    place = as_folder(base)
    where: dict[str, Any] = {"revision": revision_to_load(place), "subfolder": place.subfolder}
    check_config_file(place.name, place.subfolder)
    check_stored_config(place.name, **where)
    config = AutoConfig.from_pretrained(place.name, trust_remote_code=request.trust_remote_code, **where)
    config.name_or_path = base.name
    reader = take_reader(config)
    paths, metadata = resolve_files(place, where["revision"], config)
    model = _trained_model(config, stored, request)
    with ExitStack() as stack:
        sources = stack.enter_context(WeightFiles(paths)).sources
        reader = reader or reader_without_config(sources, base.name, **where)
        routes = route_checkpoint(model, sources, get_model_conversion_mapping(model), reader, metadata)
        found, layout = routes.sources(), stored_layout(model, routes, sources)
        if not request.as_trained and any(source.is_quantized() for source in found.values()):
            raise ConfigError(f"weights='original' needs an unquantized base, and {base.name} is quantized.")
        calibrated = base_digest(source.calibrated for source in found.values())
        is_same = request.as_trained and check_calibrated_base(
            calibrated, stored.notes, request.allow_other_base
        )
        specs = _training_formats(model, stored, request.quant) if request.as_trained else {}
        fingerprint = Fingerprint.of(found, {site.key: site for site in find_sites(model)}, metadata)
        adapted = AdaptedFiles(model, routes, active, specs, is_same)
        if not request.allow_other_base:
            trained_on = stored.fields.get("base_model_name_or_path")
            check_same_base(fingerprint, stored.notes, trained_on, base.name)
        apply_changes(model.config, stored.changes(CONFIG))
        stored.apply_pad(model)

        def published() -> Published:
            if not layout.is_plain:
                return stack.enter_context(open_published(model, base, fingerprint))
            if calibrated is not None and stored.notes.get(names.NEEDS_BASE_FILES):
                return stack.enter_context(open_published(model, stored.named_base(), fingerprint))
            return Published(model)

        yield adapted, published


def _trained_model(config: PreTrainedConfig, stored: StoredAdapter, request: BaseRequest) -> PreTrainedModel:
    """The model that the adapter was trained on, without weights."""
    dtype = DTYPES_BY_NAME.get(str(stored.notes.get("dtype"))) if request.as_trained else None
    class_name = _model_class(config, stored)
    if is_text_class(config, class_name):
        whole, config = config, config.get_text_config()
        config.name_or_path, config.dtype = whole.name_or_path, whole.dtype or config.dtype
    prepare_config(config, stored)
    if stored.notes.get("id2label"):
        set_labels(config, stored.notes["id2label"])
    return skeleton(config, dtype, class_name, request.trust_remote_code)


def _check_has_all_blocks(stored: StoredAdapter) -> None:
    if stored.arrangement:
        raise UnsupportedError(
            f"The adapter was trained with {describe_arrangement(stored.arrangement)}, which the base's "
            "files do not have. Give its folder to from_pretrained inside Init, and merge or export that "
            "model."
        )


def _model_class(config: PreTrainedConfig, stored: StoredAdapter) -> str | None:
    """The class that was trained. For a classifier that PEFT saved, `config` also gets its label count."""
    if not stored.notes.get("model_class") and (text_class := _text_class(config, stored)) is not None:
        return text_class
    mapping = _TASK_CLASSES.get(stored.fields.get("task_type"))  # type: ignore[arg-type]
    if mapping is not None and not stored.notes.get("id2label"):
        with stored.sources() as sources:
            counts = [source.shape[0] for key, source in sources.items() if _LAST_LAYER.search(key)]
        config.num_labels = counts[-1] if counts else config.num_labels
    if stored.notes.get("model_class") or mapping is None or type(config) not in mapping:
        return stored.notes.get("model_class")
    return mapping[type(config)].__name__


def _text_class(config: PreTrainedConfig, stored: StoredAdapter) -> str | None:
    """The class of the language model alone, if the adapter's keys show that stock PEFT trained that."""
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or stored.fields.get("task_type") in _TASK_CLASSES:
        return None
    name = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__
    if not is_text_class(config, name):
        return None
    with stored.sources() as sources:
        is_alone = any(key.startswith(names.key("model.layers.")) for key in sources)
    return name if is_alone else None


def _training_formats(model: PreTrainedModel, stored: StoredAdapter, quant: object) -> dict[str, str]:
    """The spec of each weight, by key, that is to be quantized."""
    recorded = stored.trained_formats()
    if quant is None:
        if "formats" not in stored.notes:
            warn(
                "The adapter does not say how its base was quantized, so it is merged into the weights as "
                "they are stored. If it was trained on a quantized base, name that with --format or "
                "quant_config."
            )
        return recorded
    settings = make_settings(None, quant)
    tables = {site.key for table in find_tables(model) for site in table}
    layers = {key: spec for key, spec in recorded.items() if key not in tables}
    frozen = [] if settings.quant is None else decide(model, settings, task_heads(model)).frozen
    named = {s.key: settings.format_for(s.dtype).spec for s in frozen if s.key in layers or not layers}
    if "formats" in stored.notes and named != layers:
        then, now = (next(iter(specs.values()), "unquantized") for specs in (layers, named))
        warn(f"The adapter was trained on a base that was {then}, and it is merged into one that is {now}.")
    return {key: spec for key, spec in recorded.items() if key in tables} | named


def write_companions(
    model: PreTrainedModel, stored: StoredAdapter, source: BaseSource, request: BaseRequest, folder: Path
) -> None:
    """All of a model's folder but the weights: its configs, tokenizer, processor and licence."""
    base = files_of(source, companions.ALL)
    own = stored.beside(companions.tokenizer_files), stored.beside(companions.processor_files)
    files = companions.for_merged(base, *own) | companions.matching(
        stored.folder, (companions.GENERATION_FILE,)
    )
    files |= companions.model_code(base) if request.trust_remote_code else {}
    # sentence-transformers' modules take the hidden states of the class that the base was saved as.
    is_same_class = type(model).__name__ in (model.config.architectures or ())
    if stored.address is not None and (inner := sentence_modules.module_folders(stored.folder)):
        files |= sentence_modules.module_files(stored.address.fetch([f"{name}/*" for name in inner]))
    elif is_same_class and (inner := sentence_modules.module_folders(base)):
        files |= sentence_modules.module_files(files_of(source, [f"{name}/*" for name in inner]))
    companions.copy(files, folder)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    _write_generation_config(model, stored, folder)


def _write_generation_config(model: PreTrainedModel, stored: StoredAdapter, folder: Path) -> None:
    changes, pad = stored.changes(GENERATION), stored.notes.get("pad_token_id")
    file = folder / companions.GENERATION_FILE
    if not changes and (pad is None or not file.exists()):
        return
    if file.exists():
        generation = GenerationConfig(**read_json(file))
    else:
        generation = GenerationConfig.from_model_config(model.config)
    apply_changes(generation, changes)
    generation.pad_token_id = generation.pad_token_id if pad is None else pad
    write_json(file, generation.to_diff_dict() | {"_from_model_config": False})
