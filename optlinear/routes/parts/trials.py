"""What the trials of all parts share: which operations a part may use, and how long a finding holds.

Equal results on a sample do not show that code will always give them. So a part must also be written in
plain arithmetic, with no operation that reads a value or, in a user's code, a size.
"""

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from optlinear.interop.reach import is_library_code, reach_of
from optlinear.layers.state import Obstacle
from optlinear.routes.twins import unseen

_ARITHMETIC = {
    *("add", "sub", "mul", "div", "truediv", "neg", "pow", "square", "sqrt", "rsqrt", "reciprocal", "mean"),
    *("var", "to", "float", "type_as", "type", "dtype", "device", "contiguous", "clone", "chunk"),
    *("silu", "gelu", "relu", "sigmoid", "tanh", "erf", "cat", "stack", "unsqueeze", "repeat_interleave"),
}
_SIZES = {"shape", "size", "ndim", "dim", "view", "reshape", "flatten", "transpose", "expand", "split"}
_DRAWS = ("rand", "bernoulli", "multinomial", "uniform", "exponential", "gumbel")
_SCALARS = (bool, int, float, str, type(None), torch.dtype)

NO_MATCH = Obstacle("in a trial it matched none of the fused variants")

Finding = TypeVar("Finding")


class NoMatch(Exception):
    """Ends a trial."""

    def __init__(self, obstacle: Obstacle = NO_MATCH) -> None:
        self.obstacle = obstacle


class PlainArithmetic(TorchFunctionMode):
    """Inside it, any other operation ends the trial.

    Args:
        reads_sizes: Allow code to read sizes. The libraries' does so only to reshape.
        more: The names of further operations to allow.
    """

    def __init__(self, reads_sizes: bool, more: Iterable[str] = ()) -> None:
        self._allowed = {*_ARITHMETIC, *more, *(_SIZES if reads_sizes else ())}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = name_of(func)
        if func is F.dropout:
            is_plain = not kwargs["p"] or not kwargs["training"]
        elif name == "getitem":
            is_plain = isinstance(args[1], tuple) and args[1][0] is ... and len(args[1]) == 2
        else:
            is_plain = name in self._allowed
        if not is_plain:
            raise NoMatch(Obstacle(f"its code uses {name}, which the fused part does not"))
        return func(*args, **kwargs)


class NoChance(TorchFunctionMode):
    """Inside it dropout does nothing, and any other draw from the shared generator ends the trial."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        if "dropout" in name:
            return args[0]
        if (name.startswith(_DRAWS) or name == "normal") and (kwargs or {}).get("generator") is None:
            raise NoMatch
        return func(*args, **kwargs or {})


def name_of(func: Any) -> str:
    """The same for an operator, its reflected and in-place forms, and its function."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return getattr(func.__self__, "__name__", "")
    bare = name.strip("_")
    is_variant = name.startswith(("__r", "__i")) and bare[1:] in _ARITHMETIC
    return bare[1:] if is_variant else bare


def tried(trial: Callable[[], Finding]) -> Finding | Obstacle:
    with unseen():
        try:
            return trial()
        except NoMatch as failure:
            return failure.obstacle
        # Whatever else the code raises on made-up values, it can still run as it is.
        except Exception:
            return NO_MATCH


def settings_of(module: nn.Module, names: Iterable[str]) -> list[object]:
    """Those of the module's attributes and of its config's that have these names."""
    own = vars(module)
    found = [own[name] for name in names if name in own]
    config = getattr(own.get("config"), "__dict__", None)
    if config is not None:
        found += [config[name] for name in names if name in config]
    return found


def numbers_of(module: nn.Module) -> list[float]:
    """The numbers that the code of the module, or of one inside it, may read. A constant is among them."""
    found: list[object] = []
    for inner in module.modules():
        reach = reach_of(type(inner))
        found += settings_of(inner, reach.names)
        found += () if reach.entry is None else reach.entry.__code__.co_consts
    return list(dict.fromkeys(float(value) for value in found if type(value) in (int, float)))  # type: ignore[arg-type]


def facts_of(modules: Iterable[nn.Module]) -> list[object] | Obstacle:
    """All that decides what these modules compute, but for their tensors' values."""
    facts: list[object] = []
    for module in modules:
        reach = reach_of(type(module))
        if reach.patch is not None:
            return patch_of(reach.patch)
        settings = settings_of(module, reach.names)
        for value in settings:
            if type(value) not in _SCALARS and not _is_constant(value, module):
                return Obstacle(f"its code reads a {type(value).__name__}, which a trial cannot vary")
        # A config would be compared field by field.
        facts += reach, *(id(value) if value is vars(module).get("config") else value for value in settings)
        for name, tensor in module._parameters.items():
            facts += (name,) if tensor is None else (name, tensor.shape, tensor.dtype)
    return facts


def _is_constant(value: object, module: nn.Module) -> bool:
    if isinstance(value, tuple):
        return all(type(item) in _SCALARS for item in value)
    return value is vars(module).get("config") or (callable(value) and is_library_code(value))


def patch_of(name: str) -> Obstacle:
    return Obstacle(f"the code of {name} has been patched", "Leave that patch out")


class Findings(Generic[Finding]):
    """Each module's last trial, which holds while the facts that it was made with do."""

    def __init__(self) -> None:
        self._last: WeakKeyDictionary[nn.Module, tuple[list[object], Finding | Obstacle]] = (
            WeakKeyDictionary()
        )
        self._matches: WeakKeyDictionary[nn.Module, Finding] = WeakKeyDictionary()

    def obstacle(
        self, module: nn.Module, facts: list[object], trial: Callable[[], Finding]
    ) -> Obstacle | None:
        known_facts, found = self._last.get(module, (None, NO_MATCH))
        if known_facts != facts:
            found = tried(trial)
            if not isinstance(found, Obstacle):
                self._matches[module] = found
            # Last, since another thread that sees this goes on to ask for the match.
            self._last[module] = facts, found
        return found if isinstance(found, Obstacle) else None

    def match(self, module: nn.Module) -> Finding:
        """What its last successful trial found. A recomputation needs that after a later patch too."""
        return self._matches[module]


def normal(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def agrees(found: object, expected: Tensor, floor: Tensor | float = 1.0) -> bool:
    """Whether each value is right to fp32's rounding, for sums whose terms are as large as `floor`."""
    if not isinstance(found, Tensor) or found.shape != expected.shape:
        return False
    return bool(((found - expected).abs() <= 2e-5 * (expected.abs() + floor)).all())
