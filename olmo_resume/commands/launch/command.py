"""`olmo-resume launch`."""

import argparse
import logging
import math
import re
from contextlib import suppress

from olmo_resume.commands.common import local_path
from olmo_resume.errors import UserError
from olmo_resume.launch.endpoint import Endpoint
from olmo_resume.launch.protocol import Policy
from olmo_resume.launch.signed import Key

log = logging.getLogger(__name__)

HELP = """\
train, as one node of a job that recovers from lost ranks and nodes

It resumes the run in save_folder. After a failure the job goes on from a snapshot in memory, on
whichever nodes it has, with the same bits. Run the same command on every node."""
EXAMPLE = """\
olmo-resume launch tiny.yaml
olmo-resume launch --nnodes=6:8 --rdzv-endpoint=gpu1:29400 olmo2-7b-tuned.yaml"""
TAKES_OVERRIDES = True

_DEFAULT_PORT = 29400  # As torchrun's.
_MOST = 100_000  # Nodes, or ranks on one.
# torchrun's, which would otherwise be taken for settings.
_NOT_NEEDED = (
    "standalone",
    "node-rank",
    "master-addr",
    "master-port",
    "rdzv-backend",
    "rdzv-conf",
    "monitor-interval",
    "start-method",
    "signals-to-handle",
    "shutdown-timeout",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def option(name: str, **settings: object) -> None:
        parser.add_argument(f"--{name}", **settings)  # type: ignore[arg-type]
        if "-" in name:  # torchrun takes both spellings.
            hidden = {"help": argparse.SUPPRESS, "default": argparse.SUPPRESS}
            parser.add_argument(f"--{name.replace('-', '_')}", **settings | hidden)  # type: ignore[arg-type]

    defaults = Policy()
    parser.add_argument("config", metavar="CONFIG", help="a config file")
    option(
        "nnodes",
        type=_nodes,
        default=(1, 1),
        metavar="MIN[:MAX]",
        help="the fewest nodes to go on with, and the most to use (default: 1)",
    )
    option(
        "nproc-per-node",
        type=_ranks,
        metavar="N",
        help="ranks on this node (default: one for each GPU, or 1 with none)",
    )
    option(
        "rdzv-endpoint",
        type=_endpoint,
        metavar="HOST[:PORT]",
        help=f"where the nodes meet: one of them, and a free port (default port: {_DEFAULT_PORT})",
    )
    option("rdzv-id", default="", metavar="ID", help="refuse a job of another id at that endpoint")
    option(
        "local-addr",
        metavar="ADDRESS",
        help="where the others reach this node (default: where it reaches the endpoint from)",
    )
    option(
        "max-restarts",
        type=_whole,
        metavar="N",
        help="give up after so many failures (default: never, while the run gets further)",
    )
    option(
        "max-idle",
        type=_share,
        default=defaults.max_idle,
        metavar="SHARE",
        help="give up if the ranks that remain would be idle for more of each step (default: 1)",
    )
    for name, default, meaning in (
        ("node-timeout", defaults.silence_seconds, "after which a silent node is lost"),
        ("wait-for-nodes", defaults.wait_seconds, "to wait for more, when too few remain"),
        ("last-call", defaults.last_call_seconds, "to wait at the start, once MIN have come"),
    ):
        text = f"seconds {meaning} (default: {default:g})"
        option(name, type=_seconds, default=default, metavar="S", help=text)
    option(
        "snapshot-memory",
        type=_gigabytes,
        default=math.inf,
        metavar="GB",
        help="the most that this node's snapshots may take (default: what it can spare)",
    )
    option("script", type=local_path, metavar="FILE", help="your own entry script, for each rank")


def run(args: argparse.Namespace) -> int:
    from olmo_resume.commands.launch.node import Options, run_node

    for word in args.overrides:
        if (name := word.partition("=")[0]).removeprefix("--").replace("_", "-") in _NOT_NEEDED:
            raise UserError(f"launch does not need torchrun's {name}. Leave it out.")
    if args.nnodes[1] > 1 and not (args.rdzv_endpoint and args.rdzv_endpoint.port):
        raise UserError(
            "A job of several nodes needs a place to meet. Pass every node the same "
            f"--rdzv-endpoint=HOST:{_DEFAULT_PORT}, where HOST is one of them."
        )
    if args.script and not args.script.is_file():
        raise UserError(f"--script {args.script} is not a file. Check the path.")
    policy = Policy(
        min_nodes=args.nnodes[0],
        max_nodes=args.nnodes[1],
        max_restarts=args.max_restarts,
        max_idle=args.max_idle,
        last_call_seconds=args.last_call,
        wait_seconds=args.wait_for_nodes,
        silence_seconds=args.node_timeout,
    )
    says_itself = any(word.startswith("--try_load_latest_save") for word in args.overrides)
    resumes = [] if says_itself else ["--try_load_latest_save=true"]
    if resumes and {"--save_overwrite", "--save_overwrite=true"}.intersection(args.overrides):
        log.warning(
            "launch resumes any run in save_folder, in spite of --save_overwrite. To start over, "
            "add --try_load_latest_save=false."
        )
    run_node(
        Options(
            arguments=(args.config, *args.overrides, *resumes),
            script=args.script,
            ranks=args.nproc_per_node,
            endpoint=args.rdzv_endpoint or Endpoint("127.0.0.1", 0),
            job_name=args.rdzv_id,
            key=Key.of_job(alone=not (args.rdzv_endpoint and args.rdzv_endpoint.port)),
            local_address=args.local_addr,
            snapshot_bytes=args.snapshot_memory,
            policy=policy,
        )
    )


def _number(text: str, least: float, most: float, what: str) -> float:
    with suppress(ValueError):
        if least <= float(text) <= most:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not {what}")


def _seconds(text: str) -> float:
    return _number(text, 1, 1e6, "a number of seconds from 1 to 1,000,000")


def _share(text: str) -> float:
    return _number(text, 0, 1, "a share from 0 to 1")


def _gigabytes(text: str) -> float:
    return 1e9 * _number(text, 0, math.inf, "a number of GB")


def _whole(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _ranks(text: str) -> int | None:
    if text in ("auto", "gpu"):
        return None
    if not 0 < _whole(text) <= 1024:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of ranks from 1 to 1,024")
    return int(text)


def _nodes(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", text)
    if not (found and 0 < int(found[1]) <= int(found[2] or found[1]) <= _MOST):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of nodes, such as 8 or 6:8")
    return int(found[1]), int(found[2] or found[1])


def _endpoint(text: str) -> Endpoint:
    name = r"(?:[A-Za-z0-9_-]{1,63}\.)*[A-Za-z0-9_-]{1,63}\.?"
    found = re.fullmatch(rf"(?:\[([0-9a-fA-F:.]+)\]|({name}))(?::([0-9]{{1,5}}))?", text)
    if not found or int(found[3] or 0) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a host and a port, such as gpu1:29400")
    return Endpoint(found[1] or found[2], int(found[3] or _DEFAULT_PORT))
