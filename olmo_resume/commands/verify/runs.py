"""Runs a config straight, then with five kinds of stop and fault, and compares the bits."""

import json
import logging
import math
import os
import shutil
import signal
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from olmo_resume.checkpoint.layout import local_steps
from olmo_resume.commands.verify.faults import Faults
from olmo_resume.commands.verify.judge import difference, judge, measure
from olmo_resume.commands.verify.launcher import Job, Launcher, Work
from olmo_resume.commands.verify.suspects import Inspector, record_of, with_likely_cause
from olmo_resume.config import TrainConfig, load_config, stage_configs
from olmo_resume.config.dump import escape, secrets_of
from olmo_resume.config.sections import CallbackConfig
from olmo_resume.config.validate import check_trainable
from olmo_resume.errors import ConfigError, OlmoResumeError, UserError
from olmo_resume.runs.history import last_row, read_events, read_rows, read_status
from olmo_resume.runs.text import scrub
from olmo_resume.storage.files import is_url

log = logging.getLogger(__name__)

FEWEST_STEPS = 4
_EVALUATION_BATCHES = 2
_LOG_LINES_SHOWN = 25


@dataclass(frozen=True)
class _Stage:
    """One start of a trial: its size, and how it ends."""

    size: tuple[int, int]  # Nodes, and ranks on each.
    until: int  # The step of the checkpoint that it leaves.
    terminated: bool = False
    killed_at: int | None = None
    agents_per_node: int = 0  # With any, it runs under `launch`.
    loses_node_at: int | None = None
    wrong_from: int | None = None  # The audit after this step must end it.


class _JobFailed(OlmoResumeError):
    pass


def verify(
    config: str | os.PathLike[str],
    overrides: Sequence[str] = (),
    *,
    steps: int = 12,
    nproc: int | None = None,
    work: Work | None = None,
    scratch: Path | None = None,
    keep: bool = False,
) -> dict[str, Any]:
    """Return the report, as JSON values. Under torchrun, nodes but the first return {}.

    `work(argv)` is the trainer, by default `olmo_resume.train.main`. `nproc` counts one node's
    ranks. All is written to a new folder in `scratch`, which is removed unless `keep`.
    """
    if steps < FEWEST_STEPS or (nproc is not None and nproc < 1):
        raise UserError(
            f"verify needs --steps of {FEWEST_STEPS} or more, and --nproc of 1 or more."
        )
    settings = load_config(config, overrides)
    check_trainable(replace(settings, wandb=None))
    launcher = Launcher(work or _train)
    if launcher.node:
        launcher.follow()
        return {}
    parent = scratch or (Path.cwd() if launcher.nodes > 1 else None)
    try:
        with _scratch_folder(parent, keep) as folder:
            return scrub(_Verification(launcher, settings, folder, steps, nproc).run())
    finally:
        launcher.close()


def _train(argv: Sequence[str]) -> int:
    # By name, as the trainer stands above the tools; and only the ranks need it.
    from importlib import import_module

    return import_module("olmo_resume.train").main(argv)


@contextmanager
def _scratch_folder(parent: Path | None, keep: bool) -> Iterator[Path]:
    if parent is not None:
        parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="olmo-verify-", dir=parent)).absolute()
    try:
        yield folder
    finally:
        (folder / "config.yaml").unlink(missing_ok=True)  # It may hold secrets.
        if keep:
            log.info("The runs are kept in %s", folder)
        else:
            shutil.rmtree(folder, ignore_errors=True)


def _modules_of_the_fork(config: TrainConfig) -> list[str]:
    entries = config.model.custom, config.optimizer.custom, *config.callbacks
    return sorted({entry.name.rpartition(".")[0] for entry in entries if entry})


def _sandboxed(config: TrainConfig, steps: int) -> TrainConfig:
    """The same training, with no reach outside its folder and no end or save of its own."""
    faults, inspector = (f"{c.__module__}.{c.__name__}" for c in (Faults, Inspector))
    forked = _modules_of_the_fork(config)
    # Evaluation is where hidden state comes from, so it runs early, but briefly.
    early = {"eval_interval": min(config.eval_interval, max(1, steps // 3))}
    return replace(
        config,
        remote_save_folder=None,
        wandb=None,
        sinks=[],
        callbacks=[
            CallbackConfig(faults, asdict(Faults())),
            *([CallbackConfig(inspector, {"path": None, "modules": forked})] if forked else []),
            *config.callbacks,
        ],
        dry_run=False,
        stop_at=None,
        stop_at_epoch=None,
        stop_after=None,
        time_limit=None,
        early_stopping_factor=None,
        try_load_latest_save=True,
        save_overwrite=False,
        no_pre_train_checkpoint=True,
        stages=[replace(each, set=_less_intervals(each.set) | early) for each in config.stages],
        save_every=None,
        save_interval=None,
        save_interval_ephemeral=None,
        save_interval_unsharded=None,
        force_save_unsharded=False,
        save_num_checkpoints_to_keep=1,
        checkpoint=replace(config.checkpoint, node_local=False, replicas=1, on_mismatch="branch"),
        eval_interval=early["eval_interval"],
        evaluators=[
            replace(evaluator, subset_num_batches=_EVALUATION_BATCHES)
            for evaluator in config.evaluators
        ],
    )


def _less_intervals(settings: dict[str, Any]) -> dict[str, Any]:
    """A stage's own would outrank the saves that a trial asks for."""
    return {key: value for key, value in settings.items() if not key.startswith("save_")}


class _Verification:
    def __init__(
        self, launcher: Launcher, config: TrainConfig, folder: Path, steps: int, nproc: int | None
    ) -> None:
        self.launcher = launcher
        self.folder = folder
        self.steps = steps
        self.config = _sandboxed(config, steps)
        self.gpus = torch.cuda.device_count()
        self.is_fork = bool(_modules_of_the_fork(config))
        self.single = config.distributed_strategy == "single"
        self.pieces = math.lcm(*(each.context_parallel for each in stage_configs(config)))
        # The first stage's expert_parallel can be made to fit other ranks, but no later stage's.
        staged = (stage.set.get("expert_parallel", 1) for stage in config.stages)
        self.pieces = math.lcm(self.pieces, *staged)
        self.replicas = config.fsdp and config.fsdp.hybrid_sharding_num_model_replicas
        replica = math.lcm(self.pieces, config.expert_parallel)
        on_a_cpu = max(2, replica * (self.replicas or 1)) if launcher.nodes == 1 else replica
        usual = 1 if self.single else self.gpus or on_a_cpu
        self.size = (launcher.nodes, nproc or usual)

    def run(self) -> dict[str, Any]:
        straight = self.folder / "straight"
        first, last, events = self._run_straight(straight)
        start = next(event for event in events if event["event"] == "start")
        begun = max(event.get("stage") or 0 for event in events)
        if begun < len(self.config.stages):
            log.info("These steps end before stages[%d]. To verify it, lower its `at`.", begun)
        promise = start["environment"]["determinism"]  # Other settings may lower the config's.
        middle = (first - 1 + last) // 2
        plans = [
            *self._plan(first - 1, last),
            ("lost node", *self._plan_lost_node(middle + 1, last, promise)),
            ("wrong rank", *self._plan_wrong_rank(middle, last, promise)),
        ]
        trials = [self._run_trial(*plan, straight, promise) for plan in plans]
        failed = next((trial for trial in trials if trial["passed"] is False), {})
        found = failed.get("difference") or {}
        return {
            "passed": not failed,
            "first_difference": found.get("step"),
            "cause": found.get("cause"),
            "detail": found.get("detail"),
            "determinism": promise,
            "precision": self.config.precision,
            "steps": {"first": first, "last": last},
            "ranks": start["ranks"],
            "environment": start["environment"],
            "nodes": start["nodes"],
            "straight": measure(straight),
            "trials": trials,
        }

    def _run_straight(self, run: Path) -> tuple[int, int, list[dict[str, Any]]]:
        log.info("straight: %d steps on %s", self.steps, _in_words(self.size))
        self._write_config()
        self._start(run, [f"--stop_after={self.steps}"], _Stage(self.size, 0))
        events = read_events(run)
        loaded_step = next(event["step"] for event in events if event["event"] == "start")
        steps = [row["step"] for row in read_rows(run, loaded_step + 1)]  # A rollback logs more.
        if len(steps) < FEWEST_STEPS:
            raise ConfigError(
                f"The run ended after {len(steps)} steps, and verify needs {FEWEST_STEPS}. "
                "Raise max_duration, or give an earlier checkpoint as load_path."
            )
        # load_path may be the folder of a live run, whose newest checkpoint moves on.
        loaded = next((event["checkpoint"] for event in events if event["event"] == "resume"), None)
        if loaded and not is_url(loaded) and os.path.isdir(loaded):
            self.config = replace(self.config, load_path=os.path.realpath(loaded))
            self._write_config()
        return steps[0], steps[-1], events

    def _write_config(self) -> None:
        # Resolved, since other settings may be built from the user's save_folder.
        values = secrets_of(self.config).as_references(escape)
        text = json.dumps(values, ensure_ascii=False, indent=1)
        (self.folder / "config.yaml").write_text(text, encoding="utf-8")

    def _plan(self, start: int, last: int) -> Iterator[tuple[str, str, list[_Stage]]]:
        size, count = self.size, last - start
        early = start + count // 3
        middle = start + count // 2
        late = start + 2 * count // 3
        end = _Stage(size, last)
        yield (
            "clean stops",
            f"stop_at {early}, then SIGTERM in step {late}",
            [_Stage(size, early), _Stage(size, late, terminated=True), end],
        )
        killed_at = min(middle + 2, last - 1, 2 * middle - 1)
        yield (
            "SIGKILL",
            f"saved at step {middle}, every rank killed after step {killed_at}",
            [_Stage(size, middle, killed_at=killed_at), end],
        )
        if self.single:
            yield "other ranks", "not run: distributed_strategy is single", []
        else:
            others = self._other_sizes(both=early < middle < late)
            ends = [middle, late][-len(others) :]
            stages = [_Stage(*stage) for stage in zip(others, ends, strict=True)]
            words = " and then ".join(map(_in_words, others))
            yield (
                "other ranks",
                f"steps {early + 1} to {late} on {words}, the rest on {_in_words(size)}",
                [_Stage(size, early), *stages, end],
            )

    def _plan_lost_node(self, step: int, last: int, promise: str) -> tuple[str, list[_Stage]]:
        """One machine stands for several nodes, each of the fewest ranks that the layout allows."""
        nodes, per_node = self.size
        agents = max(per_node // self.pieces, 2) if nodes == 1 else 1
        size = (nodes, agents * self.pieces if nodes == 1 else per_node)
        if self.single or promise != "portable" or size[1] % self.pieces:
            return "not run: these settings cannot go on exactly with a node fewer", []
        plan = f"under launch, one of {nodes * agents} nodes killed in step {step}"
        return plan, [_Stage(size, last, agents_per_node=agents, loses_node_at=step)]

    def _plan_wrong_rank(self, saved: int, last: int, promise: str) -> tuple[str, list[_Stage]]:
        size = self.size
        if promise == "portable" and size[0] == 1 and size[1] < 2 * self.pieces:
            size = (1, 2 * self.pieces)
        if self.config.audit.interval is None or promise == "off" or self.single:
            return "not run: these settings have no audits", []
        if math.prod(size) < 2 * self.pieces:
            return "not run: there are too few ranks for an audit", []
        plan = (
            f"the last of {_in_words(size)} is wrong from step {saved + 1}, an audit names it, "
            "and the next start repairs the run"
        )
        return plan, [_Stage(size, saved, wrong_from=saved + 1), _Stage(self.size, last)]

    def _other_sizes(self, both: bool) -> list[tuple[int, int]]:
        nodes, per_node = self.size
        fewer = [(n, per_node) for n in range(1, nodes)] or [(1, n) for n in range(1, per_node)]
        if fitting := [size for size in fewer if math.prod(size) % self.pieces == 0]:
            return fitting[-1:]
        # Two terms have only one order, so it takes a third rank to show that the order is kept.
        return [(1, n * self.pieces) for n in ((2, 3) if both else (3,))]

    def _run_trial(
        self, name: str, plan: str, stages: list[_Stage], straight: Path, promise: str
    ) -> dict[str, Any]:
        same_ranks = all(s.size == self.size and not s.agents_per_node for s in stages)
        exact = {"portable": True, "fixed": same_ranks, "off": False}[promise]
        trial = {"name": name, "plan": plan, "promise": "exact" if exact else "rounding"}
        if not stages:
            return trial | {"passed": None, "quantities": {}, "difference": None}
        log.info("%s: %s", name, plan)
        run = self.folder / name.replace(" ", "-")
        try:
            saved = self._run_stages(run, stages)
        except OlmoResumeError as error:
            step = (last_row(run) or {}).get("step", 0)
            failure = difference(step, "failure", str(error))
            return trial | {"passed": False, "quantities": {}, "difference": failure}
        ranks = self.size[0] * self.size[1] if same_ranks else None
        words, found = judge(straight, run, exact=exact, ranks=ranks, first_stop=saved[0])
        if found and self.is_fork:
            found = with_likely_cause(found, straight, run)
        if found and found["step"] < saved[0]:
            found["detail"] += ". That is before any resume: two fresh runs already differ"
        outcome = {"passed": found is None, "quantities": words, "difference": found}
        return trial | outcome | {"resumed_from": saved[:-1], "values": measure(run)}

    def _run_stages(self, run: Path, stages: list[_Stage]) -> list[int]:
        """Return the step that each stage saved, having checked that the next went on from it."""
        saved: list[int] = []
        for stage in stages:
            if stage.killed_at is not None:
                options = [f"--save_interval={stage.until}"]
            elif stage.wrong_from is not None:  # The save is audited, being the folder's first.
                options = [f"--save_interval={stage.until}", f"--stop_at={stage.wrong_from}"]
            else:
                options = [f"--stop_at={stages[-1].until if stage.terminated else stage.until}"]
            earlier = len(read_events(run)) if saved else 0
            self._start(run, options, stage)
            resumed = [e["step"] for e in read_events(run)[earlier:] if e["event"] == "resume"]
            if saved and resumed[:1] != saved[-1:]:
                raise _JobFailed(f"The trainer did not resume from its save of step {saved[-1]}.")
            if stage.terminated and (read_status(run) or {}).get("state") != "preempted":
                raise _JobFailed("The trainer did not stop on SIGTERM.")
            if stage.agents_per_node:
                saved.append(_step_after_the_loss(run))
            if stage.wrong_from is not None:
                _require_accusation(run, math.prod(stage.size) - 1)
            saved.append(max(local_steps(run), default=-1))
        return saved

    def _start(self, run: Path, options: list[str], stage: _Stage) -> None:
        argv = [str(self.folder / "config.yaml"), f"--save_folder={escape(str(run))}", *options]
        faults = Faults(
            terminate_at=stage.until if stage.terminated else None,
            hold_at=stage.killed_at,
            lose_node_at=stage.loses_node_at,
            wrong_from=stage.wrong_from,
        )
        for key, step in asdict(faults).items():
            argv.append(f"--callbacks.0.args.{key}={json.dumps(step)}")
        if self.is_fork:
            argv.append(f"--callbacks.1.args.path={escape(str(record_of(run)))}")
        argv += self._layout_for(stage)
        job = Job(argv, f"{run}.log", *stage.size, agents_per_node=stage.agents_per_node)

        def is_due() -> bool:
            if stage.killed_at is None or stage.until not in local_steps(run):
                return False
            return (last_row(run) or {}).get("step") == stage.killed_at

        codes = self.launcher.run(job, is_due)
        if (codes[0] == -signal.SIGKILL and is_due()) if stage.killed_at else not any(codes):
            return
        if stage.agents_per_node and set(codes) == {0, -signal.SIGKILL}:
            return
        if stage.wrong_from is not None and set(codes) == {1} and _accusations(run):
            return
        per_node = job.agents_per_node or job.ranks_per_node
        node = max(range(len(codes)), key=lambda rank: codes[rank]) // per_node
        lines = Path(f"{job.log}.{node}").read_text(errors="replace").splitlines()
        output = "\n".join(f"  {line}" for line in lines[-_LOG_LINES_SHOWN:])
        kind = UserError if UserError.exit_code in codes else _JobFailed
        raise kind(f"The trainer ended with exit codes {sorted(set(codes))}:\n{output}")

    def _layout_for(self, stage: _Stage) -> list[str]:
        """The overrides that make the layout fit its ranks."""
        options, width = [], stage.size[1]
        if stage.agents_per_node:  # It must fit any number of nodes.
            options, width = ["--recovery.interval=1"], width // stage.agents_per_node
            options += ["--fsdp.hybrid_sharding_num_model_replicas=null"] if self.replicas else []
        elif stage.size == self.size:
            return []
        elif self.replicas:
            replicas = math.gcd(self.replicas, math.prod(stage.size) // self.pieces)
            options.append(f"--fsdp.hybrid_sharding_num_model_replicas={replicas}")
            width = math.prod(stage.size) // replicas
        if self.config.expert_parallel > 1:
            options.append(f"--expert_parallel={math.gcd(self.config.expert_parallel, width)}")
        return options


def _step_after_the_loss(run: Path) -> int:
    for event in read_events(run):
        if event["event"] == "recovery" and event["kind"] == "node lost":
            if event["source"] != "memory":
                log.warning("The job had no snapshot in memory to go on from. Is memory short?")
            return int(event["step"])
    raise _JobFailed("The job did not record the loss of its node.")


def _accusations(run: Path) -> list[dict[str, Any]]:
    audits = (event for event in read_events(run) if event["event"] == "audit")
    return [event for event in audits if event["result"] in ("failed", "undecided")]


def _require_accusation(run: Path, rank: int) -> None:
    """Where there are too few for a third opinion, it is enough that the rank is a suspect."""
    if not (found := _accusations(run)):
        raise _JobFailed(f"No audit found that rank {rank} was wrong.")
    named, is_decided = found[0]["ranks"], found[0]["result"] == "failed"
    if rank not in named or (is_decided and named != [rank]):
        raise _JobFailed(f"Only rank {rank} was made wrong. {found[0]['detail']}.")


def _in_words(size: tuple[int, int]) -> str:
    nodes, ranks = size[0], size[0] * size[1]
    return f"{ranks} rank{'s' * (ranks > 1)}" + (f" ({nodes} nodes)" if nodes > 1 else "")
