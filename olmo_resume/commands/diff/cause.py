"""Why two runs differ at a step."""

from typing import Any, NamedTuple

from olmo_resume.config import config_from_dict, config_to_dict, read_yaml
from olmo_resume.config.changes import LAYOUT, compare
from olmo_resume.data.index import DataIndex
from olmo_resume.data.mixture.changes import changes_between
from olmo_resume.runs import noise
from olmo_resume.runs.columns import Columns
from olmo_resume.runs.compare import Mismatch
from olmo_resume.runs.timeline import SettingChange, Timeline

# These act only through values that each row holds. Where the rows agree, they are not the cause.
_ACTS_THROUGH = {
    "data": ("data.", "seed", "global_train_batch_size", "fast_forward", "restore_data", "epoch"),
    "learning rate": (
        "optimizer.learning_rate",
        "scheduler.",
        "max_duration",
        "spikes.lr_",
        "reset_optimizer_state",
    ),
}
_ALSO_ACTS_DIRECTLY = ("seed", "scheduler.grad_clip")
# The parts of the environment that change no bit, or only along with the number of ranks.
_HARMLESS = {"python", "numpy", "driver", "nccl", "nodes", "ranks"}


class _Events(NamedTuple):
    """What was done to two runs just before a step, which their configs need not show."""

    notes: list[str]
    resumes: int
    only_resumes: bool  # There was one, it changed nothing, and nothing else happened.
    one_shots: bool  # A setting that acts once did so.


def explain(
    runs: tuple[Timeline, Timeline], step: int, mismatch: Mismatch, tails: list[Columns]
) -> dict[str, Any]:
    launches = [run.launch_of(step) for run in runs]
    settings = _different_settings(runs, step)
    environment = _different_environment(runs, step)
    events = _events_before(runs, step)
    indirect = tuple(prefix for prefixes in _ACTS_THROUGH.values() for prefix in prefixes)
    direct = [
        change
        for change in settings
        if change.kind != "one_shot"
        and (not change.key.startswith(indirect) or change.key.startswith(_ALSO_ACTS_DIRECTLY))
    ]
    if mismatch.cause in _ACTS_THROUGH:
        cause = mismatch.cause
        named = [change for change in settings if change.key.startswith(_ACTS_THROUGH[cause])]
        detail = f"The runs used {'other data' if cause == 'data' else 'other learning rates'}"
        detail += f" ({'; '.join(map(str, named))})." if named else "."
        if edits := _different_data(runs, step) if cause == "data" else []:
            detail += f" From A's data to B's, {'; '.join(edits)}."
        if len({str(launch.start.data) for launch in launches if launch}) > 1:
            detail += " Their token files differ."
        elif events.only_resumes and not settings and not edits:
            detail += " No setting accounts for it: this points to a faulty restore."
    elif direct or events.one_shots:
        cause = "setting"
        detail = f"The runs had other settings ({'; '.join(map(str, direct or events.notes))})."
    elif environment:
        cause = "environment"
        detail = f"Steps agree only to rounding here ({'; '.join(environment)})."
    else:
        cause = "state"
        detail = "The data, the learning rate and the recorded settings and environment agree. " + (
            "This points to a faulty restore."
            if events.resumes
            else f"`olmo-resume replay RUN --step {step}` shows which run does not repeat."
        )
    return {
        "cause": cause,
        "detail": detail,
        "stage": mismatch.cause,
        "key": mismatch.key,
        "values": [mismatch.expected, mismatch.found],
        "notes": events.notes,
        "settings": [{"key": c.key, "a": c.old, "b": c.new} for c in settings],
        "environment": environment,
        "findings": noise.data_findings(tails[0], tails[1], launches[0], launches[1]),
    }


def _events_before(runs: tuple[Timeline, Timeline], step: int) -> _Events:
    notes = []
    resumes = earlier_stages = 0
    one_shots = False
    for name, run in zip("AB", runs, strict=True):
        launch = run.launch_of(step)
        if launch and launch.resume and launch.step == step - 1:
            resumes += 1
            one_shots |= any(change.kind == "one_shot" for change in launch.changes)
            notes += [f"{name} resumed at step {step - 1}", *launch.resume.reasons]
        if (stage := run.stage_of(step)) and stage.stage:
            began = stage.changes and stage.step == step - 1
            notes.append(f"{name} {'began' if began else 'was in'} stage {stage.stage}")
            earlier_stages += not began
        notes += [
            f"{name} rolled back to step {event.to_step} after a spike at step {event.onset}"
            for past in run.current
            for event in past.named("rollback")
            if event.to_step is not None and event.to_step < step <= event.step
        ]
    only_resumes = resumes > 0 and len(notes) == resumes + earlier_stages
    return _Events(notes=notes, resumes=resumes, only_resumes=only_resumes, one_shots=one_shots)


def _different_data(runs: tuple[Timeline, Timeline], step: int) -> list[str]:
    a, b = (run.data_of(step) for run in runs)
    if not (a and b):
        return []
    old = DataIndex.from_json(a["survey"])
    new = DataIndex.from_json(b["survey"])
    return changes_between(old, new).in_words


def _different_settings(runs: tuple[Timeline, Timeline], step: int) -> list[SettingChange]:
    a, b = (_settings_at(run, step) for run in runs)
    if a is None or b is None:
        return []
    launches = (run.launch_of(step) for run in runs)
    portable = all(at and at.start.environment.get("determinism") == "portable" for at in launches)
    return [
        SettingChange(*change)
        for change in compare(a, b)
        if change.kind != "operational" and not (portable and change.key in LAYOUT)
    ]


def _settings_at(run: Timeline, step: int) -> dict[str, Any] | None:
    if not (path := run.folder / "config.yaml").is_file():
        return None
    settings = config_to_dict(config_from_dict(read_yaml(path)))
    run.rewind(settings, step)
    if (writer := run.launch_of(step)) and writer.start.microbatch_size:  # What `auto` chose.
        settings["device_train_microbatch_size"] = writer.start.microbatch_size
    return settings


def _different_environment(runs: tuple[Timeline, Timeline], step: int) -> list[str]:
    launch_a, launch_b = (run.launch_of(step) for run in runs)
    if launch_a is None or launch_b is None:
        return []
    a, b = launch_a.start.environment, launch_b.start.environment
    found = [
        f"{key}: {a[key]} -> {b[key]}"
        for key in sorted(a.keys() & b.keys() - _HARMLESS)
        if a[key] != b[key]
    ]
    modes = a.get("determinism"), b.get("determinism")
    ranks = launch_a.start.ranks, launch_b.start.ranks
    if ranks[0] != ranks[1] and ("fixed" in modes or "off" in modes):
        found.append(f"ranks: {ranks[0]} -> {ranks[1]}, without determinism: portable")
    # On a CPU even the fastest kernels repeat, so `off` excuses nothing there.
    elif "off" in modes and not str(a.get("device")).lower().startswith("cpu"):
        found.append("determinism: off")
    return found
