"""What the trainer makes of files and batches that would mislead it."""

import json

import numpy as np

from olmo_resume.commands.main import main
from olmo_resume.commands.prepare import prepare
from olmo_resume.data.order import shuffled
from olmo_resume.launch.local import LocalJob
from tests.prepare.helpers import as_jsonl, word_tokenizer
from tests.runs import BATCH, LENGTH, Lab


def test_masked_batches_stop_no_healthy_run_and_mistakes_are_named_at_the_start(tmp_path):
    data = {"instance_filter": {"repetition_max_count": 8}, "generate_attention_mask": True}
    lab = Lab(
        tmp_path,
        instances=[8 * 30],
        model={"eos_token_id": 100},
        data=data | {"generate_doc_lengths": True},
        early_stopping_factor=2,
        canceled_check_interval=1,
        spikes={"action": "stop", "patience": 2},
    )
    ids = np.fromfile(lab.paths[0], "uint16").reshape(-1, LENGTH)
    order = shuffled(len(ids), 6198, 0).reshape(-1, BATCH)
    ids[order[17:26]] = ids[order[8, 1:]] = 7
    ids.tofile(lab.paths[0])
    mask = np.ones(ids.shape, bool)
    mask[order[5]] = mask[order[11], LENGTH // 4 :] = False
    mask[order[5, 0], 1] = True
    mask.tofile(tmp_path / "mask")
    evaluators = f"--evaluators=[{{label: a, data: {{paths: {lab.paths}}}}}]"
    flags = evaluators, f"--data.label_mask_paths=[{tmp_path}/mask]"
    assert "generate_doc_lengths masks nothing" in lab.train("run", *flags, ranks=1, exit_code=2)
    output = lab.train("run", *flags, "--data.generate_doc_lengths=false", ranks=1)
    assert [row["step"] for row in lab.rows("run") if not row["train/CrossEntropyLoss"]] == [
        *range(18, 27)
    ]
    assert lab.status("run")["state"] == "finished" and not lab.events("run", "spike")
    for words in (
        "no EOS is a target",
        "also in the training",
    ):
        (line,) = (line for line in output.splitlines() if words in line)
        assert "WARNING" in line


def test_prepared_files_bring_their_tokenizer_to_the_export_and_admit_no_other(tmp_path):
    (tmp_path / "a.jsonl").write_text(as_jsonl(["red fox runs " * 99]))
    ours, other = (
        prepare(
            [tmp_path / "a.jsonl"],
            word_tokenizer(tmp_path / f"{n}.json", words=words),
            tmp_path / n,
        ).paths[0]
        for n, words in (("ours", ["red", "fox", "runs"]), ("other", ["runs", "fox", "red"]))
    )
    model = {"eos_token_id": 1, "pad_token_id": 1}
    lab = Lab(tmp_path, model=model, data={"paths": [str(ours)]}, tokenizer={"identifier": "gpt2"})
    assert "WARNING" not in lab.train("run", "--stop_at=1", ranks=1)
    edit = "--data.on_change=continue", f"--data.paths=[{other}]"
    assert "one tokenizer for both" in lab.resume("run", *edit, exit_code=2)
    score = ["eval", str(lab / "run"), f"--evaluators=[{{label: a, data: {{paths: [{other}]}}}}]"]
    assert LocalJob(1, main, score, log=lab / "eval.log").wait(120) == [2]
    assert "one tokenizer for both" in (lab / "eval.log").read_text()
    assert main(["export", str(lab / "run"), str(lab / "hf"), "--format=hf"]) == 0
    assert json.loads((lab / "hf/tokenizer.json").read_text())["model"]["vocab"]["red"] == 2
