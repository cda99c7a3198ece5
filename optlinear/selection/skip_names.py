"""Refusing a name in `skip_modules` that matches nothing."""

from collections.abc import Iterable

from torch import nn

from optlinear.errors import ConfigError
from optlinear.selection.candidates import outline
from optlinear.selection.names import has_segments, near_names


class SkipNames:
    """One list may serve several models, or the parts of one. Each name must match in one of them."""

    def __init__(self, names: Iterable[str]) -> None:
        self._unmatched = list(names)
        self._paths: set[str] = set()

    def note(self, model: nn.Module) -> None:
        if self._unmatched:
            self._paths.update(outline(model))
            self._unmatched = [name for name in self._unmatched if not self._matches(name)]

    def _matches(self, name: str) -> bool:
        return any(has_segments(path, name) for path in self._paths)

    def check(self) -> None:
        """Call this when no more models will come. With none so far there is nothing to refuse."""
        if self._unmatched and self._paths:
            name = self._unmatched[0]
            raise ConfigError(
                f"skip_modules names {name!r}, which matches no module. Correct or remove it. "
                + near_names(name, self._paths)
            )
