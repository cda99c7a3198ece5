"""A model's one state, and the marks on single modules. Both are kept in one attribute."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from optlinear.config import ActivationConfig
from optlinear.interop.engines import plain_name, unwrap

if TYPE_CHECKING:
    from peft import PeftConfig
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

    # A tokenizer, or a processor that has one.
    AnyTokenizer: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin

_ATTRIBUTE = "_optlinear"

Role = Literal["whole", "part"]


class ShownConfig(NamedTuple):
    """A PEFT config, with the `id` of each part of its adapter and with its fields when it was made."""

    config: "PeftConfig"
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
        gguf_file: The file in that place, if the base is a GGUF file. Of several parts, the first.
    """

    name: str
    revision: str | None = None
    commit: str | None = None
    subfolder: str = ""
    variant: str | None = None
    stamp: str | None = None
    cache_dir: str | os.PathLike[str] | None = None
    is_packed_on_hub: bool = False
    gguf_file: str | None = None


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


class Sketch(NamedTuple):
    """What is kept of one tensor. A quantized one has only an outline.

    Attributes:
        outline: "+" or "-" for each of its first values that is large, and "." for the others.
        signs: A sum over the signs in rows from all its parts. A cast keeps them, and training flips some.
        size: The sum of those rows' magnitudes.
    """

    outline: str
    shape: Sequence[int] = ()
    signs: int | None = None
    size: int = 0


@dataclass
class BaseDigests:
    """Digests of a checkpoint's samples, by the model's keys.

    Attributes:
        exact: Of each tensor's first values and its sketch. For ranks, which must have the very same files.
        marks: Of the signs of each unquantized matrix's first values. Older files have only these.
    """

    exact: dict[str, str] = field(default_factory=dict)
    marks: dict[str, str] = field(default_factory=dict)
    sketches: dict[str, Sketch] = field(default_factory=dict)

    def update(self, other: "BaseDigests") -> None:
        self.exact |= other.exact
        self.marks |= other.marks
        self.sketches |= other.sketches


@dataclass
class BaseState:
    """Where the base came from, and what it was like then.

    Attributes:
        source: Where the weights were loaded from.
        named_source: The base that a saved adapter names. It differs for an adapter's own calibrated base.
        layout: That of the checkpoint.
        needs_files: Whether an export must open the named base again, since its layout is not plain.
        saved_in: A folder that holds this base, if it is calibrated and has been saved or read.
        stored_settings: The fields of the config and the generation config as the base's files have them.
        built_settings: The fields of the config when the model had just been built.
        loaded_name: The model's `name_or_path` after the load, to tell whether the user has changed it.
        encoded_dtype: The dtype of a quantized base when it was loaded.
        allows_other: What `Init` was given as `allow_other_base`.
        buffers: The values that the persistent buffers were loaded with.
        block_counts: How many blocks each list had in the checkpoint.
    """

    source: BaseSource | None = None
    named_source: BaseSource | None = None
    layout: StoredLayout = StoredLayout()
    needs_files: bool = False
    saved_in: Path | None = None
    stored_settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    built_settings: dict[str, Any] = field(default_factory=dict)
    loaded_name: str = ""
    loaded_at: float = field(default_factory=time.time)
    encoded_dtype: torch.dtype | None = None
    allows_other: bool = False
    digests: BaseDigests = field(default_factory=BaseDigests)
    buffers: dict[str, Tensor] = field(default_factory=dict)
    block_counts: dict[str, int] = field(default_factory=dict)


@dataclass
class Choices:
    """What was decided about the model's layers, by their names.

    Attributes:
        dense: Why each of these sites stayed dense.
        unadapted: Why each of these targets got no adapter.
        task_heads: Modules that every new adapter trains and stores.
    """

    dense: dict[str, str] = field(default_factory=dict)
    unadapted: dict[str, str] = field(default_factory=dict)
    task_heads: tuple[str, ...] = ()


@dataclass
class TokenState:
    """What has been done to the model's tokens.

    Attributes:
        ids: Rows that every new adapter trains and stores.
        changes: A sentence for each repair. None if no tokenizer was ever given.
        files: The tokenizer that came with a loaded adapter, which the next save passes on.
        is_resized, has_shrunk: Whether the token tables have changed size, and whether they have lost rows.
        base_biases: What the base added to each logit, from before the first such change.
    """

    tokenizer: "AnyTokenizer | None" = None
    ids: tuple[int, ...] = ()
    changes: list[str] | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    is_resized: bool = False
    has_shrunk: bool = False
    base_biases: dict[str, Tensor] = field(default_factory=dict)


@dataclass
class References:
    """What preference training compares against.

    Attributes:
        copies: For each frozen adapter that TRL compares against, the one that it was made from.
        policy: While those copies are switched on, the adapters that they stand in for.
        is_reference: Whether `reference_model` made this model.
    """

    copies: dict[str, str] = field(default_factory=dict)
    policy: tuple[str, ...] = ()
    is_reference: bool = False


@dataclass
class RunState:
    """What concerns only this process's use of the model. No file holds it.

    Attributes:
        activations: What `Init` was given.
        shown_configs: The PEFT config that `model.peft_config` last gave for each adapter.
    """

    activations: ActivationConfig | None = None
    shown_configs: dict[str, ShownConfig] = field(default_factory=dict)


@dataclass
class ModelState:
    """All that optlinear knows of one model beside its layers, which hold the weights and the adapters.

    It holds no module, so `del model` frees the model at once.

    Attributes:
        is_loaded: Whether `Init` has loaded, built or frozen this very module. The names in `base` and
            `choices` begin there. It is False for a model that was put together from ready layers.
    """

    is_loaded: bool = False
    base: BaseState = field(default_factory=BaseState)
    choices: Choices = field(default_factory=Choices)
    tokens: TokenState = field(default_factory=TokenState)
    references: References = field(default_factory=References)
    run: RunState = field(default_factory=RunState)


class Obstacle(NamedTuple):
    """Why a module does not take a faster route, and what the user can change so that it does."""

    reason: str
    advice: str = ""


@dataclass
class ModuleMarks:
    """What is about one module. Each field matters on one kind, and keeps its default on the others.

    Attributes:
        state: On the root.
        installation: On a root or a transformers model, what puts the patches in place when it is unpickled.
        role: On a transformers model that has frozen weights: whether another such model is above it.
        starts_packed: On such a model, whether the weight that would be its first parameter is packed.
        anchor: On a module that was called, a scalar that depends on its output. Penalties hold it weakly.
        origin: On a block, its number in the checkpoint.
        written_rows: On the embedding, the tokens whose rows a repair has set.
        loss_follows: On the head, while a loss is to be made from its logits. "copy" means that an
            engine will free the weight's memory before they can be read.
        fused_forward: On a norm, an MLP or an attention, the function that runs it in fused parts.
        is_widened: On an attention or a router, whether it trains in fp32 what its CPU is slow at in bf16.
        call_obstacles: By a route's name, what kept the module's last call from it, or None.
    """

    state: ModelState | None = None
    installation: object = None
    role: Role | None = None
    starts_packed: bool = False
    anchor: Tensor | None = None
    origin: int | None = None
    written_rows: frozenset[int] = frozenset()
    loss_follows: Literal["share", "copy"] | None = None
    fused_forward: Callable[..., Any] | None = None
    is_widened: bool = False
    call_obstacles: dict[str, Obstacle | None] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"anchor": None}


def find_marks(module: nn.Module) -> ModuleMarks | None:
    return module.__dict__.get(_ATTRIBUTE)


def marks_of(module: nn.Module) -> ModuleMarks:
    """The module's marks, which are made on first use."""
    if _ATTRIBUTE not in vars(module):
        setattr(module, _ATTRIBUTE, ModuleMarks())
    return vars(module)[_ATTRIBUTE]


def drop_marks(module: nn.Module) -> None:
    vars(module).pop(_ATTRIBUTE, None)


def _states(model: nn.Module) -> Iterator[tuple[str, ModelState]]:
    for path, module in model.named_modules():
        marks = find_marks(module)
        if marks is not None and marks.state is not None:
            yield path, marks.state


def loaded_states(model: nn.Module) -> dict[str, ModelState]:
    """The state of each module that `Init` has loaded, by its path. A user's wrapper may hold several."""
    return {path: state for path, state in _states(model) if state.is_loaded}


def find_state(model: nn.Module) -> ModelState | None:
    """The state of the model, or of the one that it wraps. For code that only reads, and may see any."""
    first = None
    for _, state in _states(model):
        if state.is_loaded:
            return state
        first = first or state
    return first


def own_state(module: nn.Module) -> ModelState:
    """The state of this very module, whatever it wraps. It is made on first use."""
    marks = marks_of(module)
    if marks.state is None:
        marks.state = ModelState()
    return marks.state


def state_of(model: nn.Module) -> ModelState:
    """The state of the model, or of the one that it wraps. A model that has none is given one."""
    return find_state(model) or own_state(unwrap(model))


def choices_of(model: nn.Module) -> Choices:
    """A copy of the choices for all loaded modules in `model`, under the names that they have there."""
    found = Choices()
    for path, state in loaded_states(model).items():
        prefix = f"{plain_name(path)}.".lstrip(".")
        # An outer module was loaded later than those inside it, so its reasons count.
        found.dense = {prefix + name: why for name, why in state.choices.dense.items()} | found.dense
        found.unadapted = {prefix + n: why for n, why in state.choices.unadapted.items()} | found.unadapted
        heads = [prefix + name for name in state.choices.task_heads]
        found.task_heads = tuple(dict.fromkeys([*found.task_heads, *heads]))
    return found


def activation_config(model: nn.Module) -> ActivationConfig | None:
    """What `Init` was given for the model, or for the first one inside it that was given any."""
    configs = (state.run.activations for _, state in _states(model))
    return next(filter(None, configs), None)


def note_tokens(model: nn.Module | None, tokenizer: "AnyTokenizer", changes: list[str]) -> None:
    """Record token repairs for `report`, and the tokenizer for `save_adapter`."""
    state = None if model is None else find_state(model)
    if state is not None:
        state.tokens.tokenizer = tokenizer
        state.tokens.changes = [*(state.tokens.changes or ()), *changes]
