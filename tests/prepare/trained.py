"""Small tokenizers, trained on made-up text."""

import random

import tokenizers
from tokenizers import Regex, models, normalizers, pre_tokenizers, trainers

EOS = "<|endoftext|>"
WORDS = [
    *random.__doc__.split()[:60],
    "\n",
    "\n\n",
    "   ",
    "日本語",
    "e\u0301",
    "ha" * 150,
    "0" * 301,
]
DIGITS = pre_tokenizers.Split(Regex(r"\p{N}{1,3}| ?\p{L}+|\s+(?!\S)|\s+"), "isolated")
MARKS = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
KINDS = {
    "gpt2": ("BPE", None, pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "prefix space": ("BPE", normalizers.NFC(), pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "digits in threes": ("BPE", None, DIGITS),
    "llama2": ("BPE", MARKS, None),
    "mistral": ("BPE", None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "t5": ("Unigram", normalizers.Strip(), pre_tokenizers.Metaspace()),
    "bert": ("WordPiece", normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()),
}


def some_text(seed, words, between=" "):
    return between.join(random.Random(seed).choices(WORDS, k=words)).strip()


def train(kind):
    model, normalizer, splitter = KINDS[kind]
    backend = tokenizers.Tokenizer(getattr(models, model)())
    backend.normalizer, backend.pre_tokenizer = normalizer, splitter
    options = {"BPE": {"max_token_length": 12}, "Unigram": {"unk_token": "[UNK]"}}.get(model, {})
    trainer = getattr(trainers, f"{model}Trainer".replace("BPE", "Bpe"))(
        vocab_size=200, special_tokens=[EOS, "[UNK]"], show_progress=False, **options
    )
    backend.train_from_iterator([*WORDS, some_text(0, 100), "<|>endoftext"], trainer)
    return backend
