"""Runs on packed documents, against what each document gives alone and against each other."""

import json
import math
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from olmo_resume.commands.main import main as command
from olmo_resume.config import load_config
from olmo_resume.data import identity
from olmo_resume.data.dataset import index_data, open_dataset
from olmo_resume.model.build import build_spec
from olmo_resume.model.loss import LossSettings
from olmo_resume.train import main
from tests.data.documents import documents_in, random_chats, write_prepared
from tests.runs import Lab, assert_same_run

_SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
_SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}


def of_transformers(model_type, **settings):
    args = {"model_type": model_type} | _SMALL | settings
    return {"custom": {"name": "olmo_resume.from_transformers", "args": args}}


QWEN3_MOE = of_transformers(
    "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8
)
MODELS = {
    "rotary": {},
    "learned positions": {"rope": False},
    "ALiBi": {"rope": False, "alibi": True},
    "GPT-2": {
        "custom": {
            "name": "olmo_resume.from_transformers",
            "args": {"model_type": "gpt2", "n_embd": 16, "n_layer": 2, "n_head": 2}
            | {"n_positions": 16, "initializer_range": 0.3},
        }
    },
    "Qwen3-MoE": QWEN3_MOE,
}


def chat_lab(folder, count=120, **changes):
    data = {"paths": [write_prepared(folder / "chats", *random_chats(count))]}
    return Lab(folder, **changes | {"data": data | changes.get("data", {})})


@pytest.mark.parametrize("name", MODELS)
def test_a_packed_batch_has_the_loss_of_each_conversation_alone(tmp_path, name):
    if "custom" in MODELS[name]:
        pytest.importorskip("transformers")
    config = load_config(chat_lab(tmp_path, 12, model=MODELS[name] | {"init_std": 0.3}).config)
    data = open_dataset(config.data, config.model, index_data(config.data, config.model))
    batch, spec = data.read(range(len(data))), build_spec(config)
    with torch.no_grad():
        for key, shape in spec.shapes.parameters.items():
            values = spec.initial_rows(key, 0, shape[0])
            torch.utils.swap_tensors(spec.module.get_parameter(key), torch.nn.Parameter(values))
        spec.module.eval()
        masks = {"doc_lens": batch.doc_lens.numpy(), "position_ids": batch.position_ids}
        packed = spec.forward(batch.input_ids, labels=batch.labels, loss=LossSettings(), **masks)
        alone = 0.0
        for ids, targets in documents_in(batch):
            output = spec.module(torch.tensor([ids]))
            logits = getattr(output, "logits", output)[0, -len(targets) - 1 : -1]
            alone += F.cross_entropy(logits, torch.tensor(targets), reduction="sum").item()
    assert len(documents_in(batch)) == 12 > len(data)
    assert packed.ce.sum().item() == pytest.approx(alone, rel=1e-5)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """Chats beside text. A stage makes the instances longer, and one more ends the packing."""
    folder = tmp_path_factory.mktemp("packing")
    texts = [[*range(n % 7, n % 7 + n % 23), 99] for n in range(90)]
    sources = {
        "chats": {"paths": [write_prepared(folder / "chats", *random_chats(150, longest=18))]},
        "text": {"paths": [write_prepared(folder / "text", texts)]},
    }
    lab = Lab(
        folder,
        data={"paths": None, "sources": sources},
        stages=[
            {"at": 3, "set": {"model.max_sequence_length": 24}},
            {"at": 6, "set": {"data.packing": False}},
        ],
        evaluators=[
            {
                "label": "held",
                "data": {"paths": [write_prepared(folder / "held", *random_chats(9, seed=1))]},
            }
        ],
        eval_interval=4,
        max_duration=8,
        save_interval=2,
    )
    lab.output = lab.train("reference", ranks=1)
    return lab


def test_a_run_on_chats_resumes_exactly_through_its_repacking(lab):
    lab.train("run", "--stop_at=4", ranks=2)
    made = {each: each.stat().st_mtime_ns for each in (lab / "run/train_data/packs").glob("[!.]*")}
    assert "exact continuation" in lab.resume("run", "--stop_at=5", ranks=1)
    assert made == {each: each.stat().st_mtime_ns for each in made} and len(made) == 8
    assert sorted(made) == sorted((lab / "run/train_data/packs").glob("[!.]*"))
    lab.resume("run", ranks=1)
    assert_same_run(lab / "reference", lab / "run")


def test_rows_count_real_tokens_and_take_their_means_over_targets(lab):
    assert "are packed into" in lab.output and "are cut, losing" in lab.output
    for row in lab.rows("reference")[:6]:
        positions = 8 * (16 if row["step"] <= 3 else 24)
        assert 0 < row["data/target_tokens"] < row["data/real_tokens"] <= positions
        assert row["data/real_token_fraction"] == row["data/real_tokens"] / positions
    first = lab.rows("reference")[0]
    for key in ("train/CrossEntropyLoss", "sources/chats/loss", "sources/text/loss"):
        assert first[key] == pytest.approx(math.log(101), rel=0.03)
    assert lab.rows("reference")[6]["train/CrossEntropyLoss"] > 4  # Chats, though not packed.
    assert lab.rows("reference")[3]["eval/held/CrossEntropyLoss"] > 4


def test_data_shows_each_steps_documents_and_targets(lab, capsys):
    flags = ["--text", "--tokenizer.identifier=bytes", "--model.vocab_size=258"]
    flags.append("--model.embedding_size=258")
    assert command(["data", str(lab / "reference"), "--step=1:6", "--json", *flags]) == 0
    steps = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    seen = set()
    for step, row in zip(steps, lab.rows("reference"), strict=False):
        documents = [(i["path"], d) for i in step["instances"] for d in i["documents"]]
        assert sum(each["tokens"] for _, each in documents) == row["data/real_tokens"]
        targets = sum(stop - start for _, each in documents for start, stop in each["targets"])
        assert targets == row["data/target_tokens"]
        starts = {(path, each["start"]) for path, each in documents}
        assert not starts & seen
        seen |= starts
    assert all(each["repacked"] for each in steps[4]["instances"])
    assert command(["data", str(lab / "reference"), "--step=1", *flags]) == 0
    shown = capsys.readouterr().out
    assert "document 1: " in shown and shown.count("⟦") == shown.count("⟧") >= 8


def test_plan_counts_the_packs(lab, capsys):
    assert command(["plan", str(lab.config), "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)
    trained = lab.events("reference", "data")[0]["content"]["survey"]
    assert planned["instances"] == trained["instances"]
    assert planned["packing"]["documents"] == 240 and planned["packing"]["cut_documents"] > 0


def test_perplexity_is_over_targets_whatever_the_loss_is_divided_by(tmp_path):
    lab = chat_lab(tmp_path, loss_denominator="tokens", max_duration=1)
    lab.train("run", ranks=1)
    (row,) = lab.rows("run")
    per_target = row["train/CrossEntropyLoss"] * 8 * 16 / row["data/target_tokens"]
    assert row["train/Perplexity"] == pytest.approx(math.exp(per_target))
    # The default for chats is another, so this is a change.
    output = lab.resume("run", "--loss_denominator=auto", "--max_duration=2", "--dry_run", ranks=1)
    assert "loss_denominator" in output and "targets" in output


def test_a_resume_turns_packing_on_only_as_an_edit_of_the_data(tmp_path):
    lab = Lab(tmp_path, max_duration=3)
    lab.train("run", "--stop_at=2", ranks=1)
    output = lab.resume("run", "--data.packing", ranks=1, exit_code=2)
    assert "data.packing" in output and "--data.on_change=continue" in output
    lab.resume("run", "--data.packing", "--data.on_change=continue", ranks=1)
    assert ["data/real_tokens" in row for row in lab.rows("run")] == [False, False, True]


def with_large_files(arguments):
    identity.WHOLE_FILE_BYTES = 0
    return main(arguments)


def test_a_large_file_with_a_new_date_keeps_its_packs_unless_it_has_changed(tmp_path):
    ids = np.random.default_rng(0).integers(0, 99, 50_000, "uint16")
    ids[9::10] = 99
    ids.tofile(path := tmp_path / "large.npy")
    lab = Lab(tmp_path, data={"paths": [str(path)], "packing": True})
    options = {"ranks": 1, "work": with_large_files}
    lab.train("run", "--stop_at=1", **options)
    os.utime(path, (1, 1))
    assert "exact continuation" in lab.resume("run", "--stop_at=2", **options)
    assert len([*(lab / "run/train_data/packs").glob("[!.]*")]) == 1

    ids[10_009] = 0  # No sample sees it.
    ids.tofile(path)
    assert "other content" in lab.resume("run", "--stop_at=3", exit_code=2, **options)
    lab.resume("run", "--stop_at=3", "--data.on_change=continue", **options)
    (file,) = lab.events("run", "data")[-1]["content"]["survey"]["files"]
    assert file["packs"]["documents"] == 4_999


@pytest.mark.slow
def test_a_model_of_transformers_trains_on_documents_only_if_none_leaks(tmp_path):
    pytest.importorskip("transformers")
    masked = {"packing": False, "generate_doc_lengths": True}
    lab = chat_lab(tmp_path / "experts", model=QWEN3_MOE, max_duration=2, precision="amp_bf16")
    lab.train("packed", ranks=2)
    lab.train("masked", *(f"--data.{key}={value}" for key, value in masked.items()), ranks=1)
    output = lab.train("padded", "--data.generate_attention_mask", ranks=1, exit_code=2)
    assert "Set data.generate_attention_mask, or else data.packing, to false" in output

    layers = {"layer_types": ["linear_attention", "full_attention"]}
    lab = chat_lab(
        tmp_path / "hybrid", model=of_transformers("olmo_hybrid", **layers), max_duration=1
    )
    assert "let a document see the one before it" in lab.train("run", ranks=1, exit_code=2)
    held = {"label": "held", "data": {"paths": [str(lab / "chats/part-00000.npy")]}}
    flags = ["--data.packing=false", f"--evaluators=[{held}]"]
    assert "Set evaluators.0.data.packing to" in lab.train("run", *flags, ranks=1, exit_code=2)
    lab.train("run", *flags, "--evaluators.0.data.packing=false", ranks=1)
