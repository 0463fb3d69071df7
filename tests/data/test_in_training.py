"""The data's features, through the real trainer."""

import json
from pathlib import Path

import numpy as np

from olmo_resume.commands.main import main
from tests.data.servers import serving
from tests.runs import LENGTH, Lab, saved_bytes, write_tokens


def from_files(paths):
    ids = np.concatenate([np.fromfile(path, "uint16") for path in paths])
    return ids.reshape(-1, LENGTH)


def test_a_run_is_the_same_wherever_its_data_lies_and_whether_it_evaluates(tmp_path, capsys):
    lab = Lab(tmp_path, max_duration=12, eval_interval=3, device_eval_batch_size=2)
    held_out = write_tokens(lab / "held-out.npy", 5, seed=9)
    evaluators = f"--evaluators=[{{label: held-out, data: {{paths: [{held_out}]}}}}]"
    lab.train("plain", ranks=1)
    lab.train("scored", evaluators, ranks=1)

    lab.train("moved", evaluators, "--stop_at=3", "--save_data_indices=false")
    with serving() as server:
        server.files = {f"/{n}": Path(path).read_bytes() for n, path in enumerate(lab.paths)}
        urls = f"--data.paths=[{server.url}/0?key=hunter2,{server.url}/1]"
        output = lab.resume("moved", urls, evaluators, "--save_data_indices=false")
        assert main(["data", str(lab / "moved"), "--step", "1:12", "--json"]) == 0
    shown = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert {each["step"]: each["indices"] for each in shown} == lab.indices("plain")
    written = [path.read_bytes() for path in (lab / "moved").rglob("*") if path.is_file()]
    assert b"hunter2" not in b"".join([output.encode(), *written])

    custom = f"{{name: {__name__}.from_files, args: {{paths: {lab.paths}}}}}"
    lab.train("custom", "--data.paths=null", f"--data.custom_dataset={custom}", ranks=1)
    assert main(["replay", str(lab / "custom"), "--step=1", "--import-code"]) == 0

    def column(name, key):
        return [row[key] for row in lab.rows(name) if key in row]

    for name in ("scored", "moved", "custom"):
        assert saved_bytes(lab / name) == saved_bytes(lab / "plain")
        assert column(name, "data/digest") == column("plain", "data/digest")
    scores = column("scored", "eval/held-out/CrossEntropyLoss")
    assert len(set(scores)) == 4 and column("moved", "eval/held-out/CrossEntropyLoss") == scores
