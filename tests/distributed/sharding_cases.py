"""Sharding without an engine, on any number of ranks. The answer is always an unsharded model's."""

import copy
import itertools
import multiprocessing
import pickle
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from transformers import AutoModelForCausalLM

import optlinear
from optlinear import DistributedError, Init, LoRAConfig, PVeRAConfig, QuantizationConfig, report
from optlinear.checkpoint.same_base import live_fingerprint
from optlinear.layers.sites import frozen_weights
from optlinear.loading import calibration
from optlinear.weight import buckets
from tests.distributed.harness import run_cases
from tests.support import (
    LORA,
    NF4,
    close,
    decoded_twin,
    enable_checkpointing,
    gpt2_config,
    gradients,
    layers,
    load,
    logits,
    mixtral_config,
    perturb,
    plain,
    tokens,
    trainable,
)

SHARDED = LoRAConfig(4, 8, "auto")


def pair(path, quant=NF4, shards="auto", **fields):
    made = []
    for sharding in (shards, 1):
        torch.manual_seed(0)
        made.append(perturb(load(path, LoRAConfig(4, 8, sharding, **fields), quant)))
    return made


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def decoded(model):
    return [weight.dense() for weight in frozen_weights(model)]


def init_starts_the_process_group(folder, output):
    assert not dist.is_initialized()
    model = load(folder / "llama", None, init={"base_weight_sharding": "auto"})
    assert report(model).shards == dist.get_world_size() > 1
    assert torch.equal(logits(model), logits(plain(folder / "llama")))


def every_divisor_decodes_the_same_bits(folder, output):
    world = dist.get_world_size()
    for shards in (n for n in range(2, world + 1) if world % n == 0):
        for quant in (None, NF4, QuantizationConfig(q_bits=6, group_size=7)):
            model, expected = pair(folder / "llama", quant, shards)
            held = from_all_ranks(report(model).base_bytes)
            assert sum(held) == report(expected).base_bytes * world // shards
            assert max(held) < 1.1 * report(expected).base_bytes / shards
            planned = optlinear.plan(folder / "llama", LoRAConfig(4, 8, shards), quant, world)
            assert planned.base_bytes == held[0]
            close(decoded(model), decoded(expected), 0)
            ids = tokens(2, 5 + dist.get_rank(), dist.get_rank())
            close(gradients(model, ids), gradients(expected, ids), 0)


def tally(model):
    gatherer = frozen_weights(model)[0].placement.gatherer
    return torch.tensor([gatherer.peers.exchanges, gatherer.gathers, gatherer.bytes_gathered])


def cost(model, run):
    """The exchanges, gathers and gathered bytes of `run(model)`."""
    before = tally(model)
    run(model)
    return (tally(model) - before).tolist()


def a_known_step_takes_two_exchanges_and_gathers_each_block_twice(folder, output):
    for reentrant in (None, False, True):
        model, expected = pair(folder / "llama")
        if reentrant is not None:
            enable_checkpointing(model, reentrant)
        weights = frozen_weights(model)
        gradients(model)
        assert cost(model, gradients) == [2, 4, 2 * sum(weight.gather_bytes for weight in weights)]
        assert len(weights[0].placement.buffers.spare) == 2
        close(gradients(model), gradients(expected), 0)
    assert cost(model, logits)[:2] == [2, 2]
    assert cost(model, lambda m: m.generate(tokens(), max_new_tokens=3, min_new_tokens=3))[:2] == [4, 6]


def small_buckets(path, **fields):
    """Each block takes several, as those of a large model do."""
    with patch.object(buckets, "BUCKET_BYTES", 2500):
        return pair(path, **fields)


def larger_blocks_take_more_buckets_and_no_more_bytes(folder, output):
    model, expected = small_buckets(folder / "llama", offload=True, offload_ratio=0.5)
    enable_checkpointing(model, False)
    gradients(model)
    exchanges, gathers, nbytes = cost(model, gradients)
    assert (exchanges, nbytes) == (2, 2 * sum(weight.gather_bytes for weight in frozen_weights(model)))
    assert gathers > 8 and nbytes <= 2500 * gathers
    close(gradients(model), gradients(expected), 0)


def skip(block):
    return patch.object(block, "forward", lambda hidden, *args, **kwargs: hidden)


def detours(model):
    """Ways to leave the known order: each of them as a context."""
    first, last = model.model.layers
    twice = lambda x: type(last.mlp).forward(last.mlp, first.mlp(x))  # noqa: E731
    return [
        skip(first),
        skip(last),
        patch.object(last.mlp, "forward", twice),
        patch.object(last.self_attn.o_proj, "forward", last.self_attn.q_proj.forward),
    ]


def a_rank_that_leaves_the_known_order_is_an_error_on_all(folder, output):
    for make, run in itertools.product((pair, small_buckets), (logits, gradients)):
        model, expected = make(folder / "llama")
        for detour in detours(model):
            gradients(model)
            with (
                detour if dist.get_rank() == 1 else nullcontext(),
                pytest.raises(DistributedError, match=r"rank 0 (wants|has fin).*rank 1 (wants|has fin)"),
            ):
                run(model)
        close(gradients(model), gradients(expected), 0)


def ranks_may_leave_the_known_order_together(folder, output):
    model, expected = small_buckets(folder / "llama")
    for own, same in zip(detours(model), detours(expected), strict=True):
        logits(model)
        with own, same:
            close(logits(model), logits(expected), 0)


def a_pass_that_fails_leaves_the_ranks_in_step(folder, output):
    model, expected = small_buckets(folder / "llama")
    fail = partial(patch.object, model.model.layers[0].mlp, "forward")
    for error in (MemoryError, KeyboardInterrupt):
        gradients(model)
        with fail(side_effect=error), pytest.raises(error):
            gradients(model)
        close(gradients(model), gradients(expected), 0)
    with (
        model.model.layers[1].mlp.register_full_backward_hook(lambda *_: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        gradients(model)
    close(gradients(model), gradients(expected), 0)
    with fail(side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        gradients(model)
    gradients(other := pair(folder / "llama")[0])
    assert cost(other, gradients)[:2] == [2, 4]
    # One rank runs out of memory, and goes on to its next batch.
    if dist.get_rank() == 1:
        with fail(side_effect=MemoryError), pytest.raises(MemoryError):
            gradients(model)
    with pytest.raises(DistributedError, match="disagree"):
        gradients(model)
    close(gradients(model), gradients(expected), 0)


def a_weight_that_changes_in_a_pass_is_not_mixed(folder, output):
    model, expected = pair(folder / "llama", None)
    key, values = "model.layers.1.mlp.up_proj.weight", torch.full((70, 40), 0.1)
    logits(model)
    change = lambda *_: model.load_state_dict({key: values}, strict=False) and None  # noqa: E731
    with model.model.layers[0].register_forward_hook(change):
        changed = logits(model)
    expected.load_state_dict({key: values}, strict=False)
    close(changed, logits(expected), 0)
    values *= 2
    with (
        model.model.layers[0].register_forward_hook(change) if dist.get_rank() == 1 else nullcontext(),
        pytest.raises(DistributedError, match="disagree"),
    ):
        logits(model)


def ranks_seeded_apart_get_rank_zeros_model(folder, output):
    def build(kind, sharding, seed, local=False):
        torch.manual_seed(seed)
        with Init(LoRAConfig(4, 8, sharding), NF4, local=local):
            if kind == "by hand":
                return optlinear.init_lora(nn.Sequential(nn.Linear(9, 7), nn.Linear(7, 2)))
            return AutoModelForCausalLM.from_config(kind)

    for kind in ("by hand", gpt2_config(), mixtral_config()):
        expected = build(kind, 1, 0, local=True)
        for sharding in (1, "auto"):
            model = build(kind, sharding, dist.get_rank())
            close(decoded(model), decoded(expected), 0)
            close(model.state_dict(), expected.state_dict(), 0)
    torch.manual_seed(dist.get_rank())
    model = load(folder / "llama", SHARDED)
    optlinear.add_adapter(model, LORA, "second")
    close(model.state_dict(), from_all_ranks(model.state_dict())[0], 0)
    layer = optlinear.OptimizedLinear(9, 2, True, SHARDED, NF4)
    x = torch.ones(9, dtype=torch.bfloat16)
    assert torch.equal(layer(x), from_all_ranks(layer(x).detach())[0])


def ranks_route_to_different_experts(folder, output):
    model, expected = pair(folder / "mixtral", target_mods=["experts"])
    assert sum("experts" in name for name in report(model).quantized) == 4
    ids = tokens(1, 2, dist.get_rank())
    close(gradients(model, ids), gradients(expected, ids), 0)


def a_saved_base_opens_at_any_world_size(folder, output):
    model, expected = pair(folder / "mixtral", offload=True, offload_ratio=0.5, offload_dir=output / "spill")
    optlinear.save_base(model, output / "sharded")
    if dist.get_rank() == 0:
        optlinear.save_base(expected, output / "whole")
        optlinear.save_adapter(model, output / "adapter")
    dist.barrier()
    for reopened in (
        load(output / "sharded"),
        load(output / "whole", SHARDED),
        load(output / "sharded", SHARDED),
    ):
        close(decoded(reopened), decoded(expected), 0)
        optlinear.load_adapter(reopened, output / "adapter")
        assert torch.equal(logits(reopened), logits(expected))


def fsdp2_saves_and_loads_every_element_of_uneven_shards(folder, output):
    from tests.distributed.engine_cases import FSDP2, adapter_state

    model, expected = pair(folder / "llama")
    FSDP2(model)
    model.save_pretrained(output)
    other = FSDP2(load(folder / "llama", SHARDED, NF4)).model
    for loaded in (other, load(folder / "llama", LORA, NF4)):
        optlinear.load_adapter(loaded, output)
        close(adapter_state(loaded), trainable(expected), 0)


def a_bitsandbytes_checkpoint_shards(folder, output):
    from tests.prequantized import save_bitsandbytes

    weights = save_bitsandbytes(folder / "llama", output, "nf4", True)
    dist.barrier()
    for name, layer in layers(load(output, SHARDED)).items():
        assert torch.equal(layer.full_weight(), weights[name])


def merging_and_stock_peft_work_on_shards(folder, output):
    import peft

    model, expected = pair(folder / "llama", None)
    optlinear.merge_adapters(model, safe_merge=True)
    close(logits(model), logits(expected), 1e-4)
    optlinear.unmerge_adapters(model)
    close(decoded(model), decoded(expected), 0)
    close(logits(optlinear.merge_and_dequantize_lora(model)), logits(expected), 1e-4)
    results = []
    for sharding in ("auto", 1):
        base = load(folder / "llama", None, NF4, init={"base_weight_sharding": sharding})
        torch.manual_seed(0)
        results.append(gradients(perturb(peft.get_peft_model(base, peft.LoraConfig(use_dora=True)))))
    close(*results)
    with pytest.raises(optlinear.StateError, match="save_base"):
        pickle.dumps(model)


def dora_equals_pefts_and_gathers_no_more_than_lora(folder, output):
    import peft

    model, expected = pair(folder / "llama", use_dora=True)
    close(trainable(model), trainable(expected))
    optlinear.save_adapter(model, saved := output / str(dist.get_rank()))
    stock = peft.PeftModel.from_pretrained(decoded_twin(expected, folder / "llama"), saved, is_trainable=True)
    ids = tokens(2, 5 + dist.get_rank(), dist.get_rank())
    close(list(gradients(model, ids).values()), list(gradients(stock, ids).values()), 1e-4)
    close(logits(optlinear.merge_and_dequantize_lora(model)), logits(stock), 1e-4)
    moved = []
    for dora in (False, True):
        model = pair(folder / "llama", None, use_dora=dora, lora_dropout=0.1)[0]
        moved.append(cost(model, gradients)[2])
    assert moved[0] == moved[1]
    unmerged = logits(model)
    optlinear.merge_adapters(model)
    close(logits(model), unmerged, 1e-4)


def loftq_finds_the_same_start(folder, output):
    model, expected = (load(folder / "llama", LoRAConfig(4, 8, n, init="loftq"), NF4) for n in ("auto", 1))
    close(logits(model), logits(expected), 1e-3)
    close(trainable(model), from_all_ranks(trainable(model))[0], 0)


def calibration_gives_every_rank_the_bytes_of_one_process(folder, output):
    sample = {"calibration": tokens(8, 32)}
    for name, shards, init in (
        ("llama", "auto", "residual"),
        ("llama", 1, "residual"),
        ("mixtral", "auto", "zero"),
    ):
        # With one token, some experts stay idle.
        own = sample if name == "llama" else {"calibration": torch.full((4, 32), 7)}
        torch.manual_seed(0)
        model = load(
            folder / name, LoRAConfig(4, 8, shards, init=init), NF4, init=own | {"embedding_format": "dense"}
        )
        torch.manual_seed(0)
        expected = load(
            folder / name,
            LoRAConfig(4, 8, init=init),
            NF4,
            init=own | {"local": True, "embedding_format": "dense"},
        )
        close(decoded(model), decoded(expected), 0)
        close(trainable(model), trainable(expected), 0)
        assert report(model).uncalibrated == report(expected).uncalibrated
    optlinear.save_base(model, output)
    assert report(load(output)).base_digest == report(expected).base_digest is not None
    with pytest.raises(DistributedError, match="the calibration sample"):
        load(folder / "llama", LORA, NF4, init={"calibration": tokens(8, 32, dist.get_rank())})


def calibration_agrees_where_ranks_compute_differently(folder, output):
    def blurred(parts, stock=calibration.damped):
        return ((span, block + torch.eye(len(span)) * dist.get_rank()) for span, block in stock(parts))

    with patch.object(calibration, "damped", blurred):
        model = load(
            folder / "llama", LoRAConfig(4, 8, init="residual"), NF4, init={"calibration": tokens(8, 32)}
        )
    for own in (decoded(model), trainable(model)):
        close(own, from_all_ranks(own)[0], 0)
    failure = MemoryError if dist.get_rank() == 1 else DistributedError
    with (
        patch.object(calibration, "damped", side_effect=MemoryError)
        if dist.get_rank() == 1
        else nullcontext(),
        pytest.raises(failure),
    ):
        load(folder / "llama", SHARDED, NF4, init={"calibration": tokens(8, 32)})


def pvera_noise_differs_between_ranks_and_layers(folder, output):
    model = load(folder / "llama", PVeRAConfig(r=4, base_weight_sharding="auto"), NF4).train()
    torch.manual_seed(0)
    own = [
        layer.adapters["default"]._noise(torch.ones(1, layer.in_features)) for layer in layers(model).values()
    ]
    drawn = torch.cat([noise for rank in from_all_ranks(own) for noise in rank])
    assert drawn.unique().numel() == drawn.numel()


def a_load_that_fails_on_one_rank_raises_on_all(folder, output):
    if dist.get_rank() == 1:
        output.mkdir()
        shutil.copy(folder / "llama/config.json", output)
        with pytest.raises(OSError, match=r"model\.safetensors"):
            load(output, SHARDED)
    else:
        with pytest.raises(DistributedError, match=r"rank 1: OSError.*model\.safetensors"):
            load(folder / "llama", SHARDED)
    assert torch.equal(logits(load(folder / "llama", SHARDED)), logits(plain(folder / "llama")))


def ranks_that_disagree_get_an_error(folder, output):
    odd = dist.get_rank() == 1
    with pytest.raises(DistributedError, match="lora_r"):
        load(folder / "llama", LoRAConfig(4 + odd, 8, "auto"))
    with pytest.raises(DistributedError, match="layers and formats"):
        load(folder / ("mixtral" if odd else "llama"), SHARDED)
    model, expected = pair(folder / "llama")
    gradients(model)
    attention = model.model.layers[0].self_attn
    for other in (attention.o_proj, attention.k_proj):
        with pytest.raises(DistributedError, match=r"rank 0 wants \S+q_proj.*rank 1 wants \S+[ok]_proj"):
            (other if odd else attention.q_proj)(torch.ones(40))
    close(gradients(model), gradients(expected), 0)


def ranks_with_different_checkpoints_get_an_error(folder, output):
    own = plain(folder / "llama")
    own.save_pretrained(output / "copy")
    own.model.layers[1].mlp.up_proj.weight.data *= 1.01
    own.save_pretrained(output / "changed")
    dist.barrier()
    changed = output / ("changed" if dist.get_rank() == 2 else "copy")
    refused = partial(pytest.raises, DistributedError, match=r"0 and 2 .* model.layers.1.mlp.up_proj.weight")
    with refused():
        load(changed, SHARDED)
    unsharded = load(changed)
    with refused():
        nn.parallel.DistributedDataParallel(unsharded)
    nn.parallel.DistributedDataParallel(
        load(output / "copy" if dist.get_rank() else folder / "llama", SHARDED)
    )


def the_fingerprint_is_that_of_one_process(folder, output):
    for name in ("llama", "mixtral"):
        sharded, one = pair(folder / name, NF4)
        assert live_fingerprint(sharded).entries() == live_fingerprint(one).entries()


def weights_that_ranks_changed_apart_are_an_error(folder, output):
    model, expected = pair(folder / "llama", None)
    odd, key = dist.get_rank() == 1, "model.layers.0.mlp.up_proj.weight"
    refused = partial(pytest.raises, DistributedError, match="not changed alike")
    if odd:
        optlinear.merge_adapters(model)
    with refused():
        logits(model)
    optlinear.unmerge_adapters(model)
    close(logits(model), logits(expected), 0)
    optlinear.merge_adapters(perturb(model, seed=int(odd)))
    with refused():
        logits(model)
    model = pair(folder / "llama", None)[0]
    model.load_state_dict({key: torch.full((70, 40), 0.1 * odd)}, strict=False)
    for use in (logits, partial(optlinear.save_base, path=output)):
        with refused():
            use(model)
    for one in (model, expected):
        one.load_state_dict({key: torch.full((70, 40), 0.1)}, strict=False)
    close(logits(model), logits(expected), 0)


def a_second_thread_or_a_fork_is_refused(folder, output):
    model, expected = pair(folder / "llama")
    base = frozen_weights(model)[0]
    with ThreadPoolExecutor(1) as pool:
        close(pool.submit(logits, model).result(), logits(expected), 0)
        second = base.use(lambda packed: (pool.submit(base.dense), time.sleep(0.5))[0])
        with pytest.raises(DistributedError, match="Two threads"):
            second.result()

    def in_child():
        with pytest.raises(DistributedError, match="forked process"):
            base.dense()

    (child := multiprocessing.get_context("fork").Process(target=in_child)).start()
    child.join(30)
    assert child.exitcode == 0


def generate_takes_uneven_lengths_with_any_cache(folder, output):
    model, expected = (one.eval() for one in pair(folder / "llama"))
    rank = dist.get_rank()
    prompt = tokens(1 + rank % 2, 7 - rank, rank)
    for cache in ("dynamic", "static"):
        for more in ({}, {"num_beams": 2}, {"eos_token_id": list(range(40))}):
            options = {"max_new_tokens": 2 + 3 * rank, "cache_implementation": cache} | more
            assert torch.equal(model.generate(prompt, **options), expected.generate(prompt, **options))
    options = {"max_new_tokens": 2 + 3 * rank, "return_dict_in_generate": True, "synced_gpus": False}
    caches = [one.generate(prompt, **options).past_key_values for one in (model, expected)]
    assert caches[0].get_seq_length() == caches[1].get_seq_length()
    options = {"max_new_tokens": 2 + 3 * rank, "assistant_model": copy.deepcopy(model)}
    assert torch.equal(
        model.generate(prompt[:1], **options), expected.generate(prompt[:1], max_new_tokens=2 + 3 * rank)
    )


def a_save_that_needs_all_ranks_says_so(folder, output):
    model = load(folder / "llama", SHARDED)
    if dist.get_rank() == 0:
        with (
            patch.dict("os.environ", OPTLINEAR_TIMEOUT="0.5"),
            pytest.raises(DistributedError, match="save_base must be called on all"),
        ):
            optlinear.save_base(model, output)
    dist.barrier()
    optlinear.save_base(model, output)
    assert torch.equal(logits(load(output)), logits(model))


def a_restarted_job_reads_nothing_that_an_earlier_attempt_left(folder, output):
    """Each attempt is a new process group on the launcher's store, as after a restart."""

    def start_by_hand():
        # Connecting lazily, as NCCL does, keeps gloo from tripping over its own old addresses.
        with patch.dict("os.environ", TORCH_GLOO_LAZY_INIT="1"):
            dist.init_process_group("gloo")

    expected, rank = logits(plain(folder / "llama")), dist.get_rank()
    if rank == 0:
        output.mkdir()
        shutil.copy(folder / "llama/config.json", output)
    dist.barrier()
    for start in (start_by_hand, lambda: None):
        for is_broken in (True, False):
            dist.destroy_process_group()
            # A rank that comes late leaves the others time to read what is stale.
            time.sleep(0.1 * (rank == is_broken))
            start()
            with pytest.raises((OSError, DistributedError)) if is_broken else nullcontext():
                close(
                    logits(load(output if is_broken and rank == 0 else folder / "llama", SHARDED)), expected
                )


def ranks_mix_their_own_adapters_and_combine_them_alike(folder, output):
    model, expected = (one.eval() for one in pair(folder / "llama"))
    for one in (model, expected):
        torch.manual_seed(0)
        optlinear.add_adapter(one, LoRAConfig(4, init="random"), "other")
    names = (["other", "default"], ["__base__", "other"], ["other", "other"])[dist.get_rank() % 3]
    with torch.no_grad():
        close(*(one(tokens(), adapter_names=names).logits for one in (model, expected)))
    options = {"adapter_names": names, "num_beams": 2, "max_new_tokens": 1 + dist.get_rank()}
    assert torch.equal(model.generate(tokens(), **options), expected.generate(tokens(), **options))
    torch.manual_seed(dist.get_rank())
    model.add_weighted_adapter(["default", "other"], [1, 1], "both", "dare_linear", density=0.5)
    values = from_all_ranks(model.get_adapter_state_dict("both"))
    close(values[0], values[-1], 0)


CASES = {
    case.__name__: case
    for case in (
        init_starts_the_process_group,
        every_divisor_decodes_the_same_bits,
        a_known_step_takes_two_exchanges_and_gathers_each_block_twice,
        larger_blocks_take_more_buckets_and_no_more_bytes,
        a_rank_that_leaves_the_known_order_is_an_error_on_all,
        ranks_may_leave_the_known_order_together,
        a_pass_that_fails_leaves_the_ranks_in_step,
        a_weight_that_changes_in_a_pass_is_not_mixed,
        ranks_seeded_apart_get_rank_zeros_model,
        ranks_route_to_different_experts,
        a_saved_base_opens_at_any_world_size,
        fsdp2_saves_and_loads_every_element_of_uneven_shards,
        a_bitsandbytes_checkpoint_shards,
        merging_and_stock_peft_work_on_shards,
        dora_equals_pefts_and_gathers_no_more_than_lora,
        loftq_finds_the_same_start,
        calibration_gives_every_rank_the_bytes_of_one_process,
        calibration_agrees_where_ranks_compute_differently,
        pvera_noise_differs_between_ranks_and_layers,
        a_load_that_fails_on_one_rank_raises_on_all,
        ranks_that_disagree_get_an_error,
        ranks_with_different_checkpoints_get_an_error,
        the_fingerprint_is_that_of_one_process,
        weights_that_ranks_changed_apart_are_an_error,
        a_second_thread_or_a_fork_is_refused,
        a_save_that_needs_all_ranks_says_so,
        generate_takes_uneven_lengths_with_any_cache,
        ranks_mix_their_own_adapters_and_combine_them_alike,
        a_restarted_job_reads_nothing_that_an_earlier_attempt_left,
    )
}

if __name__ == "__main__":
    run_cases(CASES)
