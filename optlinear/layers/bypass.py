"""Warning when a model computes with a layer's `.weight`, which leaves that layer's adapters out."""

import warnings

from torch import nn


class Watch:
    """Tracks whether a model is running.

    Reading a weight at any other time is harmless, and gives no warning.
    """

    def __init__(self) -> None:
        self.depth = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Watch, ()

    def enter(self, module: nn.Module, args: object) -> None:
        self.depth += 1

    def leave(self, module: nn.Module, args: object, output: object) -> None:
        # This also runs when an earlier hook has raised, and `enter` was never reached.
        self.depth = max(0, self.depth - 1)


def warn_of_bypass(name: str, watch: Watch | None, in_product: bool) -> None:
    """For a read of the weight `name`, which has an active adapter. Without a watch every read counts."""
    if in_product or watch is None or watch.depth:
        warnings.warn(
            f"{name} is read directly, which leaves that layer's adapter out. Call the layer, or do not "
            "target it. To look at the base alone, use the layer's full_weight().",
            stacklevel=2,
        )
