"""`from_pretrained` of an adapter's folder: the call is sent on to the base that the adapter records.

That of a GGUF file is sent on to the folder that stands for it.
"""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from transformers.models.auto import modeling_auto  # noqa: F401  It defines the auto classes.
from transformers.utils import find_adapter_config_file

from optlinear.basics.scoped import scoped
from optlinear.checkpoint.adapter_source import StoredAdapter
from optlinear.checkpoint.base_source import revision_to_load, source_of_load
from optlinear.checkpoint.gguf.finding import fetch, named_file
from optlinear.checkpoint.gguf.view import view_of
from optlinear.checkpoint.hub import HUB_OPTIONS
from optlinear.checkpoint.peft_keys import CONFIG_FILE
from optlinear.config import Settings
from optlinear.errors import CheckpointError, ConfigError, StateError
from optlinear.formats import Format
from optlinear.formats.format import DTYPES_BY_NAME
from optlinear.layers.state import BaseSource
from optlinear.loading.scope import current_block
from optlinear.patches.patch import Function, subclasses

PATH = "pretrained_model_name_or_path"


class Opened(NamedTuple):
    """An adapter whose base is being loaded.

    Attributes:
        path: What is being loaded: the named base, or the adapter's own calibrated one.
    """

    adapter: StoredAdapter
    named_base: BaseSource
    path: str


class OpenedGGUF(NamedTuple):
    """A GGUF file that is being loaded, and the folder that stands for it."""

    source: BaseSource
    folder: str


_opened: ContextVar[Opened | None] = ContextVar("optlinear_opened", default=None)
_gguf: ContextVar["OpenedGGUF | None"] = ContextVar("optlinear_gguf", default=None)
_is_looked_up: ContextVar[bool] = ContextVar("optlinear_is_looked_up", default=False)


@contextmanager
def redirected(
    args: tuple[Any, ...], kwargs: dict[str, Any], settings: Settings
) -> Iterator[tuple[tuple[Any, ...], dict[str, Any], Opened | None, BaseSource | None]]:
    """Yields the arguments with which to load the base, and the adapter and the GGUF file that it names."""
    kwargs = dict(kwargs)
    path, rest = (args[0], args[1:]) if args else (kwargs.pop(PATH, None), ())
    # An auto class whose method was looked up before the block has put the base in the adapter's place.
    kwargs["adapter_kwargs"] = dict(kwargs.get("adapter_kwargs") or {})
    path = kwargs["adapter_kwargs"].pop("_adapter_model_path", None) or path
    opened, gguf = _opened.get(), _gguf.get()
    # An auto class has done this already, before it called the model's own class.
    if (opened is None or opened.path != path) and (gguf is None or gguf.folder != path):
        opened = _open(path, kwargs, settings)
        path = path if opened is None else opened.path
        gguf = _open_gguf(path, kwargs)
    with scoped(_opened, opened), scoped(_gguf, gguf), scoped(_is_looked_up, True):
        yield (path if gguf is None else gguf.folder, *rest), kwargs, opened, gguf and gguf.source


def _open_gguf(path: object, kwargs: dict[str, Any]) -> OpenedGGUF | None:
    """If the call names a GGUF file, change `kwargs` into those for its folder."""
    named = named_file(path, kwargs)
    if named is None:
        return None
    for name in ("config", "state_dict", "variant"):
        if kwargs.get(name) is not None:
            raise ConfigError(
                f"{name}= cannot go with gguf_file=, since the file has its own settings and weights. To "
                "change a field of the config, pass it to from_pretrained as a keyword."
            )
    file = fetch(named, **{name: kwargs.pop(name) for name in HUB_OPTIONS & kwargs.keys()})
    for name in ("gguf_file", "subfolder", "use_safetensors"):
        kwargs.pop(name, None)
    return OpenedGGUF(source_of_load(named.name, vars(named), [str(file)]), str(view_of(file).folder))


def _open(path: object, kwargs: dict[str, Any], settings: Settings) -> Opened | None:
    """If `path` is an adapter, change `kwargs` into those for its base."""
    may_be_adapter = isinstance(path, str | os.PathLike) and path != "" and named_file(path, {}) is None
    stored = _find(os.fspath(path), kwargs) if may_be_adapter else None  # type: ignore[call-overload]
    if stored is None:
        return None
    named = stored.named_base()
    if named is None:
        raise CheckpointError(
            f"{stored.describe(CONFIG_FILE)} does not name its base. Load the base, and then call "
            "optlinear.load_adapter(model, folder)."
        )
    given = {name: kwargs.pop(name, None) for name in ("revision", "subfolder", "variant", "gguf_file")}
    given = {name: value for name, value in given.items() if value}
    if given.get("revision", named.revision or "main") != (named.revision or "main"):
        named = dataclasses.replace(named, commit=None)
    named = dataclasses.replace(named, **given, cache_dir=kwargs.get("cache_dir"))
    own_base = stored.own_base() if _takes_own_base(stored, settings) else None
    if own_base is None:
        hub = {name: kwargs[name] for name in HUB_OPTIONS & kwargs.keys()}
        where = {
            "revision": revision_to_load(named, **hub),
            "subfolder": named.subfolder,
            "variant": named.variant,
            "gguf_file": named.gguf_file,
        }
        kwargs |= {name: value for name, value in where.items() if value}
    if (kwargs.get("dtype") or kwargs.get("torch_dtype") or "auto") == "auto":
        dtype = DTYPES_BY_NAME.get(str(stored.notes.get("dtype")))
        if dtype is not None:
            kwargs.pop("torch_dtype", None)
            kwargs["dtype"] = dtype
    return Opened(stored, named, named.name if own_base is None else str(own_base))


def _find(path: str, kwargs: dict[str, Any]) -> StoredAdapter | None:
    """Open the adapter, and take out of `kwargs` what was meant for finding it."""
    own = {name: value for name, value in (kwargs.get("adapter_kwargs") or {}).items() if value is not None}
    shared = {name: kwargs[name] for name in (*HUB_OPTIONS, "subfolder") if kwargs.get(name)}
    where = shared | {name: own[name] for name in (*HUB_OPTIONS, "subfolder") if name in own}
    is_local = os.path.isdir(path)
    if is_local and not Path(path, where.get("subfolder", "")).is_dir() and "subfolder" not in own:
        # The folder has no such subfolder, so that one is the base's.
        del where["subfolder"]
    if find_adapter_config_file(path, **where) is None:
        return None
    unknown = sorted(own.keys() - {*HUB_OPTIONS, "subfolder"})
    if unknown:
        raise ConfigError(f"adapter_kwargs has {unknown[0]!r}, which cannot be honoured inside Init.")
    kwargs.pop("adapter_kwargs", None)
    if "subfolder" in where and "subfolder" not in own:
        del kwargs["subfolder"]
    # A folder has no revisions, so there it is the base's.
    if not is_local and "revision" not in own:
        kwargs.pop("revision", None)
    return StoredAdapter.open(path, **where)


def _takes_own_base(stored: StoredAdapter, settings: Settings) -> bool:
    """False if the user calibrates again, or asks for another format."""
    if settings.calibration is not None or settings.stays_unquantized:
        return False
    specs = set(stored.trained_formats().values())
    return settings.quant is None or any(
        settings.quant.accepts(Format.from_spec(spec)) for spec in specs if "ordered" not in spec
    )


def auto_from_pretrained(stock: Function) -> Function:
    """An auto class reads the base's config first, to choose the model's class."""

    def from_pretrained(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        block = current_block()
        if block is None:
            return stock(cls, *args, **kwargs)
        with redirected(args, kwargs, block.settings) as (args, kwargs, _, _):
            return stock(cls, *args, **kwargs)

    return from_pretrained


def unless_looked_up(stock: Function) -> Function:
    def find(*args: Any, **kwargs: Any) -> str | None:
        return None if _is_looked_up.get() else stock(*args, **kwargs)

    return find


def only_outside_init(stock: Function) -> Function:
    """A load through `Init` has suspended the block by now, so one that sees it has passed `Init` by."""

    def maybe_load_adapters(*args: Any, **kwargs: Any) -> Any:
        found = stock(*args, **kwargs)
        if current_block() is not None and found[0] is not None:
            raise StateError(
                f"from_pretrained was looked up before the Init block began, so Init cannot open {found[0]}. "
                "Write Model.from_pretrained(...) inside the block."
            )
        return found

    return maybe_load_adapters


def plain_lookups() -> AbstractContextManager[None]:
    """For a model that is loaded outside optlinear's control, in the middle of one of its loads."""
    return scoped(_is_looked_up, False)


def auto_classes(base: type, model_class: type | None) -> list[type]:
    """Most have a copy of the method. Anything else there is another library's wrapper, with no class."""
    return [cls for cls in subclasses(base) if isinstance(vars(cls).get("from_pretrained"), classmethod)]
