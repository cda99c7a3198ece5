"""What lets an adapter on fused experts hold only those that this rank owns."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from optlinear.errors import UnsupportedError
from optlinear.interop.engines import expert_part, full_shape, whole
from optlinear.weight import ranks
from optlinear.weight.expert_shares import ExpertPart, ExpertShare


class WithOwnExperts(nn.Module):
    """The parameters are this rank's part. State dicts have the whole, so they open at any number of ranks.

    Attributes:
        expert_dims: For each parameter, the `ExpertPart.dim` along which it has all experts. A method without
            this cannot be used with `expert_parallel=True`.
        expert_share: Set once the parameters have been cut down.
    """

    expert_dims: ClassVar[Mapping[str, int]] = {}
    expert_share: ExpertShare | None = None

    def keep_own_experts(self, share: ExpertShare | None) -> None:
        """Drop the other ranks' experts, if there is a `share` and that has not been done."""
        if share is None or self.expert_share is not None:
            return
        if dict(self.named_parameters()).keys() != self.expert_dims.keys():
            raise UnsupportedError(
                f"{type(self).__name__} cannot be divided by expert, since its expert_dims do not name "
                "all its parameters. Leave out expert_parallel=True, or take the experts out of the targets."
            )
        self.expert_share = share
        for name, parameter, part in self._parts():
            self._parameters[name] = nn.Parameter(part.own_part(parameter.detach()), parameter.requires_grad)
        self.mark_own_experts()

    def mark_own_experts(self) -> None:
        """A copy of a parameter does not have the original's mark."""
        for _, parameter, part in self._parts():
            part.mark(parameter)

    def watch_own_experts(self) -> None:
        """Call this before each use."""
        for name, parameter, part in self._parts():
            if expert_part(parameter) is None:
                raise UnsupportedError(
                    f"Something has replaced {name} of the experts' adapter. With "
                    "expert_parallel=True use DDP, ZeRO stage 1 or 2, or FSDP2."
                )
            part.watch(parameter)

    def _parts(self) -> Iterator[tuple[str, Tensor, ExpertPart]]:
        if self.expert_share is not None:
            for name, dim in self.expert_dims.items():
                yield name, getattr(self, name), ExpertPart(self.expert_share, dim)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self.mark_own_experts()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.mark_own_experts()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.expert_share is not None and not keep_vars:
            ranks.exchange("With expert_parallel=True, state_dict", None, ranks.SAVE_SECONDS)
            destination.update({prefix + name: whole(parameter) for name, parameter, _ in self._parts()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name, parameter, part in self._parts():
            given = state_dict.get(prefix + name, parameter)
            if given is parameter:
                continue
            if given.shape == full_shape(parameter):
                state_dict[prefix + name] = part.own_part(given)
            else:
                # It might be another rank's part, which torch would take for this one's.
                args[-1].append(
                    f"size mismatch for {prefix}{name}: all experts need {full_shape(parameter)}."
                )
                state_dict[prefix + name] = parameter
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.mark_own_experts()
