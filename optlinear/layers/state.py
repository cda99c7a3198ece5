"""The one record that optlinear keeps on modules that are not of its own classes."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from optlinear.config import ActivationConfig

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

    # A tokenizer, or a processor that has one.
    AnyTokenizer: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin

_ATTRIBUTE = "_optlinear"


class ShownConfig(NamedTuple):
    """A PEFT config, with the `id` of each part of its adapter and with its fields when it was made."""

    config: Any
    adapter_ids: tuple[int, ...]
    fields: dict[str, Any]


@dataclass(frozen=True)
class BaseSource:
    """Where a base's files are.

    Attributes:
        name: Its id on the hub, or its folder's absolute path.
        revision, commit: On the hub, the branch or tag that was asked for, and what that stood for.
        stamp: For a folder, a quick digest of its files.
        is_packed_on_hub: Whether it is a base that `save_base` wrote, and that anyone can fetch.
    """

    name: str
    revision: str | None = None
    commit: str | None = None
    subfolder: str = ""
    variant: str | None = None
    stamp: str | None = None
    cache_dir: str | os.PathLike[str] | None = None
    is_packed_on_hub: bool = False


@dataclass(frozen=True)
class StoredLayout:
    """How a checkpoint differs from its model, in ways that transformers does not undo when it saves.

    Attributes:
        prefix: What its keys begin with, and the model's do not.
        transposed: The model's keys of the fused experts that it has transposed.
        has_unbuilt: Whether it has tensors with no place in the model, which a merge must keep.
    """

    prefix: str = ""
    transposed: frozenset[str] = frozenset()
    has_unbuilt: bool = False

    @property
    def is_plain(self) -> bool:
        return self == StoredLayout()


@dataclass
class ModelState:
    """What the post-init step decided about a model. Adapters themselves live in the layers.

    Attributes:
        dense: Why each of these sites stayed dense.
        unadapted: Why each of these targets got no adapter.
        task_heads: Modules that every new adapter trains and stores.
        token_ids: Rows that every new adapter trains and stores.
        token_changes: None if no tokenizer was ever given.
        stored_settings: The fields of the config and the generation config as the base's files have them.
        built_settings: The fields of the config when the model had just been built.
        source: Where the weights were loaded from.
        named_source: The base that a saved adapter names. It differs for an adapter's own calibrated base.
        layout: That of the checkpoint.
        needs_base_files: Whether an export must open the named base again, since its layout is not plain.
        loaded_name: The model's `name_or_path` after the load, to tell whether the user has changed it.
        loaded_at: The time of the load.
        encoded_dtype: The dtype of a quantized base when it was loaded.
        allows_other_base: What `Init` was given.
        base_marks, base_sketches, base_samples: The parts of the checkpoint's `Fingerprint`.
        base_buffers: The values that the persistent buffers were loaded with.
        block_counts: How many blocks each list had in the checkpoint.
        is_resized, has_shrunk: Whether the token tables have changed size, and whether they have lost rows.
        base_biases: What the base added to each logit, from before the first such change.
        tokenizer_files: The tokenizer that came with a loaded adapter, which the next save passes on.
        shown_configs: The PEFT config that `model.peft_config` last gave for each adapter.
        reference_copies: For each frozen adapter that TRL compares against, the one that it was made from.
        policy: While those copies are switched on, the adapters that they stand in for.
        is_reference: Whether `reference_model` made this model.
        saved_base: A folder that holds this base, if it is calibrated and has been saved or read.
    """

    dense: dict[str, str] = field(default_factory=dict)
    unadapted: dict[str, str] = field(default_factory=dict)
    task_heads: tuple[str, ...] = ()
    token_ids: tuple[int, ...] = ()
    token_changes: list[str] | None = None
    tokenizer: "AnyTokenizer | None" = None
    stored_settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    built_settings: dict[str, Any] = field(default_factory=dict)
    source: BaseSource | None = None
    named_source: BaseSource | None = None
    layout: StoredLayout = StoredLayout()
    needs_base_files: bool = False
    loaded_name: str = ""
    loaded_at: float = field(default_factory=time.time)
    encoded_dtype: torch.dtype | None = None
    allows_other_base: bool = False
    base_marks: dict[str, str] = field(default_factory=dict)
    base_sketches: dict[str, Any] = field(default_factory=dict)
    base_buffers: dict[str, Tensor] = field(default_factory=dict)
    block_counts: dict[str, int] = field(default_factory=dict)
    base_samples: dict[str, str] = field(default_factory=dict)
    is_resized: bool = False
    has_shrunk: bool = False
    base_biases: dict[str, Tensor] = field(default_factory=dict)
    tokenizer_files: dict[str, bytes] = field(default_factory=dict)
    shown_configs: dict[str, "ShownConfig"] = field(default_factory=dict)
    reference_copies: dict[str, str] = field(default_factory=dict)
    policy: tuple[str, ...] = ()
    is_reference: bool = False
    saved_base: Path | None = None


@dataclass
class Record:
    """Each field matters on one kind of module, and keeps its default on the others.

    Attributes:
        state: On the root.
        activations: On the root, what `Init` was given.
        anchor: On a module that was called, a scalar that depends on its output. Penalties hold it weakly.
        patches: On the root, an object that puts optlinear's patches in place when it is unpickled.
        ecosystem: On a transformers model, the same for the patches of PEFT and the trainers.
        idle: On a transformers model, the guard against a run in which nothing can train.
        role: On a transformers model that has frozen weights: whether another such model is above it.
        starts_packed: On such a model, whether the weight that would be its first parameter is packed.
        origin: On a block, its number in the checkpoint.
        written_rows: On the embedding, the tokens whose rows a repair has set.
        loss_follows: On the head, while a loss is to be made from its logits. "copy" means that an
            engine will free the weight's memory before they can be read.
    """

    state: ModelState | None = None
    activations: ActivationConfig | None = None
    anchor: Tensor | None = None
    patches: object = None
    ecosystem: object = None
    idle: object = None
    role: Literal["whole", "part"] | None = None
    starts_packed: bool = False
    origin: int | None = None
    written_rows: frozenset[int] = frozenset()
    loss_follows: Literal["share", "copy"] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"anchor": None}


def find_record(module: nn.Module) -> Record | None:
    return module.__dict__.get(_ATTRIBUTE)


def record_of(module: nn.Module) -> Record:
    """The module's record, which is made on first use."""
    if _ATTRIBUTE not in vars(module):
        setattr(module, _ATTRIBUTE, Record())
    return vars(module)[_ATTRIBUTE]


def drop_record(module: nn.Module) -> None:
    vars(module).pop(_ATTRIBUTE, None)


def role_of(model: nn.Module) -> str | None:
    record = find_record(model)
    return None if record is None else record.role


def state_of(model: nn.Module) -> ModelState | None:
    record = find_record(model)
    return None if record is None else record.state


def find_state(model: nn.Module) -> ModelState | None:
    """The record of the model, or of the one that it wraps."""
    return next((state for module in model.modules() if (state := state_of(module)) is not None), None)


def note_tokens(model: nn.Module | None, tokenizer: "AnyTokenizer", changes: list[str]) -> None:
    """Record token repairs for `report`, and the tokenizer for `save_adapter`."""
    state = None if model is None else find_state(model)
    if state is not None:
        state.tokenizer = tokenizer
        state.token_changes = [*(state.token_changes or ()), *changes]
