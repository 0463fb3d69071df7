"""One job from its start to its exit code, with every ending reported."""

import ctypes
import faulthandler
import gc
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

import torch

from olmo_resume.config import TrainConfig
from olmo_resume.distributed.determinism import choose_kernels, keep_freed_memory
from olmo_resume.distributed.world import World, join_world
from olmo_resume.errors import ConfigError, OlmoResumeError, StorageError, machine_fault
from olmo_resume.launch import attempt
from olmo_resume.launch.launcher import (
    is_restartable,
    note_checkpoint,
    say_after_torchrun,
    tell_launcher,
)
from olmo_resume.launch.left_out import node_name
from olmo_resume.launch.protocol import WOULD_RECUR
from olmo_resume.launch.stopping import StopWatcher
from olmo_resume.launch.watchdog import Watchdog
from olmo_resume.resume.plan import Kind
from olmo_resume.resume.repair import ChangeIsAhead
from olmo_resume.runs.recorder import Recorder
from olmo_resume.trainer.audit.repair import StartAgain
from olmo_resume.trainer.job import Extension, Job
from olmo_resume.trainer.loop import STOP_AT, Ending, Loop
from olmo_resume.trainer.start import Start

log = logging.getLogger(__name__)

_SECONDS_TO_JOIN = 120.0  # Beyond hang_timeout.
_PR_SET_PDEATHSIG = 1


class Crash(Exception):
    """A failure that has been reported. The process group cannot be trusted to close."""

    def __init__(self, exit_code: int) -> None:
        self.exit_code = exit_code


def run_job(config: TrainConfig, watcher: StopWatcher, extensions: Sequence[Extension] = ()) -> int:
    _die_with_launcher()
    _require_own_gpu(config)
    prepare_process(config)
    seconds = config.hang_timeout + _SECONDS_TO_JOIN
    faulthandler.dump_traceback_later(min(2 * seconds, 1e9), exit=True, file=2)  # Until watched.
    with join_world(seconds, watched=True) as world:
        if world.device.type == "cpu":
            keep_freed_memory()
        return _Supervisor(config, world, watcher, extensions).run()


def share_error(error: OlmoResumeError) -> None:
    """Join the job only to tell the other nodes that this one has no config."""
    with join_world(_SECONDS_TO_JOIN) as world, suppress(OlmoResumeError):
        world.raise_first(error)


def _die_with_launcher() -> None:
    """Ranks would outlive a torchrun that is killed, and train on beside its successor."""
    if "TORCHELASTIC_RUN_ID" in os.environ and sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _require_own_gpu(config: TrainConfig) -> None:
    """One that has fallen off the bus is the node's fault. Later checks would blame the user, and
    so end the job for good, or would go on with a CPU and other bits."""
    launched = attempt.current()
    wants_cpu = config.distributed_strategy == "single" and config.single.device == "cpu"
    if launched is None or wants_cpu or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return
    if (count := torch.cuda.device_count()) <= int(os.environ["LOCAL_RANK"]) < launched.gpus:
        attempt.report_culprit(int(os.environ["RANK"]))
        raise OlmoResumeError(
            f"Node {node_name()} had {launched.gpus} GPU(s), and now shows {count}. Check them."
        )


def prepare_process(config: TrainConfig) -> None:
    """Whatever must be settled before the device is first used."""
    choose_kernels(deterministic=config.determinism != "off")
    wanted = config.single.device if config.distributed_strategy == "single" else "auto"
    if wanted == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["HIP_VISIBLE_DEVICES"] = ""
    elif wanted == "cuda" and not torch.cuda.is_available():
        raise ConfigError("single.device is cuda, but torch sees no GPU. Set it to auto or cpu.")


class _Supervisor:
    """Runs the job under the watchdog, and turns its ending into a status and an exit code."""

    def __init__(
        self,
        config: TrainConfig,
        world: World,
        watcher: StopWatcher,
        extensions: Sequence[Extension],
    ) -> None:
        self._config = config
        self._world = world
        self._watcher = watcher
        self._recorder = Recorder(config, world, on_status=tell_launcher)
        self._watchdog = Watchdog(world, config.hang_timeout, self._report_failure)
        self._extensions = extensions
        self._job: Job | None = None
        self._all_ranks_agree = True  # Until this rank meets an error that others have not.

    @property
    def _step(self) -> int:
        return self._job.state.progress.step if self._job else 0

    def run(self) -> int:
        with ExitStack() as cleanup:
            try:
                return self._run(cleanup)
            except Exception as error:
                if isinstance(error, OlmoResumeError) and self._all_ranks_agree:
                    error = machine_fault(error) or error
                    self._report_failure(str(error), error.exit_code)
                    return error.exit_code
                report = self._watchdog.explain(machine_fault(error) or error)
                if isinstance(error, torch.OutOfMemoryError):
                    report += "\nLower device_train_microbatch_size, or set fused_loss."
                self._report_failure(report)
                raise Crash(self._watchdog.exit_code) from error
            finally:
                self._recorder.close()

    def _run(self, cleanup: ExitStack) -> int:
        world = self._world
        with self._watchdog:
            world.raise_first(None)  # Meets `share_error`.
            try:
                ending = self._train_and_repair(cleanup)
            except OlmoResumeError:
                self._all_ranks_agree = self._watchdog.all_ranks_failed()
                if self._all_ranks_agree:
                    self._keep_last_save()
                raise
            spare_seconds = world.broadcast(self._watcher.seconds_to_spare())
        if ending is not None and ending.state == "paused":
            assert self._job is not None
            with suppress(StorageError):  # The next attempt takes up the uploads.
                self._job.checkpointer.close(0)
            return attempt.GOES_ON
        if ending is not None:
            self._report(ending.state, ending.reason)
            log.info("%s at step %d: %s.", ending.state.title(), self._step, ending.reason)
        assert self._job is not None
        signalled = ending is not None and ending.reason.startswith("received")
        preempted = ending is not None and ending.state == "preempted"
        farewell = self._how_to_go_on() if signalled and self._recorder.is_open else None
        if farewell:  # Now, as torchrun may not wait for the uploads.
            say_after_torchrun(farewell)
        # To an elastic job's other nodes, 0 would mean that the work is done.
        exit_code = attempt.GOES_ON if preempted and signalled and is_restartable() else 0
        try:  # A job that is to be requeued must end before Slurm ends it.
            self._job.checkpointer.close(spare_seconds if preempted else None)
        except StorageError as error:
            if not preempted:
                raise
            log.error("%s", error)
            exit_code = exit_code or error.exit_code
            self._recorder.status("preempted", self._step, str(error), exit_code=exit_code)
        if farewell:
            log.info("%s", farewell)
        return exit_code

    def _how_to_go_on(self) -> str:
        flag = "" if self._config.try_load_latest_save else " with --try_load_latest_save"
        return (
            f"Step {self._step} is saved in {self._config.save_folder}. "
            f"To resume, run the same command{flag}."
        )

    def _train_and_repair(self, cleanup: ExitStack) -> Ending | None:
        """A repair takes further starts, in these same processes, to repeat the run's own."""
        config, world = self._config, self._world
        with world.raise_on_all_ranks():
            self._watcher.configure(config, Path(config.save_folder), world.rank)
        ahead: ChangeIsAhead | None = None  # The config's changes wait for its step.
        while True:
            try:
                ending = self._train(
                    ahead.settings_until_then(config) if ahead else config, cleanup
                )
                if not ahead or self._step < ahead.step or (ending and ending.reason != STOP_AT):
                    return ending
                reason = "the run's settings change here"
                self._recorder.event("stop", self._step, state="stopped", reason=reason)
                ahead = None
            except ChangeIsAhead as found:
                if ahead:
                    raise found.refusal() from None
                ahead = found.with_traceback(None)
                log.info("The steps up to %d are trained again as they were first.", ahead.step)
            except StartAgain:
                pass
            self._close_job(cleanup)
            config = replace(config, try_load_latest_save=True)

    def _close_job(self, cleanup: ExitStack) -> None:
        assert self._job is not None
        with suppress(StorageError):  # The next start takes up the uploads.
            self._job.checkpointer.close(0)
        self._recorder.close()
        cleanup.close()
        self._job, self._recorder = None, Recorder(self._config, self._world, tell_launcher)
        gc.collect()  # So that the device never holds two models.

    def _train(self, config: TrainConfig, cleanup: ExitStack) -> Ending | None:
        """Build, resume or begin, and loop. None means that there was nothing to train."""
        world = self._world
        job = self._job = Job(
            config,
            world,
            recorder=self._recorder,
            watcher=self._watcher,
            beat=self._watchdog.beat,
            cleanup=cleanup,
            extensions=self._extensions,
        )
        job.store.after_commit = note_checkpoint
        plan = Start(job).run()
        if plan.kind is Kind.DONE:
            self._recorder.status(plan.ending or "finished", self._step, "it had already ended")
            return None
        if config.force_save_unsharded and not attempt.trained_before():
            job.checkpointer.save_unsharded()
        if config.dry_run:
            log.info("The dry run is complete.")
            return None
        with closing(Loop(job)) as loop:
            return loop.train()

    def _keep_last_save(self) -> None:
        """Every rank has met the same error, so they can still finish what they had begun."""
        if self._job is not None:
            self._recorder.write_row()
            with suppress(OlmoResumeError):
                self._job.checkpointer.wait()
            self._job.checkpointer.record_notices()

    def _report_failure(self, report: str, exit_code: int | None = None) -> None:
        exit_code = exit_code or self._watchdog.exit_code
        self._recorder.console.close()
        log.error("%s", report)
        reason = report.partition("\n")[0]
        if attempt.current() and exit_code not in WOULD_RECUR:  # The agents say if the run fails.
            attempt.report_status("failed", self._step, reason, exit_code)
        else:
            self._report("failed", reason, exit_code=exit_code)

    def _report(self, state: str, reason: str, **fields: int) -> None:
        self._recorder.event("stop", self._step, state=state, reason=reason)
        self._recorder.status(state, self._step, reason, **fields)
