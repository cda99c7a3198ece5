"""What TRL would send to vLLM. Its own code makes the stream; no vLLM is started, and no socket opened."""

import weakref
from types import SimpleNamespace

import accelerate
import peft
import pytest
import transformers
from trl.generation import vllm_generation
from trl.generation.vllm_generation import VLLMGeneration
from trl.trainer import async_grpo_trainer

import optlinear
from optlinear import LoRAConfig, PVeRAConfig, UnsupportedError
from tests.patches.twins import peft_twin, vllm_stream, without_vllm
from tests.support import LORA, NF4, close, load, logits, perturb, plain, word_tokenizer


def served(path, weights):
    """The plain model with these weights, which must be all of its own."""
    model = plain(path)
    assert weights.keys() == dict(model.named_parameters()).keys()
    model.load_state_dict(weights, strict=False)
    return model


@pytest.mark.parametrize(
    ("base", "config"),
    [
        ("llama", LoRAConfig(4, 8, use_dora=True, bias="all", modules_to_save=["lm_head"])),
        ("llama", PVeRAConfig(r=4)),
        ("gpt2", LoRAConfig(4, 8, trainable_token_indices=[5, 7])),
        ("mixtral", LORA),
        ("tied", LoRAConfig(4, 8, target_modules=["embed_tokens", "q_proj"], ensure_weight_tying=True)),
    ],
    indirect=["base"],
)
def test_the_stream_gives_a_plain_model_the_policys_logits(base, config):
    model = perturb(load(base, config, NF4))
    close(logits(served(base, dict(vllm_stream(model)))), logits(model), 1e-4)


def test_the_stream_is_trls_own_for_peft_on_the_decoded_weights(llama):
    model = perturb(load(llama, quant=NF4))
    optlinear.add_adapter(model, LoRAConfig(2, init="random"), "inactive")
    expected = dict(vllm_stream(peft_twin(model)))
    for one in (model, optlinear.as_peft(model)):
        close(dict(vllm_stream(one)), expected)
    assert [name for name, _ in vllm_stream(model)] == list(expected)


def test_one_decoded_weight_exists_at_a_time(llama):
    sent = []
    for name, weight in vllm_stream(perturb(load(llama, quant=NF4))):
        assert all(earlier() is None for earlier in sent)
        sent += [weakref.ref(weight)] if name.endswith("proj.weight") else []
    assert len(sent) == 14


@pytest.mark.parametrize(("base", "saved"), [("llama", ["o_proj"]), ("gpt2", None)], indirect=["base"])
def test_stock_peft_on_a_packed_base_is_merged_too(base, saved):
    targets = ["q_proj", "up_proj"] if saved else ["c_attn", "c_proj"]
    config = peft.LoraConfig(r=4, target_modules=targets, use_dora=True, modules_to_save=saved)
    model = perturb(peft.get_peft_model(load(base, None, NF4), config))
    close(logits(served(base, dict(vllm_stream(model)))), logits(model), 1e-4)


@pytest.mark.parametrize("is_stock", [False, True])
def test_the_asynchronous_trainer_sends_what_it_has_announced(is_stock, llama):
    model = load(llama, None if is_stock else LORA, NF4)
    model = perturb(peft.get_peft_model(model, peft.LoraConfig(r=4)) if is_stock else model)
    sent = list(without_vllm(async_grpo_trainer.AsyncGRPOTrainer, model)._streaming_iter())
    announced = async_grpo_trainer._iter_vllm_named_params(model)
    assert [(n, w.shape, w.dtype) for n, w in sent] == [(n, w.shape, w.dtype) for n, w in announced]
    close(logits(served(llama, dict(sent))), logits(model), 1e-4)
    server = {
        "lora_config": {"max_lora_rank": 64, "max_loras": 9},
        "parallel_config": {"data_parallel_size": 1},
    }
    assert not async_grpo_trainer.select_adapter_sync(server, model, None)


def start(model, mode="colocate"):
    return VLLMGeneration(model, accelerate.Accelerator(cpu=True), word_tokenizer(), mode=mode)


def test_what_vllm_could_not_take_is_refused_before_it_is_started(llama, tied, tmp_path):
    optlinear.save_base(load(llama, None, NF4), tmp_path)
    injected = load(llama, None, NF4)
    injected.add_adapter(peft.IA3Config())
    for model, message in (
        (load(tied, LoRAConfig(4, modules_to_save=["lm_head"])), "ensure_weight_tying=True"),
        (load(llama, init={"tokenizer": word_tokenizer(), "new_tokens": ["<x>"]}), "grown to"),
        (load(tmp_path), "stored quantized"),
        (injected, "this model has others"),
    ):
        with pytest.raises(UnsupportedError, match=message):
            start(model)


def test_what_vllm_can_take_gets_as_far_as_importing_it(llama, tied):
    for model in (
        load(tied, LoRAConfig(4, modules_to_save=["lm_head"], ensure_weight_tying=True)),
        load(llama, PVeRAConfig(r=4), NF4),
    ):
        with pytest.raises(ImportError, match="vLLM"):
            start(model)


def test_a_trainer_with_a_sync_of_its_own_is_refused(llama):
    def build(self, model, args):
        raise AssertionError("It must be refused before it starts vLLM.")

    model = load(llama)
    trainer = type(
        "OwnSyncTrainer", (transformers.Trainer,), {"__init__": build, "__module__": "trl.data_utils"}
    )
    with pytest.raises(UnsupportedError, match="use_vllm=False"):
        trainer(model, SimpleNamespace(use_vllm=True))


def test_stock_pefts_adapter_on_a_packed_base_is_never_sent_alone(llama):
    model = peft.get_peft_model(load(llama, None, NF4), peft.LoraConfig(r=4))
    # A server's description is not even read.
    assert vllm_generation.select_adapter_sync(None, model, max_staleness=0) is False


def test_a_sync_that_passes_our_stream_by_raises(llama):
    model, sent = load(llama, quant=NF4), []
    generation = without_vllm(VLLMGeneration, model)
    generation.mode, generation._weight_metadata, generation.lora_sync = "server", [], False
    generation.vllm_client = SimpleNamespace(
        update_named_params=lambda _, weights: sent.extend(weights),
        reset_prefix_cache=lambda: None,
        reset_encoder_cache=lambda: None,
    )
    generation.sync_weights()
    close(logits(served(llama, dict(sent))), logits(model), 1e-4)
    generation._iter_named_params = model.named_parameters
    with pytest.raises(UnsupportedError, match="has not sent vLLM all the packed weights"):
        generation.sync_weights()
