import json
import shutil

from olmo_resume.commands.main import main
from olmo_resume.commands.replay.rerun import replay
from tests.runs import contents


def test_a_step_is_replayed_and_the_run_is_untouched(lab, capsys):
    before = contents(lab / "reference")
    assert main(["replay", str(lab / "reference"), "--step", "13", "--nproc=2", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["identical"], result["from_step"], result["ranks"]) == (True, 10, 2)
    assert contents(lab / "reference") == before


def test_other_bits_are_reported(lab, capsys):
    log = shutil.copytree(lab / "reference", lab / "edited") / "metrics.jsonl"
    log.write_text(
        log.read_text().replace(lab.rows("edited")[11]["state/weights_digest"], "0" * 16)
    )
    assert main(["replay", str(lab / "edited"), "--step", "13"]) == 1
    assert "first at step 12. Cause: weights" in capsys.readouterr().out


def test_each_step_is_replayed_under_the_settings_of_its_time(lab):
    lab.train("changed", "--stop_at=3", ranks=1)
    flags = "--optimizer.learning_rate=1e-3", "--fast_forward_batches=2"
    lab.resume("changed", *flags, "--stop_at=7", ranks=1)
    lab.resume("changed", *flags, "--global_train_batch_size=4", "--stop_at=8", ranks=1)
    assert all(replay(lab / "changed", step)["identical"] for step in (2, 4, 7, 8))


def test_a_step_that_the_run_never_took(lab, capsys):
    assert main(["replay", str(lab / "reference"), "--step", "31"]) == 2
    assert "ends at step 30" in capsys.readouterr().err
