import copy
import ctypes
import pickle
import pkgutil

import numpy
import peft
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.loss.loss_utils import LOSS_MAPPING

import optlinear
from optlinear.routes import loss
from optlinear.routes.logits import LazyLogits
from tests.support import (
    NF4,
    VOCAB,
    close,
    gpt2_config,
    llama_config,
    load,
    logits,
    perturb,
    plain,
    save_random,
    tokens,
)

SMALL = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "vocab_size": VOCAB}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
CONFIGS = {
    "tied": llama_config(tie_word_embeddings=True),
    "soft-capped": transformers.Gemma2Config(**SMALL, head_dim=8, final_logit_softcapping=1.5),
    "scaled": transformers.CohereConfig(**SMALL, logit_scale=0.3, eos_token_id=2),
    "divided": transformers.GraniteConfig(**SMALL, logits_scaling=4.0),
    "no loss type": gpt2_config(n_inner=40, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
    "biased": transformers.PhiConfig(**SMALL),
}


class LargestLogits(TorchDispatchMode):
    rows = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if type(out) is torch.Tensor and out.dim() > 1 and out.shape[-1] == VOCAB and out._base is None:
            self.rows = max(self.rows, out.numel() // VOCAB * (not func.is_view))
        return out


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(loss, "_MIN_CPU_ROWS", 5)
    monkeypatch.setattr(loss, "_CHUNK_LOGITS", 1)


def pair(config, folder):
    """Our model and stock PEFT's, with the same LoRA and trainable token rows."""
    base = save_random(config, folder / "base")
    ids = list(range(10, 50))
    rows = ids if config.tie_word_embeddings else {"embed_tokens": ids, "lm_head": ids}
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "c_attn"], trainable_token_indices=rows)
    stock = perturb(peft.get_peft_model(plain(base), lora)).train()
    stock.save_pretrained(folder / "adapter")
    model = load(base)
    optlinear.load_adapter(model, folder / "adapter")
    return model.train(), stock


def grads(model):
    return sorted((p.grad for p in model.parameters() if p.requires_grad), key=lambda grad: grad.norm())


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("options", [{}, {"num_items_in_batch": torch.tensor(50)}])
def test_the_chunked_loss_has_the_stock_value_and_gradients(name, options, tmp_path):
    model, stock = pair(CONFIGS[name], tmp_path)
    ids = tokens(2, 20)
    labels = ids.masked_fill(ids % 3 == 0, -100)
    with LargestLogits() as seen:
        ours = model(input_ids=ids, labels=labels, **options)
        ours.loss.backward()
    theirs = stock(input_ids=ids, labels=labels, **options)
    theirs.loss.backward()
    assert seen.rows == 5
    close(ours.loss, theirs.loss)
    close(grads(model), grads(stock))
    close(ours.logits.detach().clone(), theirs.logits.detach())


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone() * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


@pytest.mark.parametrize(
    "use",
    [
        lambda out: out.loss + out.logits.logsumexp(-1).square().mean(),
        lambda out: Doubled.apply(out.logits)[:, -1].square().mean(),
        lambda out: out.logits.float().clone().div_(2).square().mean(),
        lambda out: (out.logits * 1).mul_(3).square().mean(),
    ],
)
@pytest.mark.parametrize("name", ["tied", "soft-capped"])
def test_a_caller_who_reads_the_logits_gets_values_and_gradients(use, name, tmp_path):
    model, stock = pair(CONFIGS[name], tmp_path)
    ours, theirs = (m(input_ids=tokens(), labels=tokens()) for m in (model, stock))
    assert isinstance(ours.logits, LazyLogits)
    for out in (ours, theirs):
        use(out).backward()
    close(grads(model), grads(stock), 1e-4)
    close(torch.from_numpy(ours.logits.detach().numpy()), theirs.logits.detach(), 1e-4)


def test_with_no_labels_left_the_loss_is_stock_torchs(llama):
    model = perturb(load(llama)).train()
    out = model(input_ids=tokens(), labels=torch.full((2, 9), -100))
    out.loss.backward()
    assert out.loss.isnan()
    assert not any(grad.any() for grad in grads(model))


@pytest.mark.parametrize("autocast", [False, True])
def test_in_bf16_it_is_as_near_as_bf16_allows(llama, tmp_path, autocast, either_route):
    exact = perturb(load(llama)).train()
    exact.save_pretrained(tmp_path)
    model = load(llama, dtype=torch.float32 if autocast else torch.bfloat16).train()
    optlinear.load_adapter(model, tmp_path)
    exact(input_ids=tokens(), labels=tokens()).loss.backward()
    with torch.autocast("cpu", enabled=autocast):
        model(input_ids=tokens(), labels=tokens()).loss.backward()
    flat = [torch.cat([p.grad.view(-1) for p in m.parameters() if p.requires_grad]) for m in (model, exact)]
    assert (flat[0] - flat[1]).norm() < 0.05 * flat[1].norm()


class Reversed(torch.autograd.Function):
    """Leaves the values, and turns the gradient round."""

    forward = staticmethod(lambda ctx, x, how: how(x))
    backward = staticmethod(lambda ctx, grad: (-grad, None))


def hooked(model, run):
    out = run()
    out.logits.register_hook(lambda grad: grad * (torch.arange(9)[:, None] > 3))
    return out.loss


def hooked_in_place(model, run):
    out = run()
    out.logits.register_hook(lambda grad: grad.mul_(2).clamp_(max=0.01))
    return out.loss


def detached(model, run):
    out = run()
    return out.loss + model.loss_function(out.logits.detach(), tokens(seed=1), VOCAB)


def scaled_without_gradient(model, run):
    out = run()
    with torch.no_grad():
        sharper = out.logits * 2
    return out.loss * model.loss_function(sharper, tokens(), VOCAB)


def two_losses(model, run):
    out = run()
    return 3 * out.loss + model.loss_function(out.logits / 2, tokens(seed=1), VOCAB)


def through(how):
    def use(model, run):
        model.lm_head.register_forward_hook(lambda module, args, output: Reversed.apply(output, how))
        return run().loss

    return use


def with_backward_hook(model, run):
    model.lm_head.register_full_backward_pre_hook(lambda module, grads: (grads[0] * 3,))
    return run().loss


def penalised_by_own_gradient(model, run):
    out = run()
    (grad,) = torch.autograd.grad(out.loss, out.logits, retain_graph=True)
    return out.loss + (grad * out.logits).sum()


@pytest.mark.parametrize(
    "use",
    [
        *(hooked, hooked_in_place, detached, scaled_without_gradient, two_losses, with_backward_hook),
        *(
            penalised_by_own_gradient,
            through(lambda x: x),
            through(lambda x: x * 2),
            through(torch.Tensor.detach),
        ),
    ],
)
@pytest.mark.parametrize("name", ["tied", "soft-capped", "divided"])
def test_whatever_autograd_is_asked_the_answer_is_stock_torchs(use, name, tmp_path):
    results = []
    for model in pair(CONFIGS[name], tmp_path):
        total = use(model, lambda model=model: model(input_ids=tokens(), labels=tokens()))
        total.backward()
        results.append([total, *grads(model)])
    close(*results, 1e-4)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_retained_gradient_is_the_stock_one(name, tmp_path):
    results = []
    for model in pair(CONFIGS[name], tmp_path):
        out = model(input_ids=tokens(), labels=tokens().masked_fill(tokens() % 3 == 0, -100))
        out.logits.retain_grad()
        out.loss.backward()
        results.append([torch.from_dlpack(out.logits.grad), *grads(model)])
    close(*results)


class ByAddress(torch.autograd.Function):
    """As a Triton kernel does, it reads its input's memory and not its values."""

    @staticmethod
    def forward(ctx, x):
        memory = (ctypes.c_float * x.numel()).from_address(x.data_ptr())
        return torch.tensor(list(memory)).view(x.shape)


def unpickled(tensor):
    return pickle.loads(pickle.dumps(tensor))


def without_gradient(read):
    return torch.no_grad()(lambda x: read(torch.detach(x)))


READS = [
    lambda x: torch.from_dlpack(x.detach()),
    lambda x: torch.tensor(numpy.from_dlpack(x.detach().cpu())),
    lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x.detach())),
    lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x.data)),
    lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x.contiguous())),
    lambda x: x.detach().share_memory_(),
    lambda x: x.share_memory_() + 0,
    lambda x: safetensors.torch.load(safetensors.torch.save({"x": x.detach()}))["x"],
    lambda x: x.unsqueeze_(0)[0],
    lambda x: torch.tensor(x.tolist()),
    lambda x: x.to(memory_format=torch.contiguous_format, copy=True),
    lambda x: copy.deepcopy(x.detach()),
    *map(without_gradient, (torch.from_dlpack, lambda x: torch.tensor(numpy.asarray(x)), copy.deepcopy)),
    *(unpickled, ByAddress.apply),
]


@pytest.mark.parametrize("read", READS)
def test_every_way_to_the_logits_memory_finds_their_values(llama, read):
    model = perturb(load(llama))
    expected = logits(model)
    out = model.train()(input_ids=tokens(), labels=tokens(), output_hidden_states=True)
    out.hidden_states[-1].detach().zero_()
    close(read(out.logits).detach(), expected)
    assert type(out.logits.detach()) is torch.Tensor


def test_a_write_through_a_detached_alias_reaches_the_logits_and_native_code_gets_no_null_pointer(llama):
    out = load(llama).train()(input_ids=tokens(), labels=tokens())
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(out.logits)
    out.logits.detach().fill_(2)
    assert out.logits.eq(2).all() and "2." in repr(out.logits)


@pytest.mark.parametrize("name", ["tied", "soft-capped"])
def test_hooks_and_casts_that_read_nothing_keep_the_saving(name, tmp_path):
    model, stock = pair(CONFIGS[name], tmp_path)
    model.lm_head.register_full_backward_hook(lambda *args: None)
    with LargestLogits() as seen:
        out = model(input_ids=tokens(), labels=tokens())
        out.logits.register_hook(lambda grad: grad)
        assert (out.logits.double().shape, out.logits.requires_grad) == ((2, 9, VOCAB), True)
        out.loss.backward()
    stock(input_ids=tokens(), labels=tokens()).loss.backward()
    assert seen.rows == 5 and out.logits.is_pending
    close(grads(model), grads(stock))


def test_a_clone_stays_lazy_and_has_values_and_gradients_of_its_own(tmp_path):
    model, stock = pair(CONFIGS["soft-capped"], tmp_path)
    found = []
    for one in (model, stock):
        out = one(input_ids=tokens(), labels=tokens())
        clone = out.logits.clone()
        assert one is stock or (clone.is_pending and out.logits.is_pending)
        (out.loss + clone.mul_(2).mean()).backward()
        found.append((clone.detach(), out.logits.detach(), grads(one)))
    close(*found)


def through_state_dict(model):
    model.load_state_dict({"lm_head.weight": model.lm_head.weight * 2}, strict=False)


@pytest.mark.parametrize(
    ("tables", "write"),
    [
        (None, through_state_dict),
        (None, lambda model: model.lm_head.weight[7, 3:].zero_()),
        (None, lambda model: model.model.embed_tokens.weight.data[7].zero_()),
        ("nf4", through_state_dict),
        ("nf4", lambda model: model.resize_token_embeddings(VOCAB + 8)),
    ],
)
def test_logits_are_those_of_their_own_pass_or_refused_once_the_head_has_changed(tied, tables, write):
    model = perturb(load(tied, init={"embedding_format": tables}))
    expected = logits(model)
    read, unread = (model.train()(input_ids=tokens(), labels=tokens()) for _ in range(2))
    read.logits.detach()
    write(model)
    close(read.logits.detach(), expected)
    with pytest.raises(optlinear.StateError, match="changed since this forward pass"):
        unread.logits.detach()


def test_a_later_bias_does_not_reach_the_logits_and_a_later_head_no_gradient(tmp_path):
    model = perturb(load(save_random(CONFIGS["biased"], tmp_path)))
    expected = logits(model)
    out = model.train()(input_ids=tokens(), labels=tokens())
    model.lm_head.bias.add_(1)
    close(out.logits.detach(), expected)
    through_state_dict(model)
    with pytest.raises(optlinear.StateError, match="changed since this forward pass"):
        out.logits.sum().backward()


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


@pytest.mark.parametrize(
    "target",
    [
        "torch.nn.functional.cross_entropy",
        "transformers.loss.loss_utils.fixed_cross_entropy",
        "the table of losses",
        "torch.nn.Linear.forward",
        "torch.nn.functional.linear",
    ],
)
def test_a_later_patch_of_the_loss_or_the_head_takes_effect(target, llama, monkeypatch):
    model, ids = perturb(load(llama, quant=NF4)).train(), tokens()
    whole = model(ids).logits.detach()
    is_head = "inear" in target
    expected = F.cross_entropy(whole[:, :-1].flatten(0, 1) * (1 + is_head), ids[:, 1:].flatten())
    if target == "the table of losses":
        monkeypatch.setitem(LOSS_MAPPING, "ForCausalLM", doubled(LOSS_MAPPING["ForCausalLM"]))
    elif target.endswith(".linear"):
        stock, head = F.linear, model.lm_head.weight
        monkeypatch.setattr(F, "linear", lambda x, w, *more: stock(x, w, *more) * (1 + (w is head)))
    else:
        monkeypatch.setattr(target, doubled(pkgutil.resolve_name(target)))
    close(model(ids, labels=ids).loss, expected * (2 - is_head))
