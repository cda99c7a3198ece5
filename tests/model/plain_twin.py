"""A plain model that does by hand, on dense weights, what an optlinear model does with its adapters."""

import torch

from optlinear.layers.sites import packed_sites


class PlainTwin:
    """It takes only a new parameter's first values from the real model. After that it trains its own.

    Attributes:
        adapters: For each name, the tensors on each weight, by the weight's key.
    """

    def __init__(self, plain, model):
        self.plain, self.adapters, self.active, self.unfrozen = plain.eval(), {}, [], []
        decoded = {site.key: site.frozen_host.stored_weight() for site in packed_sites(model)}
        assert not plain.load_state_dict(decoded, strict=False).unexpected_keys
        plain.requires_grad_(False)

    def follow_new_parameters(self, model):
        """After an adapter or tokens have been added."""
        size = model.get_input_embeddings().num_embeddings
        if size != self.plain.get_input_embeddings().num_embeddings:
            self._grow(model, size)
        for path, module in model.named_modules():
            key = f"{path.replace('.projections', '')}{'' if '.projections' in path else '.weight'}"
            for name, adapter in getattr(module, "adapters", {}).items():
                own = self.adapters.setdefault(name, {})
                if hasattr(adapter, "token_rows"):
                    self._add_rows(own, key, adapter)
                elif key not in own:
                    own[key] = _first_values(adapter)

    def _grow(self, model, size):
        old = self.plain.get_input_embeddings().num_embeddings
        self.plain.resize_token_embeddings(size, mean_resizing=False)
        for key, parameter in self.plain.named_parameters():
            if len(parameter) == size:
                parameter.data[old:] = model.get_parameter(key).data[old:]
            parameter.requires_grad_(key in self.unfrozen)

    def _add_rows(self, own, key, adapter):
        # A tied table has one set of rows, under its first key.
        if key in dict(self.plain.named_parameters()):
            known = own.get(key, {"rows": adapter.token_rows[:0]})["rows"]
            rows = torch.cat([known, adapter.token_rows[len(known) :]])
            own[key] = {"ids": torch.tensor(adapter.ids), "rows": rows.detach().requires_grad_()}

    def unfreeze(self, key):
        self.unfrozen.append(key)
        self.plain.get_parameter(key).requires_grad_(True)

    def __call__(self, **inputs):
        weights = dict(self.plain.named_parameters())
        for name in self.active:
            for key, own in self.adapters[name].items():
                weights[key] = _adapted(weights[key], own)
        return torch.func.functional_call(self.plain, weights, (), inputs)

    def step(self, rate, **inputs):
        held = [
            tensor for name in self.active for own in self.adapters[name].values() for tensor in own.values()
        ]
        trained = [t for t in (*held, *self.plain.parameters()) if torch.is_tensor(t) and t.requires_grad]
        gradients = torch.autograd.grad(
            self(**inputs).loss, trained, allow_unused=True, materialize_grads=True
        )
        for tensor, gradient in zip(trained, gradients, strict=True):
            tensor.data -= rate * gradient


def _first_values(adapter):
    own = {name: value.detach().clone().requires_grad_() for name, value in adapter.named_parameters()}
    if hasattr(adapter, "projection"):
        return own | {"A": adapter.projection.a.float().clone(), "B": adapter.projection.b.float().clone()}
    return own | {"scale": adapter.alpha / adapter.r}


def _adapted(weight, own):
    if "rows" in own:
        return weight.index_copy(0, own["ids"], own["rows"])
    if "A" in own:
        rank, (outputs, inputs) = own["B"].shape[1], weight.shape
        right = own["pvera_lambda_d"][:rank, None] * own["A"][:rank, :inputs]
        return weight + own["pvera_lambda_b"][:, None] * own["B"][:outputs] @ right
    experts = len(weight) if weight.dim() == 3 else 1
    a, b = own["lora_A"].unflatten(0, (experts, -1)), own["lora_B"].unflatten(1, (-1, experts))
    moved = weight + own["scale"] * torch.einsum("ore,eri->eoi", b, a).view_as(weight)
    if "lora_magnitude_vector" in own:
        return moved * (own["lora_magnitude_vector"] / moved.norm(dim=1).detach())[:, None]
    return moved
