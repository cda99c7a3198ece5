"""`OptimizedLinear`: a frozen weight plus adapters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from optlinear.adapters.method import Target, method_for
from optlinear.config import Settings
from optlinear.errors import ConfigError, StateError
from optlinear.foreign import make_settings
from optlinear.layers.bypass import showing_base, shows_base
from optlinear.layers.frozen_host import FrozenHost, draw_seed, from_first_rank
from optlinear.layers.host import extended_class
from optlinear.layers.overlays import adapt_parameter
from optlinear.layers.parameters import OwnBias, active_host, wants_registered
from optlinear.layers.pending import ReplayedParameters
from optlinear.weight import ranks
from optlinear.weight.devices import default_device
from optlinear.weight.frozen import FrozenWeight
from optlinear.weight.matmul import check_input, linear
from optlinear.weight.placement import Placement, start_ranks
from optlinear.weight.view import WeightView, refuse_write


class OptimizedLinear(FrozenHost, nn.Linear):
    """A linear layer whose weight is frozen, and may be quantized, sharded and offloaded.

    It computes `x @ W.T + bias + adapters(x)`, and is an `nn.Linear`. `Init` turns a model's linear layers
    into this class, and you can also build one directly. With neither config it is an ordinary trainable
    layer, as in `deepspeed.linear`.

    The packed base is not a parameter, so `parameters()` and `state_dict()` leave it out. `load_state_dict`
    accepts dense weights at any time. Casting the layer changes the dtype that the base is decoded to, and
    never its bytes. Second and forward-mode derivatives, `torch.func`'s transforms and `nn.DataParallel`
    raise an error.

    Args:
        input_dim: The number of inputs.
        output_dim: The number of outputs.
        bias: Whether the layer has a bias.
        lora_config: An adapter's config. With `delay_lora_init` the layer waits for `init_lora`.
        quantization_config: The format of the weight.
        device: By default this process's GPU, or the CPU if there is none.
        dtype: The dtype that the weight is decoded to.
        linear_cls: A subclass of `nn.Linear` whose initialisation and `forward` the layer keeps.

    Attributes:
        weight: A read-only view with the weight's shape and dtype. Writing to it raises. Its values
            include the active adapters, and pass gradients on to them. `full_weight()` gives the base alone.
        adapters: The adapters by name. Their parameters are fp32.
        waiting: The settings that `init_lora` will apply, or None once the layer is ready.

    Raises:
        ConfigError: A config or `linear_cls` is wrong.

    Examples:
        >>> layer = optlinear.OptimizedLinear(64, 32, lora_config=optlinear.LoRAConfig(4), device="cpu")
        >>> layer(torch.ones(5, 64, dtype=torch.bfloat16)).shape
        torch.Size([5, 32])
    """

    waiting: Settings | None = None
    # While it waits, the `Init` block that it was built in. Copies and pickles leave that out.
    born_in: object = None
    has_own_forward = False

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        bias: bool = False,
        lora_config: object = None,
        quantization_config: object = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype = torch.bfloat16,
        linear_cls: type[nn.Linear] = nn.Linear,
    ) -> None:
        if not (isinstance(linear_cls, type) and issubclass(linear_cls, nn.Linear)):
            raise ConfigError(f"linear_cls={linear_cls!r}, but it must be nn.Linear or a subclass of it.")
        settings = make_settings(lora_config, quantization_config, device=device)
        if linear_cls is not nn.Linear:
            self._extend(linear_cls)
        linear_cls.__init__(
            self, input_dim, output_dim, bias=bias, device=settings.device or default_device(), dtype=dtype
        )
        self.start_hosting()
        if settings.freezes:
            self.waiting = settings
            if settings.adapter is None or not settings.adapter.delay_lora_init:
                self.init_lora()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("born_in", None)
        return state

    def _extend(self, original: type) -> None:
        self.__class__ = extended_class(OptimizedLinear, original)
        self.has_own_forward = original.forward is not nn.Linear.forward  # type: ignore[attr-defined]

    @classmethod
    def adopt(cls, module: Any) -> "OptimizedLinear":
        """Turn a linear layer or a `Conv1D` into this class in place, keeping references and hooks."""
        if isinstance(module, OptimizedLinear):
            return module
        original = type(module)
        if original is not nn.Linear and isinstance(module, nn.Linear):
            cls._extend(module, original)  # type: ignore[arg-type]
        else:
            if original is not nn.Linear:
                module.in_features, module.out_features = module.weight.shape
            module.__class__ = cls
            module.original_class = original
        module.start_hosting()
        return module

    def wait(self, block: object, settings: Settings, rng_state: Tensor) -> None:
        """Wait for `init_lora`. `rng_state` is the CPU generator's state before the weight was drawn."""
        self.born_in, self.waiting = block, settings
        if self.weight.device.type == "cpu":
            self._parameters = ReplayedParameters(self._parameters, rng_state)

    def hold(self, base: FrozenWeight, stored_shape: Sequence[int], transposed: bool) -> None:
        self._parameters = {"bias": dict.get(self._parameters, "bias")}
        self.waiting = None
        vars(self).pop("born_in", None)
        super().hold(base, stored_shape, transposed)

    def release(self, weight: nn.Parameter) -> None:
        """Become the plain module again, with `weight` in that module's layout."""
        original = self.original_class or nn.Linear
        self._parameters = {"weight": weight, "bias": dict.get(self._parameters, "bias")}
        own = ("base", "waiting", "born_in", "stored_shape", "transposed", "has_own_forward")
        for name in (*own, "original_class"):
            vars(self).pop(name, None)
        self.stop_hosting(original)

    def init_lora(self) -> None:
        """Freeze and pack this one layer, and give it its adapter. A second call changes nothing."""
        settings = self.waiting
        if settings is None:
            return
        if settings.calibration is not None:
            raise StateError("Calibration needs the whole model. Call optlinear.init_lora(model) instead.")
        dense = self.weight
        device = settings.device or dense.device
        start_ranks(settings, device)
        facts = settings.facts() | {"shape": repr(tuple(dense.shape))}
        with ranks.together("OptimizedLinear", facts, draw_seed()) as task, torch.no_grad():
            placement = Placement.create(settings, device)
            shape, fmt = (self.out_features, self.in_features), settings.format_for(dense.dtype)
            base = FrozenWeight("OptimizedLinear.weight", shape, fmt, dense.dtype, device, placement)
            rows = from_first_rank(dense, device)
            base.fill(lambda start, stop: rows[start:stop])
            adapter = None
            config = settings.adapter
            if config is not None:
                method, seed = method_for(config), None if device.type == "meta" else task.seed
                start = None if seed is None else method.study(config, "", base, lambda a, b: rows[a:b])
                (adapter,) = method.create(config, [Target("", (1, *shape), base, seed, start)])
            if self.bias is not None:
                self.register_parameter(
                    "bias", nn.Parameter(from_first_rank(self.bias, device).to(device), False)
                )
        self.hold(base, shape, False)
        if adapter is not None:
            self.adapters["default"] = adapter.to(device).train(self.training)
            self.select(["default"])
            if self.bias is not None and settings.adapter.bias != "none":  # type: ignore[union-attr]
                adapt_parameter(self, "bias", "default", OwnBias(self.bias))
                self.added_children()["adapted_bias"].select(["default"])

    def forward(self, input: Tensor) -> Tensor:
        base = self.base
        if base is None:
            return self._unpacked_forward(input)
        adapters, bias = self.active_adapters(), self.bias
        if self.has_own_forward:
            with showing_base(self):
                y = self.original_class.forward(self, input)
        elif adapters and adapters[0].fuses_base:
            check_input(input, base)
            y = adapters.pop(0)(input, base, bias, None)
        else:
            y = linear(input, base, bias, not self.training)
        for adapter in adapters:
            y = adapter(input, base, bias, y)
        return y

    def _unpacked_forward(self, x: Tensor) -> Tensor:
        if self.waiting is not None:
            raise StateError(
                f"This {self.in_features} -> {self.out_features} layer is not ready: it was built inside "
                "Init, or with delay_lora_init=True. Call optlinear.init_lora(model) before running it."
            )
        return (self.original_class or nn.Linear).forward(self, x)

    @property
    def weight(self) -> Any:  # type: ignore[override]
        if self.base is not None:
            return WeightView.of(self.base) if self.has_own_forward and shows_base(self) else self.view()
        if "weight" not in self._parameters:
            raise AttributeError("weight")
        return self._parameters["weight"]

    @property
    def bias(self) -> Any:  # type: ignore[override]
        if "bias" not in self._parameters:
            raise AttributeError("bias")
        bias, host = self._parameters["bias"], active_host(self, "bias")
        return bias if host is None or bias is None or wants_registered() else host.value(bias)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight" or self.base is None:
            super().__setattr__(name, value)
        # PEFT hands a layer its own weight back when it unloads an adapter.
        elif not (isinstance(value, WeightView) and value.base is self.base and value.flipped is False):
            refuse_write(self.base.name)

    def full_weight(self) -> Tensor:
        """Return a dense copy of the base, `[out, in]`, without adapters.

        With a sharded base every rank must call this.
        """
        return self.weight.detach().clone() if self.base is None else self.base.dense()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if self.base is not None and prefix + "weight" in state_dict:
            self.load_dense(prefix + "weight", state_dict.pop(prefix + "weight"), errors=args[-1])
            self.excuse_absent_adapters(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        held = "" if self.base is None else f", format={self.base.format.name}"
        return super().extra_repr() + held
