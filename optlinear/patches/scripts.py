"""The patches of `optlinear run`, which tell it what the script does.

Their rows are here, and not beside the others, because the table imports transformers. That must wait for the
script, which may first set `HF_HOME` and its like.
"""

from functools import cache, partial, wraps
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakSet

from torch import nn

from optlinear.loading.scope import blocks
from optlinear.patches import gates, installing
from optlinear.patches.gates import Gate
from optlinear.patches.patch import Function, How, Patch, When, given_arguments

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, Trainer

Arguments = dict[str, Any]


class Listener(Protocol):
    """What the patches hand over to. `stock` makes the script's call as it is, or with other keywords."""

    def load(self, stock: Function, in_block: Function, path: object, keywords: Arguments) -> Any: ...

    def adapt(self, stock: Function, given: Arguments) -> nn.Module: ...

    def open_adapter(self, stock: Function, given: Arguments) -> nn.Module: ...

    def note_stock_adapter(self, model: nn.Module) -> None: ...

    def note_tokenizer(self, tokenizer: "PreTrainedTokenizerBase") -> None: ...

    def note_trainer(self, given: Arguments) -> None: ...

    def check_trainer(self, trainer: "Trainer") -> None: ...

    def check_step(self, model: nn.Module) -> None: ...

    def stands_for_bitsandbytes(self, layer: object) -> bool: ...


_listeners: list[Listener] = []
_trainers: WeakSet["Trainer"] = WeakSet()


def install(listener: Listener) -> None:
    _listeners[:] = [listener]
    for patch in ROWS:
        installing.install_on_import(patch)


def note_trainer(trainer: "Trainer", given: Arguments) -> None:
    """For the patches of the trainers' constructors, which exist without `optlinear run` too."""
    # Only the outermost constructor knows what the script gave.
    if _listeners and trainer not in _trainers:
        _trainers.add(trainer)
        _listeners[0].note_trainer(given)


def adapter_config_in(given: Arguments) -> object:
    """PEFT's config among the arguments of `get_peft_model` or of a trainer, or None."""
    return given.get("peft_config")


def before_pass(model: nn.Module, args: object) -> None:
    """A forward pre-hook. It holds nothing, so the model can still be copied and pickled."""
    for listener in _listeners:
        listener.check_step(model)


def _from_pretrained(stock: Function) -> Function:
    def load(cls: type, pretrained_model_name_or_path: object, *args: Any, **kwargs: Any) -> Any:
        from optlinear.patches.transformers.seams import entering

        path = pretrained_model_name_or_path
        in_block = entering("_from_pretrained", stock)
        return _listeners[0].load(
            partial(stock, cls, path, *args), partial(in_block, cls, path, *args), path, kwargs
        )

    return load


def _auto_from_pretrained(stock: Function) -> Function:
    def load(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("gguf_file"):
            return stock(cls, *args, **kwargs)
        path, *rest = args or [kwargs.pop("pretrained_model_name_or_path", None)]

        def in_block(**keywords: Any) -> Any:
            # Looked up only now, when `Init` has patched it.
            return cls.from_pretrained(path, *rest, **keywords)

        return _listeners[0].load(partial(stock, cls, path, *rest), in_block, path, kwargs)

    return load


def _auto_classes(base: type, model_class: type | None) -> list[type]:
    from optlinear.patches.transformers.adapter_folders import auto_classes

    return auto_classes(base, model_class)


def _handing_over(method: str, stock: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        given = given_arguments(stock, *args, **kwargs)
        return getattr(_listeners[0], method)(partial(stock, *args, **kwargs), given)

    return call


def _stock_adapter(stock: Function) -> Function:
    def __init__(self: nn.Module, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        _listeners[0].note_stock_adapter(model)
        stock(self, model, *args, **kwargs)

    return __init__


def _tokenizer(stock: Function) -> Function:
    def load(*args: Any, **kwargs: Any) -> Any:
        tokenizer = stock(*args, **kwargs)
        _listeners[0].note_tokenizer(tokenizer)
        return tokenizer

    return load


def _new_trainer(base: type, name: str) -> staticmethod:
    """A trainer may load its model itself, and by then it is too late to patch its constructor."""

    # `inspect.signature` reads a class's parameters from here.
    @wraps(vars(base)["__init__"], assigned=())
    def __new__(cls: type, *args: Any, **kwargs: Any) -> object:
        from optlinear.patches import table

        table.install(When.FIRST_INIT)
        return super(base, cls).__new__(cls)  # type: ignore[arg-type]

    return staticmethod(__new__)


def _train(stock: Function) -> Function:
    def train(self: "Trainer", *args: Any, **kwargs: Any) -> Any:
        _listeners[0].check_trainer(self)
        return stock(self, *args, **kwargs)

    return train


class _AlsoOurs(type):
    """The type of a stand-in for one of bitsandbytes' layers."""

    def __instancecheck__(cls, value: object) -> bool:
        return super().__instancecheck__(value) or (
            "is_stand_in" in vars(cls) and _listeners[0].stands_for_bitsandbytes(value)
        )


@cache
def _stand_in(stock: type) -> type:
    """Two modules have the class, and both must get the same one."""
    if isinstance(stock, _AlsoOurs):
        return stock
    fields = {"__module__": stock.__module__, "__doc__": stock.__doc__, "is_stand_in": True}
    return _AlsoOurs(stock.__name__, (stock,), fields)


_row = partial(Patch, when=When.SCRIPT)
_EVERY_CALL = Gate("Every call")
_OUTSIDE_INIT = Gate("This thread is outside `Init`", lambda _: not blocks.get())
_TRAINER = "transformers.trainer:Trainer"

ROWS = (
    _row(
        ("transformers.modeling_utils:PreTrainedModel.from_pretrained",),
        "pretrained_model_name_or_path",
        gate=_OUTSIDE_INIT,
        wrap=_from_pretrained,
        why="Loads the model inside `Init`, if it is to be quantized or sharded",
        check="A run in which no model was loaded so fails",
    ),
    _row(
        ("transformers.models.auto.auto_factory:_BaseAutoModelClass.from_pretrained",),
        "",
        gate=_OUTSIDE_INIT,
        wrap=_auto_from_pretrained,
        why="Does the same for a GGUF file, whose config optlinear must read itself",
        check="`Init` refuses a GGUF file that comes with another config",
        owners=_auto_classes,
    ),
    _row(
        ("peft:get_peft_model",),
        "peft_config adapter_name mixed autocast_adapter_dtype revision",
        gate=gates.is_whole("model"),
        wrap=partial(_handing_over, "adapt"),
        why="Gives the model our adapter, and returns `as_peft` of it",
        how=How.CODE,
    ),
    _row(
        ("peft:PeftModel.from_pretrained",),
        "model_id adapter_name is_trainable config key_mapping",
        gate=gates.is_whole("model"),
        wrap=partial(_handing_over, "open_adapter"),
        why="Does the same with a stored adapter",
    ),
    _row(
        ("peft:PeftModel.__init__", "peft.tuners.tuners_utils:BaseTuner.__init__"),
        "",
        gate=gates.has_base("model"),
        wrap=_stock_adapter,
        why="Note that the model has an adapter of stock PEFT's",
    ),
    _row(
        ("transformers.tokenization_utils_base:PreTrainedTokenizerBase.from_pretrained",),
        "",
        gate=_OUTSIDE_INIT,
        wrap=_tokenizer,
        why="Finds the tokenizer to repair, if that was asked for",
        check="Training raises if the tokens have not been repaired",
    ),
    _row(
        (f"{_TRAINER}.__new__",),
        "",
        gate=_EVERY_CALL,
        wrap=_new_trainer,
        why="Installs the patches of the first `Init`",
        how=How.NEW_NAME,
    ),
    _row(
        (f"{_TRAINER}.train",),
        "",
        gate=_EVERY_CALL,
        wrap=_train,
        why="Refuses a model that has no adapter, or that the options have not reached",
    ),
    _row(
        tuple(
            f"bitsandbytes.{m}:{name}"
            for m in ("nn.modules", "nn")
            for name in ("Linear4bit", "Linear8bitLt")
        ),
        "",
        gate=Gate("The layers that take their place, until the model has an adapter"),
        wrap=_stand_in,
        why="Pass `isinstance`, by which scripts find the layers to adapt",
        check="An adapter with no targets is refused",
        how=How.CLASS,
        doors=None,
    ),
)
