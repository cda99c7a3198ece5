"""Expert parallelism against one process on the whole batch. `CASES` are for three ranks."""

import copy
import dataclasses
import json
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import optlinear
from optlinear import ActivationConfig, DistributedError, LoRAConfig, OptlinearError, UnsupportedError
from optlinear.checkpoint import sources
from optlinear.interop.engines import whole
from optlinear.layers.sites import frozen_weights
from optlinear.weight import expert_rounds
from tests.distributed.engine_cases import check_saved_adapter
from tests.distributed.harness import run_cases
from tests.prequantized import save_layout
from tests.support import (
    NF4,
    VOCAB,
    close,
    decoded_twin,
    enable_checkpointing,
    load,
    logits,
    mixtral_config,
    perturb,
    plain,
    save_random,
    tokens,
)

LORA = LoRAConfig(4, 8, target_mods=["experts", "q_proj"])
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": VOCAB}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1, "pad_token_id": 0}
# Neither two, three nor four ranks divide seven experts.
CONFIGS = {
    "seven": lambda: mixtral_config(num_local_experts=7, router_aux_loss_coef=0.5),
    "many": lambda: mixtral_config(num_local_experts=32),
    "gpt-oss": lambda: transformers.GptOssConfig(**SMALL, head_dim=8, num_local_experts=7),
    "llama4": lambda: transformers.Llama4TextConfig(
        **SMALL, head_dim=8, intermediate_size_mlp=32, num_local_experts=7
    ),
    "jetmoe": lambda: transformers.JetMoeConfig(**SMALL, kv_channels=8, num_local_experts=7),
    "shared": lambda: transformers.Qwen2MoeConfig(
        **SMALL, num_experts=7, moe_intermediate_size=32, shared_expert_intermediate_size=32
    ),
}
# Some of these have only two experts.
SHIPPED = ("mxfp4", "fp8_static_block", "ct_int4_experts", "gptq4_ordered_experts")
SHIPPED += ("modelopt_fp8_fused", "modelopt_nvfp4_experts", "modelopt_nvfp4_fused")


def base(folder, name="seven"):
    """Every rank calls this. The first one makes the checkpoint."""
    path = folder / f"experts-{name}"
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    if dist.get_rank() == 0 and not path.exists():
        save_random(CONFIGS[name](), path)
    dist.barrier()
    return path


def divided(path, adapter=LORA, quant=NF4, shards="auto", init=None, **options):
    init = {"expert_parallel": True, "base_weight_sharding": shards} | (init or {})
    return load(path, adapter, quant, init=init, **options)


def pair(path, adapter=LORA, quant=NF4, shards="auto", init=None, **options):
    """A model with divided experts and one of a single process, with the same non-zero adapter."""
    torch.manual_seed(0)
    one = perturb(load(path, adapter, quant, **options))
    model = divided(path, adapter, quant, shards, init, **options)
    model.load_state_dict(one.state_dict())
    return model.train(), one.train()


def batch(length=9, seed=0):
    """The whole batch, and this rank's rows."""
    ids = tokens(2 * dist.get_world_size(), length, seed)
    return ids, ids.chunk(dist.get_world_size())[dist.get_rank()]


def whole_gradients(model):
    """As an engine would average them. Those of the experts are averaged already."""
    found = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and ".projections." in name:
            found[name] = parameter.expert_part.gather(parameter.grad)
        elif parameter.requires_grad:
            dist.all_reduce(total := parameter.grad.clone())
            found[name] = total / dist.get_world_size()
    return found


def check_gradients(model, one, length=9, tolerance=1e-5, **options):
    for each, ids in zip((one, model), batch(length), strict=True):
        each.zero_grad()
        each(input_ids=ids, labels=ids, **options).loss.backward()
    close(
        whole_gradients(model), {n: p.grad for n, p in one.named_parameters() if p.requires_grad}, tolerance
    )


@contextmanager
def exchanges():
    """The bytes that go to other ranks in each exchange of tokens."""
    sent, stock = [], dist.all_to_all_single

    def counted(arrived, rows, received, leaving, group):
        sent.append((len(rows) - leaving[group.rank()]) * rows.shape[1] * rows.itemsize)
        stock(arrived, rows, received, leaving, group=group)

    with patch.object(dist, "all_to_all_single", counted):
        yield sent


def force_routing(model, experts):
    def to_those(router, args, output):
        scores, weights, chosen = output
        return scores, weights, torch.tensor(experts).to(chosen).expand_as(chosen)

    return [layer.mlp.gate.register_forward_hook(to_those) for layer in model.model.layers]


def every_family_gives_the_gradients_of_one_process(folder, output):
    with_biases = LoRAConfig(4, 8, target_mods=["experts"], bias="all")
    for name, adapter in (("seven", LORA), ("gpt-oss", with_biases), ("llama4", LORA), ("shared", LORA)):
        model, one = pair(base(folder, name), adapter)
        for reentrant in (None, False, True):
            if reentrant is not None:
                enable_checkpointing(model, reentrant)
            check_gradients(model, one)
    check_gradients(*pair(base(folder, "jetmoe"), LoRAConfig(4, 8, target_mods=["input_linear", "kv_proj"])))


def a_rank_starts_with_its_share_of_one_process_s_adapter(folder, output):
    path, world = base(folder, "many"), dist.get_world_size()
    models = []
    for make in (
        partial(divided, path),
        partial(load, path, dataclasses.replace(LORA, base_weight_sharding=world), NF4),
    ):
        torch.manual_seed(3)
        models.append(make())
    close(*({n: whole(p) for n, p in model.named_parameters()} for model in models), 0)
    own, every = (sum(p.numel() for n, p in m.named_parameters() if ".projections." in n) for m in models)
    assert own == pytest.approx(every / world, rel=0.1)
    planned, held = optlinear.plan(path, LORA, NF4, world, expert_parallel=True), optlinear.report(models[0])
    if dist.get_rank() == 0:
        assert (planned.base_bytes, planned.adapter_bytes) == (held.base_bytes, held.adapter_bytes)
    assert models[0].num_parameters() == models[1].num_parameters()


def a_rank_reads_only_its_own_experts(folder, output):
    path, touched = base(folder), []
    raw = (path / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    spans = {
        key: entry["data_offsets"] for key, entry in json.loads(raw[8:start]).items() if ".experts." in key
    }

    def noted(stock, file, offsets, out):
        size = out.nbytes // len(offsets)
        touched.extend(
            (key, size) for at in offsets for key, (low, high) in spans.items() if low <= at - start < high
        )
        stock(file, offsets, out)

    with patch.object(sources, "read_runs", partial(noted, sources.read_runs)):
        model = divided(path)
    own = model.model.layers[0].mlp.experts.projections["down_proj"].base.share.own
    by_expert = [sum(size for key, size in touched if f".experts.{number}." in key) for number in range(7)]
    each = sum(high - low for low, high in spans.values()) // 7
    # Ranks compare the first values of each fused tensor, which are the first experts'.
    assert not any(by_expert[number] for number in range(2, 7) if number not in own)
    assert all(by_expert[number] >= each for number in own)


def shipped_layouts_keep_their_experts_packed(folder, output):
    for name in SHIPPED:
        if dist.get_rank() == 0:
            save_layout(name, output / name)
        dist.barrier()
        model, one = (make(output / name, None, None) for make in (divided, load))
        for ours, whole_weight in zip(frozen_weights(model), frozen_weights(one), strict=True):
            assert (ours.share is not None) == (".experts." in ours.name)
            assert ours.format.spec == whole_weight.format.spec
            close(ours.own_packed(), whole_weight.own_packed(ours.own.start, ours.own.stop), 0)
        close(logits(model), logits(one), 2e-2)


def tokens_take_fewer_bytes_than_gathers(folder, output):
    path, ids, moved = base(folder, "many"), tokens(1, 12, dist.get_rank()), []
    world = dist.get_world_size()
    for model in (divided(path), load(path, dataclasses.replace(LORA, base_weight_sharding=world), NF4)):
        gatherer = frozen_weights(model)[0].placement.gatherer
        before = gatherer.bytes_gathered
        with exchanges() as sent:
            model.train()(input_ids=ids, labels=ids).loss.backward()
        moved.append(sum(sent) + (gatherer.bytes_gathered - before) * (world - 1) / world)
        assert len(sent) in (0, 2 * 2 * 2)
    assert moved[0] < 0.15 * moved[1], moved


def a_rank_may_get_no_token_or_all_of_them(folder, output):
    model, one = pair(base(folder))
    for each in (model, one):
        force_routing(each, [0, 1])
    check_gradients(model, one)
    seen = []
    projection = model.model.layers[0].mlp.experts.projections["down_proj"]
    projection.register_forward_pre_hook(lambda module, args: seen.append(len(args[0])))
    with patch.object(expert_rounds, "LEAST_MEAN", 1):
        for reentrant in (None, False, True):
            if reentrant is not None:
                enable_checkpointing(model, reentrant)
            check_gradients(model, one)
    # Each rank sends 36 rows, and all go to the first.
    assert max(seen) <= 72 and (max(seen) > 0) == (dist.get_rank() == 0)


def long_batches_go_in_rounds_of_two_tiles(folder, output):
    model, one = pair(base(folder), init={"activations": ActivationConfig(tile_tokens=2)})
    seen = []
    projection = model.model.layers[0].mlp.experts.projections["down_proj"]
    projection.register_forward_pre_hook(lambda module, args: seen.append(len(args[0])))
    check_gradients(model, one)
    assert max(seen) <= 8


def a_rank_may_have_no_token_to_send(folder, output):
    for dtype in (torch.float32, torch.bfloat16):
        model, one = pair(base(folder, "gpt-oss"), dtype=dtype)
        count = 5 * (dist.get_rank() == 1)
        x = torch.randn(count, 32, dtype=dtype, requires_grad=True)
        # Seven is no expert.
        routing = torch.tensor([[0, 6], [7, 3], [5, 6], [1, 2], [0, 7]])[:count], torch.rand(count, 2)
        ours = model.model.layers[0].mlp.experts(x, *routing)
        (our_gradient,) = torch.autograd.grad(ours.sum(), x)
        assert ours.shape == x.shape
        if count:
            theirs = one.model.layers[0].mlp.experts(x, *routing)
            close((ours, our_gradient), (theirs, *torch.autograd.grad(theirs.sum(), x)), 1e-5)


def recomputation_routes_as_the_first_pass_did(folder, output):
    model, one = pair(base(folder))
    enable_checkpointing(model, False)
    for each, ids in zip((one, model), batch(), strict=True):
        hooks = force_routing(each, [6, 2])
        loss = each(input_ids=ids, labels=ids).loss
        for hook in hooks:
            hook.remove()
        force_routing(each, [0, dist.get_rank() + 1])
        loss.backward()
    close(whole_gradients(model), {n: p.grad for n, p in one.named_parameters() if p.requires_grad})


def the_auxiliary_loss_is_the_whole_batch_s(folder, output):
    model, one = pair(base(folder))
    check_gradients(model, one, output_router_logits=True)
    ids, _ = batch()
    mask = torch.arange(9) < torch.arange(len(ids))[:, None] + 2
    rows = slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)
    ours = model(input_ids=ids[rows], attention_mask=mask[rows], output_router_logits=True)
    close(ours.aux_loss, one(input_ids=ids, attention_mask=mask, output_router_logits=True).aux_loss)


def offloaded_experts_and_autocast_change_nothing(folder, output):
    for folder_for_rows in (None, output):
        adapter = dataclasses.replace(LORA, offload=True, offload_ratio=0.6, offload_dir=folder_for_rows)
        model, one = pair(base(folder), adapter)
        check_gradients(model, one)
    with torch.autocast("cpu", torch.bfloat16):
        close(logits(model), logits(one), 1e-5)


def ranks_generate_to_different_lengths(folder, output):
    rank = dist.get_rank()
    for name in ("seven", "shared"):
        model, one = pair(base(folder, name))
        for beams in (1, 2):
            options = {
                "max_new_tokens": 1 + 3 * ((rank + beams) % 3),
                "eos_token_id": None,
                "num_beams": beams,
            }
            prompt = tokens(1, 3 + rank, rank)
            close(*(each.eval().generate(prompt, **options) for each in (model, one)), 0)
        check_gradients(model.train(), one.train())


def a_failure_on_one_rank_raises_on_all(folder, output):
    model, one = pair(base(folder))
    block, fails = model.model.layers[1], dist.get_rank() == 1

    def fail(*arguments):
        raise MemoryError("no room")

    steps = (lambda: model(input_ids=tokens(), labels=tokens()).loss.backward(), partial(logits, model))
    for place in (model.model.embed_tokens, block.self_attn, block.mlp.experts.act_fn, model.model.norm):
        for step in (*steps, partial(model.generate, tokens(), max_new_tokens=2)):
            hook = place.register_forward_pre_hook(fail) if fails else nullcontext()
            with hook, pytest.raises(MemoryError if fails else DistributedError, match=r"no room|on rank 1"):
                step()
            dist.barrier()
        check_gradients(model.train(), one)


def ranks_that_diverge_raise_on_all(folder, output):
    model, one = pair(base(folder))
    differs = dist.get_rank() == 1
    close(logits(model), logits(one))
    with optlinear.adapters_disabled(model) if differs else nullcontext():
        with pytest.raises(DistributedError, match="same active and merged adapters"):
            logits(model)
        with pytest.raises(DistributedError, match="same active and merged adapters"):
            model.generate(tokens(), max_new_tokens=2)
    skipping = patch.object(model.model.layers[0].mlp, "forward", lambda x: x)
    with skipping if differs else nullcontext(), pytest.raises(DistributedError, match="which layer comes"):
        logits(model)
    with pytest.raises(UnsupportedError, match="other ranks' tokens"):
        model(tokens(), adapter_names=["default", "__base__"])
    check_gradients(model.train(), one.train())


def what_is_saved_is_whole_and_ordinary(folder, output):
    path = base(folder)
    model, one = pair(path)
    model.save_pretrained(output / "adapter")
    one.save_pretrained(output / "expected", is_main_process=dist.get_rank() == 0)
    optlinear.save_base(model, output / "packed")
    optlinear.export(model, output / "exported", target="compressed-tensors", merge=True)
    if dist.get_rank() == 0:
        optlinear.export(one, output / "as one", target="compressed-tensors", merge=True)
    dist.barrier()
    close(*(load_file(output / name / "adapter_model.safetensors") for name in ("adapter", "expected")), 0)
    check_saved_adapter(folder, output / "adapter", one, NF4, path.name)
    close(model.state_dict(), one.state_dict(), 0)
    close(logits(optlinear.merge_and_dequantize_lora(model)), logits(one), 1e-4)
    close(logits(divided(output / "adapter", None, None)), logits(one))
    for packed in (divided(output / "packed", None, None), load(output / "packed", None)):
        optlinear.load_adapter(packed, output / "adapter")
        close(logits(packed), logits(one))
    close(*(logits(load(output / name, None)) for name in ("exported", "as one")), 0)
    with torch.no_grad():
        close(*(each.model.layers[0].mlp.experts.down_proj + 0 for each in (model, one)))
    if dist.get_rank() == 0:
        for alone in (model.state_dict, partial(model.save_pretrained, output / "alone")):
            with (
                patch.dict("os.environ", OPTLINEAR_TIMEOUT="0.2"),
                pytest.raises(DistributedError, match="all ranks"),
            ):
                alone()


def adapters_are_copied_combined_and_merged(folder, output):
    path = base(folder)
    model, one = pair(path, quant=None)
    close(logits(model), logits(optlinear.merge_and_dequantize_lora(one)), 1e-4)
    check_gradients(copy.deepcopy(model).train(), one.train())
    close(logits(optlinear.reference_model(model, keep=["default"])), logits(one))
    close(logits(optlinear.reference_model(model)), logits(plain(path)), 1e-4)
    for each in (model, one):
        each.add_weighted_adapter(["default", "default"], [0.5, 1.0], "sum", "cat")
        each.set_adapter("sum")
    close(logits(model), logits(one))
    optlinear.merge_adapters(model)
    close(logits(model), logits(one), 1e-4)
    close(logits(decoded_twin(model, path)), logits(one), 1e-4)


def calibration_gives_the_base_of_one_process(folder, output):
    sample = {"calibration": tokens(8, 32)}
    model = divided(base(folder), init=sample)
    close(logits(model), logits(load(base(folder), LORA, NF4, init=sample)))


def wrong_settings_are_refused(folder, output):
    with pytest.raises(OptlinearError, match="this model has none"):
        divided(folder / "llama", LoRAConfig(4))
    with pytest.raises(OptlinearError, match="too few"), optlinear.Init(LORA, expert_parallel=True):
        transformers.AutoModelForCausalLM.from_config(mixtral_config(num_local_experts=2))


CASES = {
    case.__name__: case
    for case in (
        every_family_gives_the_gradients_of_one_process,
        a_rank_starts_with_its_share_of_one_process_s_adapter,
        a_rank_reads_only_its_own_experts,
        tokens_take_fewer_bytes_than_gathers,
        a_rank_may_get_no_token_or_all_of_them,
        long_batches_go_in_rounds_of_two_tiles,
        a_rank_may_have_no_token_to_send,
        recomputation_routes_as_the_first_pass_did,
        the_auxiliary_loss_is_the_whole_batch_s,
        offloaded_experts_and_autocast_change_nothing,
        ranks_generate_to_different_lengths,
        a_failure_on_one_rank_raises_on_all,
        ranks_that_diverge_raise_on_all,
        what_is_saved_is_whole_and_ordinary,
        adapters_are_copied_combined_and_merged,
        calibration_gives_the_base_of_one_process,
        wrong_settings_are_refused,
    )
}

if __name__ == "__main__":
    run_cases(CASES)
