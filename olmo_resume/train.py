"""Train an OLMo-style model, or continue one.

    torchrun --nproc-per-node=N -m olmo_resume.train CONFIG.yaml [--key.sub=value ...]

Under plain `python` it runs as one rank. Any config key can be overridden, for example:

    --try_load_latest_save    continue from this run's newest good checkpoint, if it has one
    --load_path=PATH          start from that checkpoint or run folder, ours or classic OLMo's
    --stop_at=N               save and stop after step N

Exit codes: 0 finished, or stopped with a save; 1 crash or storage fault; 2 a mistake in the
config or input; 3 a fault of training that would recur; 75 signalled, in a restartable job.
"""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from olmo_resume.errors import OlmoResumeError, UserError, machine_fault
from olmo_resume.launch import attempt
from olmo_resume.launch.launcher import tell_launcher
from olmo_resume.launch.stopping import StopWatcher

if TYPE_CHECKING:
    from olmo_resume.trainer.job import Extension

log = logging.getLogger("olmo_resume.train")


def main(argv: Sequence[str] | None = None, extensions: Sequence["Extension"] = ()) -> int:
    """Run this rank of a training job, and return its exit code."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if not arguments or arguments[0] in ("-h", "--help"):
        print(__doc__, file=sys.stdout if arguments else sys.stderr)
        return 0 if arguments else 2
    watcher = StopWatcher()  # Before the slow imports, so that an early signal is not lost.

    from olmo_resume.config import load_config
    from olmo_resume.config.validate import check_trainable
    from olmo_resume.runs.sinks.console import setup_logging

    setup_logging(int(os.environ.get("RANK", 0)))
    try:
        if arguments[0].startswith("--"):
            raise UserError(f"The config file comes first, before {arguments[0].split('=')[0]}.")
        config = attempt.config_for(arguments) or load_config(arguments[0], arguments[1:])
        check_trainable(config)
    except OlmoResumeError as error:
        _report(error)
        _tell_other_nodes(error)
        return error.exit_code

    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch reads it once: faster large tensors.
    # What is imported stays for good, so no garbage collection need look at it, now or later.
    gc.disable()
    from olmo_resume.trainer.main import Crash, run_job

    gc.freeze()
    gc.enable()

    try:
        return run_job(config, watcher, extensions)
    except OlmoResumeError as error:
        _report(error)
        return error.exit_code
    except Crash as crash:
        return crash.exit_code
    except (OSError, RuntimeError) as error:
        if (fault := machine_fault(error)) is None:
            raise
        _report(fault)
        return fault.exit_code


def _report(error: OlmoResumeError) -> None:
    log.error("%s", error)
    tell_launcher("failed", 0, str(error), exit_code=error.exit_code)


def _tell_other_nodes(error: OlmoResumeError) -> None:
    """They may have read the config well, and be waiting for this one."""
    if os.environ.get("LOCAL_WORLD_SIZE") not in (None, os.environ.get("WORLD_SIZE")):
        from olmo_resume.trainer.main import share_error

        with suppress(RuntimeError, OlmoResumeError):
            share_error(error)


def run() -> NoReturn:
    """The entry point of the scripts."""
    code = main()
    # All is saved and closed. Python's own exit could still wait for good on a collective that a
    # crash left open, or be aborted by a thread of gloo's, and so turn a success into a failure.
    if code != 1:
        atexit._run_exitfuncs()
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code)


if __name__ == "__main__":
    run()
