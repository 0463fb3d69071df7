"""Faults of memory and of arithmetic leave no trace, or end the job."""

from functools import partial

import pytest

from olmo_resume import Callback
from olmo_resume.checkpoint.layout import local_steps
from tests.runs import assert_same_run, exact_rows, saved_bytes
from tests.trainer import faults

WEIGHT = "transformer.blocks.0.ff_proj.weight"


def damaged(plan, argv):
    """Each entry multiplies one element on the last rank by 256, once, in that hook of that step.

    They lie within the steps that no spike detector judges, or harm no loss at all.
    """
    pending = list(plan)

    def plant(hook, job, argument):
        step = argument["step"] if hook == "after_row" else argument
        if pending and pending[0][:2] == (hook, step):
            tensor = job.trainer.engine.tensors[f"{pending.pop(0)[2]}/{WEIGHT}"].local
            tensor[0, 0] *= 256 if job.world.rank == job.world.size - 1 else 1

    def before_saves(job, _):
        faults.after(job.users, "before_save", partial(plant, "before_save", job))

    for hook in ("before_step", "after_row"):
        faults.in_hook(hook, partial(plant, hook))
    faults.with_each_stepper(before_saves)
    return faults.main(argv)


def test_damaged_memory_is_reloaded_and_never_logged_or_saved(lab):
    plan = [("before_step", 2, "model"), ("after_row", 6, "exp_avg_sq")]
    plan += [("before_save", 10, "exp_avg"), ("before_save", 30, "model")]
    lab.train("run", "--spikes.max_rollbacks=4", work=partial(damaged, plan))
    found = [(e["step"], e["cause"], e["ranks"]) for e in lab.events("run", "spike")]
    assert found == [(step, "hardware", [1]) for step in (2, 7, 10, 30)]
    assert_same_run(lab / "reference", lab / "run")
    assert saved_bytes(lab / "run/step10") == saved_bytes(lab / "reference/step10")
    sound = exact_rows(lab / "reference")
    for aside in (lab / "run/abandoned").iterdir():
        assert all(row in sound for row in exact_rows(aside))


def test_a_run_with_no_checkpoint_of_its_own_reloads_what_it_began_with(lab):
    flags = f"--load_path={lab / 'reference/step5'}", "--stop_at=9"
    lab.train("moved", *flags, work=partial(damaged, [("before_step", 8, "model")]), ranks=1)
    assert len(lab.events("moved", "spike")) == 1
    assert exact_rows(lab / "moved") == exact_rows(lab / "reference")[5:9]


@pytest.mark.parametrize(
    ("times", "flag", "told"),
    [
        (1, "--no_pre_train_checkpoint", "no checkpoint to reload"),
        (4, "--spikes.action=skip_step", "fault 4 of this job"),
    ],
)
def test_damage_that_cannot_be_mended_ends_the_job_and_a_resume_is_sound(lab, times, flag, told):
    name, work = f"failed{times}", partial(damaged, [("before_step", 3, "model")] * times)
    assert told in lab.train(name, flag, work=work, ranks=1, exit_code=1)
    assert set(local_steps(lab / name)) <= {0}
    lab.resume(name, flag, "--stop_at=4", ranks=1)
    assert exact_rows(lab / name) == exact_rows(lab / "reference")[:4]


class Shrinks(Callback):
    changes_training = True

    def on_model(self, model):
        self.weight = dict(model.named_parameters())[WEIGHT]

    def before_step(self, _):
        self.weight.detach().mul_(0.99)

    before_update = before_step


def test_a_callback_that_says_it_changes_weights_is_no_fault(lab):
    callbacks = f"--callbacks=[{{name: {__name__}.Shrinks}}]"
    lab.train("shrunk", callbacks, "--stop_at=2", ranks=1)
    assert lab.events("shrunk", "spike") == []
    assert exact_rows(lab / "shrunk")[0] != exact_rows(lab / "reference")[0]
