"""Freezing parameters by name, and building an optimizer and scheduler from a Hydra config."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from optlinear.errors import ConfigError
from optlinear.interop.engines import full_shape
from optlinear.log import logger

Patterns = Iterable[str | re.Pattern[str]]


def is_frozen(module: nn.Module) -> bool:
    """Tell whether a module has nothing to train.

    Args:
        module: Any module.

    Returns:
        True if none of its parameters requires a gradient.

    Examples:
        >>> optlinear.is_frozen(model.lm_head)
        True
    """
    return not any(parameter.requires_grad for parameter in module.parameters())


def freeze_and_subset(
    named_parameters: Iterable[tuple[str, nn.Parameter]],
    exclude_patterns: Patterns | None,
    keep_patterns: Patterns | None = None,
) -> Iterator[nn.Parameter]:
    """Freeze parameters by name, and return those that are left to train.

    The freezing happens during the call, not during iteration.

    Args:
        named_parameters: What `model.named_parameters()` gives.
        exclude_patterns: Regexes. A parameter is frozen if one matches the start of its name.
        keep_patterns: Regexes for exceptions to those. They never unfreeze a parameter that was frozen
            already.

    Returns:
        An iterator over the trainable parameters, for an optimizer.

    Raises:
        ConfigError: A pattern is not a regex or matches no parameter, or nothing would be left to train.
            Nothing is frozen then.

    Examples:
        >>> rest = optlinear.freeze_and_subset(model.named_parameters(), [".*mlp"], [".*down_proj"])
        >>> optimizer = torch.optim.AdamW(rest)
    """
    named = list(named_parameters)
    excluded = _matching(named, exclude_patterns, "exclude")
    frozen = excluded - _matching(named, keep_patterns, "keep")
    parameters = {id(parameter): parameter for _, parameter in named}
    trainable = [p for key, p in parameters.items() if p.requires_grad and key not in frozen]
    if not trainable:
        thawed = sum(parameter.requires_grad for parameter in parameters.values())
        raise ConfigError(
            f"Nothing is left to train: of {len(parameters)} parameters, {len(parameters) - thawed} were "
            f"frozen already and the exclude patterns match the other {thawed}. Narrow those patterns, "
            "add a keep pattern, or give the model an adapter."
        )
    for key in frozen:
        parameters[key].requires_grad_(False).grad = None
    count, total = _count(trainable), _count(parameters.values())
    logger.info(f"Training {count:,} of {total:,} parameters ({count / max(total, 1):.2%}).")
    return iter(trainable)


def configure_optimizers(model: Any) -> dict[str, Any]:
    """Build an optimizer, and optionally a scheduler, from `model.cfg`. This needs the `hydra` extra.

    `cfg` is a dict or an OmegaConf config. `optimizer` and the optional `lr_scheduler` are Hydra entries with
    a `_target_`. The optional `freeze_params` and `prevent_freeze_params` are the exclude and keep patterns
    of `freeze_and_subset`.

    Args:
        model: A module with a `cfg` attribute, such as a Lightning module.

    Returns:
        The dict that Lightning expects, with "optimizer" and perhaps "lr_scheduler". The scheduler steps once
        for each step of the optimizer.

    Raises:
        ConfigError: `cfg` is missing or wrong, or nothing would be left to train.

    Examples:
        >>> model.cfg = {
        ...     "optimizer": {"_target_": "torch.optim.AdamW", "lr": 1e-4},
        ...     "lr_scheduler": {"_target_": "torch.optim.lr_scheduler.CosineAnnealingLR", "T_max": 100},
        ...     "freeze_params": ["model.layers.0"],
        ... }
        >>> optimizer = optlinear.configure_optimizers(model)["optimizer"]
    """
    cfg = getattr(model, "cfg", None)
    if not isinstance(cfg, Mapping):
        raise ConfigError(
            f"`model.cfg` is {cfg!r:.60}, but must be a dict or an OmegaConf config, such as "
            "{'optimizer': {'_target_': 'torch.optim.AdamW', 'lr': 1e-4}}."
        )
    make_optimizer = _factory(cfg, "optimizer", "torch.optim.AdamW")
    has_scheduler = cfg.get("lr_scheduler") is not None
    make_scheduler = (
        _factory(cfg, "lr_scheduler", "torch.optim.lr_scheduler.LinearLR") if has_scheduler else None
    )
    parameters = freeze_and_subset(
        model.named_parameters(remove_duplicate=False),
        cfg.get("freeze_params"),
        cfg.get("prevent_freeze_params"),
    )
    optimizer = make_optimizer(list(parameters))
    if not isinstance(optimizer, Optimizer):
        raise ConfigError(
            f"cfg.optimizer built a {type(optimizer).__name__}, but its `_target_` must be a torch optimizer."
        )
    if make_scheduler is None:
        return {"optimizer": optimizer}
    scheduler = {"scheduler": make_scheduler(optimizer), "interval": "step", "frequency": 1}
    return {"optimizer": optimizer, "lr_scheduler": scheduler}


def _count(parameters: Iterable[nn.Parameter]) -> int:
    return sum(full_shape(parameter).numel() for parameter in parameters)


def _matching(named: list[tuple[str, nn.Parameter]], patterns: Patterns | None, kind: str) -> set[int]:
    """The identities of the parameters that any pattern matches: a tied one goes by several names."""
    found: set[int] = set()
    for pattern in [patterns] if isinstance(patterns, str | re.Pattern) else patterns or ():
        try:
            regex = re.compile(pattern)
        except (re.error, TypeError) as error:
            raise ConfigError(
                f"The {kind} pattern {pattern!r} is not a regular expression: {error}. "
                "Write `.*` for any text and `\\.` for a dot."
            ) from error
        matches = {id(parameter) for name, parameter in named if regex.match(name)}
        if not matches:
            example = f", such as {named[0][0]!r}" if named else ""
            raise ConfigError(
                f"The {kind} pattern {regex.pattern!r} matched no parameter. It must match from the start "
                f"of a name{example}. Correct the pattern, or remove it."
            )
        found |= matches
    return found


def _factory(cfg: Mapping[str, Any], key: str, example: str) -> Any:
    """The entry's `_target_` with its settings bound, waiting for its first argument."""
    entry = cfg.get(key)
    if not isinstance(entry, Mapping) or "_target_" not in entry:
        raise ConfigError(
            f"cfg.{key} is {entry!r:.80}, but must be an entry with a `_target_`, such as "
            f"{{'_target_': {example!r}}}."
        )
    try:
        from hydra.errors import InstantiationException
        from hydra.utils import instantiate
    except ImportError as error:
        raise ImportError("configure_optimizers needs Hydra. Run `pip install optlinear[hydra]`.") from error
    try:
        # OmegaConf's own lists would end up in the optimizer's state, which `torch.load` then refuses.
        return instantiate(entry, _partial_=True, _convert_="all")
    except InstantiationException as error:
        raise ConfigError(f"cfg.{key} cannot be built. {error}") from error
