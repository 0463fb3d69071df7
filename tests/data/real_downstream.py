"""Tests that need ai2-olmo-eval. `test_evaluation.py` installs it and runs them."""

import math
from collections import defaultdict
from dataclasses import replace

import olmo_eval
import pytest

from olmo_resume.config import EvaluatorConfig, TrainConfig
from olmo_resume.data.tokenizer import load_tokenizer
from olmo_resume.errors import ConfigError
from olmo_resume.trainer.evaluation import downstream
from tests.data.evaluations import evaluated, table
from tests.data.helpers import model
from tests.ranks import on_ranks

KEYS = {
    "copa": "eval/downstream/copa_acc",
    "openbook_qa": "eval/downstream/openbook_qa_len_norm",
    "mrpc": "eval/downstream/mrpc_f1",
    "arc_easy_ppl": "eval/downstream_ce_loss/arc_easy_ppl_ce_loss",
    "winogrande_rc_0shot_bpb": "eval/downstream_bpb/winogrande_rc_0shot_bpb_bpb",
}


def configured(length=200, vocab_size=258):
    config = TrainConfig(model=model(length, vocab_size=vocab_size), device_eval_batch_size=7)
    tokenizer = replace(config.tokenizer, identifier="bytes")
    config = replace(config, tokenizer=tokenizer, eval_subset_num_batches=25)
    config = replace(config, evaluators=[EvaluatorConfig(label, "downstream") for label in KEYS])
    return config


def classic_score(label):
    """OLMo's definitions, worked out a token at a time."""
    task = olmo_eval.build_task(label, downstream._TaskTokenizer(configured()))
    log_odds, kind = table(258).double().log_softmax(-1), task.metric_type
    scores, answers = defaultdict(list), {}
    for number, sample in enumerate(task.samples):
        if number >= 7 * 25 and sample["doc_id"] not in scores:
            break
        answer = sample["continuation"]
        total = log_odds[[sample["ctx"][-1], *answer[:-1]], answer].sum().item()
        characters = len(bytes(answer).decode()) - 1
        divisor = {"len_norm": characters, "ce_loss": -characters}.get(kind, 1)
        divisor = -(len(answer) - 1) * math.log(2) if kind == "bpb" else divisor
        scores[sample["doc_id"]].append(total / divisor)
        answers[sample["doc_id"]] = sample["label_id"]
    if kind in ("ce_loss", "bpb"):
        return sum(each[0] for each in scores.values()) / len(scores)
    pairs = [(each.index(max(each)), answers[doc]) for doc, each in scores.items()]
    if kind == "f1":
        return 2 * pairs.count((0, 0)) / sum(pair.count(0) for pair in pairs)
    return sum(chosen == right for chosen, right in pairs) / len(pairs)


def test_scores_are_classic_olmos_on_any_rank_count():
    results = [each for ranks in (1, 2) for each in on_ranks(ranks, evaluated, configured())]
    assert all(each == results[0] for each in results)
    expected = {key: classic_score(label) for label, key in KEYS.items()}
    assert results[0] == pytest.approx(expected, rel=1e-5)


def test_mistakes_are_found_at_start():
    with pytest.raises(ConfigError, match=r"no task pika\. Did you mean piqa"):
        downstream.check_tasks(["copa", "pika"])
    with pytest.raises(ConfigError, match=r"258 tokens, but model\.vocab_size is 200"):
        downstream.Task(configured(vocab_size=200), "copa", 4, None)
    with pytest.raises(ConfigError, match="context holds 8"):
        downstream.Task(configured(length=8), "copa", 4, None)


def test_the_packaged_tokenizers_load_without_the_hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    tokenizer = load_tokenizer("tokenizers/allenai_gpt-neox-olmo-dolma-v1_5.json")
    assert (tokenizer.vocab_size, tokenizer.eos_id, tokenizer.pad_id) == (50280, 50279, 1)
