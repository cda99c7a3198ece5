"""Small tokenizers that split text as those of real families do."""

import json
from functools import cache

import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.support import ROOT

TEXT = "It's 12345 o'clock,  and WE'LL train a café's\n\n model: naïve 模型 🙂 (x+=1)/2\tEnd"
SIZE = 600
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?"
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]
SPECIAL = ["<unk>", "<s>", "</s>"]


def _texts():
    return [*(ROOT / "LICENSE").read_text().splitlines(), *[TEXT[:44]] * 20]


@cache
def _pieces():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    first = SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)]
    backend.train_from_iterator(_texts(), trainers.BpeTrainer(vocab_size=SIZE - 1, special_tokens=first))
    learned = json.loads(backend.to_str())["model"]
    # Real vocabularies have pieces for runs of spaces.
    vocabulary = learned["vocab"] | {"▁▁": len(learned["vocab"])}
    return vocabulary, [*map(tuple, learned["merges"]), ("▁", "▁")]


def sentencepiece(**options):
    vocabulary, merges = _pieces()
    return transformers.LlamaTokenizer(dict(vocabulary), list(merges), add_bos_token=True, **options)


def gemma():
    vocabulary, merges = _pieces()
    names = {"bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = transformers.GemmaTokenizer(dict(vocabulary), list(merges), add_bos_token=True, **names)
    tokenizer.add_tokens(transformers.AddedToken("▁▁", normalized=False))
    return tokenizer


def _byte_level(steps, has_bos, **options):
    backend = Tokenizer(models.BPE(**options))
    has_pattern = any(isinstance(step, pre_tokenizers.Split) for step in steps)
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not has_pattern)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, last])
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=SIZE, special_tokens=SPECIAL, initial_alphabet=last.alphabet())
    backend.train_from_iterator(_texts(), trainer)
    if has_bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def _by_patterns(*patterns, **options):
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return _byte_level(steps, has_bos=True, **options)


def llama3():
    from transformers.convert_slow_tokenizer import TikTokenConverter

    return _by_patterns(TikTokenConverter().pattern, ignore_merges=True)


def tekken():
    return _by_patterns(TEKKEN, ignore_merges=True)


def deepseek():
    return _by_patterns(*DEEPSEEK)


def smollm():
    return _byte_level([pre_tokenizers.Digits(True)], has_bos=False)


def qwen2():
    return transformers.Qwen2Tokenizer().train_new_from_iterator(_texts(), SIZE)


def qwen3_5():
    return transformers.Qwen3_5Tokenizer().train_new_from_iterator(_texts(), SIZE)


def mistral():
    return sentencepiece(legacy=True)


def gpt_4o():
    ending = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    first, second, _, rest = TEKKEN.split("|", 3)
    return _by_patterns(rf"{first}{ending}|{second}{ending}|\p{{N}}{{1,3}}|{rest}", ignore_merges=True)


def phi3():
    """Its special tokens swallow the spaces after them."""
    tokenizer = mistral()
    special = {"normalized": False, "special": True}
    stripping = [transformers.AddedToken(text, rstrip=True, **special) for text in ("</s>", "<|end|>")]
    tokenizer.add_tokens([*stripping, transformers.AddedToken("<|endoftext|>", **special)])
    return tokenizer
