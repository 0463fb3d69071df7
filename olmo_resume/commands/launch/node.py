"""Sets a node up, runs its agent, and reports how the job ended."""

import gc
import importlib
import logging
import os
import runpy
import signal
import socket
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from olmo_resume import __version__
from olmo_resume.config import TrainConfig, config_to_dict, load_config
from olmo_resume.config.validate import check_trainable
from olmo_resume.errors import ConfigError, OlmoResumeError, UserError
from olmo_resume.launch.endpoint import Endpoint, claim_name, is_own_address
from olmo_resume.launch.events import recovery_events
from olmo_resume.launch.forks import ForkServer
from olmo_resume.launch.launcher import keep_showing_life, note_end, tell_launcher
from olmo_resume.launch.left_out import left_out
from olmo_resume.launch.local import PRELOADED
from olmo_resume.launch.protocol import Node, Order, Policy, Report
from olmo_resume.launch.signed import Key
from olmo_resume.launch.stopping import SIGNALS
from olmo_resume.runs import history
from olmo_resume.runs.runlog import RunLog
from olmo_resume.runs.sinks.console import setup_logging
from olmo_resume.storage.files import Lock, locking
from olmo_resume.storage.links import LOCK

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    arguments: tuple[str, ...]  # The config file and its overrides.
    script: Path | None
    ranks: int | None  # None: one for each GPU.
    endpoint: Endpoint  # Port 0 is any that is free.
    job_name: str
    key: Key
    local_address: str | None
    snapshot_bytes: float
    policy: Policy


class Settings(NamedTuple):
    """What a job's nodes must have in common."""

    versions: dict[str, str]
    config: dict[str, Any]


class _Signals:
    """Notes the first request to stop. Any number may follow."""

    def __init__(self) -> None:
        self.first: int | None = None
        for number in SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._note)

    def _note(self, number: int, _frame: object) -> None:
        self.first = self.first or number


def run_node(options: Options) -> NoReturn:
    logging.getLogger().handlers.clear()  # Its lines stand among the ranks', so they look alike.
    setup_logging(0)
    try:
        exit_code = _run(options)
    except OlmoResumeError as error:
        log.error("%s", error)
        exit_code = error.exit_code
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(exit_code)  # Python's own exit would wait on, or be aborted by, a thread in the store.


def _run(options: Options) -> int:
    if options.local_address and not is_own_address(options.local_address):
        raise UserError(
            f"--local-addr {options.local_address} is no address of this host. Correct it, or "
            "leave it out."
        )
    listener = options.endpoint.claim()
    if listener:
        options = replace(
            options, endpoint=replace(options.endpoint, port=listener.getsockname()[1])
        )
    name, name_holder = claim_name(options.endpoint, options.local_address)
    try:
        config = _read_config(options)
        _import_trainer()
        signals = _Signals()  # Until here a signal ends the node, which has nothing to save.
        entry = partial(_run_rank, options.script, options.arguments)
        forks = ForkServer(entry, not_inherited=[each for each in (listener, name_holder) if each])
        try:
            end = _join(options, config, name, listener, forks, lambda: signals.first)
        finally:
            forks.close()
    except OlmoResumeError as error:
        if listener:  # The job ends with it.
            tell_launcher("failed", 0, str(error), exit_code=error.exit_code)
            note_end(error.exit_code)
        raise
    if end is None:
        log.info("Node %s has left the job.", name)
        return 0
    if end.reason:
        log.error("%s", end.reason)
    if listener:
        if end.reason:
            _record_failure(config, end)
        note_end(end.exit_code)
    elif end.exit_code and not end.reason:
        log.error("The job has failed. The node with rank 0 shows why.")
    return end.exit_code


def _read_config(options: Options) -> TrainConfig | None:
    try:
        config = load_config(options.arguments[0], options.arguments[1:])
        check_trainable(config)
    except UserError:
        if options.script:  # What its arguments mean is its own affair.
            return None
        raise
    return config


def _import_trainer() -> None:
    """Do once what every rank of every attempt would. No device may be touched before a fork."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # As torchrun. `threads` sets the trainer's.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    gc.disable()
    for module in PRELOADED:
        importlib.import_module(module)
    gc.freeze()  # A collection in a rank would copy every page of these objects.
    gc.enable()


def _run_rank(script: Path | None, arguments: tuple[str, ...]) -> None:
    """As Python would run the script, or `-m olmo_resume.train`."""
    sys.argv = [str(script or "olmo_resume.train"), *arguments]
    if script:
        sys.path.insert(0, str(script.resolve().parent))
        runpy.run_path(str(script), run_name="__main__")
    else:
        importlib.import_module("olmo_resume.train").run()


def _join(
    options: Options,
    config: TrainConfig | None,
    name: str,
    listener: socket.socket | None,
    forks: ForkServer,
    received: Callable[[], int | None],
) -> Order | None:
    """Take part in the job. Return its last order, or None if it goes on without this node."""
    import torch
    import torch.distributed as dist

    from olmo_resume.checkpoint.memory.server import SnapshotServer
    from olmo_resume.commands.launch.layout import busy_share, busy_share_when_fitted, fitted_to
    from olmo_resume.launch.agent import NodeAgent, NodeParts
    from olmo_resume.launch.coordinator import Coordinator
    from olmo_resume.launch.rendezvous import (
        Host,
        Membership,
        agree_on_job,
        is_under_way,
        open_store,
    )

    endpoint = options.endpoint
    policy = options.policy
    key = options.key
    hosts = listener is not None
    try:
        store = open_store(endpoint, listener, policy.start_seconds, lambda: bool(received()))
        settings = _settings_of(config)
        token, hosts_settings = agree_on_job(store, key, options.job_name, settings, hosts=hosts)
        if is_under_way(store, key):
            _check_settings(settings, hosts_settings)
        address = options.local_address or endpoint.own_address()
        snapshots = SnapshotServer(endpoint.listen(0, address), token, options.snapshot_bytes)
        is_single = config is not None and config.distributed_strategy == "single"
        gpus = torch.cuda.device_count()
        ranks = options.ranks or (1 if is_single else gpus or 1)
        node = Node(uuid.uuid4().hex, name, address, snapshots.port, ranks)
        host = None
        if hosts:
            keep_showing_life()
            fixed = config is not None and config.determinism == "fixed"
            coordinator = Coordinator(
                node,
                policy,
                busy_share(config),
                busy_when_fitted=busy_share_when_fitted(config),
                keeps_shape=fixed,
                takes_snapshots=config is None or config.recovery.interval is not None,
                now=time.time(),
            )
            host = Host(store, key, endpoint, policy, coordinator)
        report = Report(node, left_out=left_out(config.save_folder) if config else {})
        membership = Membership(store, key, report, policy, host)
    except dist.DistError as error:
        raise OlmoResumeError(
            f"No job answers at --rdzv-endpoint {endpoint} ({str(error).splitlines()[0]}). Check "
            "that its first node runs, and that no other program has that port."
        ) from None
    parts = NodeParts(
        arguments=options.arguments,
        config=config,
        fitted_config=partial(fitted_to, config),
        endpoint=endpoint,
        policy=policy,
        membership=membership,
        forks=forks,
        snapshots=snapshots,
        gpus=gpus,
        hosts=hosts,
        received=received,
    )
    return NodeAgent(parts).run_to_the_end()


def _settings_of(config: TrainConfig | None) -> Settings:
    versions = {name: metadata.version(name) for name in ("torch", "numpy")}
    return Settings(
        versions | {"olmo_resume": __version__}, config_to_dict(config) if config else {}
    )


def _check_settings(own: Settings, hosts: Settings) -> None:
    """The ranks would refuse these too, and so end a job that this node only meant to join."""
    from olmo_resume.trainer.preflight.ranks import differences_between_nodes

    for name, version in own.versions.items():
        if version != hosts.versions[name]:
            raise UserError(
                f"This node has {name} {version}, and the job has {hosts.versions[name]}. Start "
                "every node from the same environment or image."
            )
    for change in differences_between_nodes(hosts.config, own.config):
        raise ConfigError(
            f"This node has {change.key} = {change.new!r}, and the job has {change.old!r}. Start "
            "every node with the same config file and overrides."
        )


def _record_failure(config: TrainConfig | None, end: Order) -> None:
    """Say in the status what the ranks were not there to say."""
    tell_launcher("failed", end.last_step, end.reason, exit_code=end.exit_code)
    if config is None or end.began is None:  # The folder never was this job's.
        return
    folder = Path(config.save_folder)
    with suppress(OSError, OlmoResumeError), locking(folder / LOCK) as lock:
        if lock is not Lock.BUSY:
            status = history.read_status(folder) or {}
            kept = {key: status[key] for key in status.keys() - {"state", "step", "reason", "time"}}
            run_log = RunLog(folder)
            for event in recovery_events(
                end.interruptions, step=end.last_step, now=time.time(), source=None, ranks=0
            ):
                run_log.event("recovery", end.last_step, **event)
            run_log.event("stop", end.last_step, state="failed", reason=end.reason)
            run_log.status(
                "failed", end.last_step, end.reason, **kept | {"exit_code": end.exit_code}
            )
            run_log.close()
