"""The one record that optlinear keeps on modules that are not of its own classes."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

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
        base_marks, base_samples: The `marks` and the `exact` digests of the checkpoint's `Fingerprint`.
        is_resized, has_shrunk: Whether the token tables have changed size, and whether they have lost rows.
        base_biases: What the base added to each logit, from before the first such change.
        tokenizer_files: The tokenizer that came with a loaded adapter, which the next save passes on.
        shown_configs: The PEFT config that `model.peft_config` last gave for each adapter.
        reference_copies: For each frozen adapter that TRL compares against, the one that it was made from.
        policy: While those copies are switched on, the adapters that they stand in for.
        is_reference: Whether `reference_model` made this model.
        has_unsaved_base: Whether the base was calibrated in this process, and no file holds it yet.
    """

    dense: dict[str, str] = field(default_factory=dict)
    unadapted: dict[str, str] = field(default_factory=dict)
    task_heads: tuple[str, ...] = ()
    token_ids: tuple[int, ...] = ()
    token_changes: list[str] | None = None
    tokenizer: "AnyTokenizer | None" = None
    revision: str | None = None
    stored_settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    base_marks: dict[str, str] = field(default_factory=dict)
    base_samples: dict[str, str] = field(default_factory=dict)
    is_resized: bool = False
    has_shrunk: bool = False
    base_biases: dict[str, Tensor] = field(default_factory=dict)
    tokenizer_files: dict[str, bytes] = field(default_factory=dict)
    shown_configs: dict[str, "ShownConfig"] = field(default_factory=dict)
    reference_copies: dict[str, str] = field(default_factory=dict)
    policy: tuple[str, ...] = ()
    is_reference: bool = False
    has_unsaved_base: bool = False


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
        ignored_on_save: On such a model, the keys that it left out of a save before it was frozen.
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
    ignored_on_save: set[str] | None = None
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
