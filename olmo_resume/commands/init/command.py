"""`olmo-resume init`."""

import argparse
from pathlib import Path

from olmo_resume.commands.common import local_path, show
from olmo_resume.config.printed import shell_path
from olmo_resume.shipped import CONFIGS

HELP = "write a shipped config, sample token files or the Slurm scripts; overwrites nothing"
EXAMPLE = """olmo-resume init first-run
olmo-resume init big-run --config olmo2-7b-tuned"""

_TINY = "tiny"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", type=local_path, nargs="?", default=Path(), help="default: here")
    add("--slurm", action="store_true", help="write the Slurm scripts, into DIR/scripts/slurm/")
    one_of = parser.add_mutually_exclusive_group().add_argument
    one_of(
        "--config",
        metavar="NAME",
        type=lambda name: name.removeprefix("configs/").removesuffix(".yaml"),
        choices=sorted(path.stem for path in CONFIGS.glob("*.yaml")),
        help="write this config, and those that it extends: %(choices)s. tiny, the default, "
        "comes with sample token files, and the others with the Slurm scripts",
    )
    one_of("--data-only", action="store_true", help="write data/tiny/, which tiny trains on")


def run(args: argparse.Namespace) -> int:
    from olmo_resume.commands.init.starter import write_config, write_sample_data, write_slurm

    folder = args.folder
    name = args.config or (None if args.data_only or args.slurm else _TINY)
    if args.data_only or name == _TINY:
        show(f"The token files are in {write_sample_data(folder)}.")
    if args.slurm or name not in (None, _TINY):
        show(f"The Slurm scripts are in {write_slurm(folder)}.")
    if name:
        config = write_config(folder, name)
        purpose, commands = _first_commands(name)
        if folder.resolve() != Path.cwd():
            commands = [f"cd {shell_path(folder)}", *commands]
        show(f"The config is {config}. {purpose}:", "", *(f"  {line}" for line in commands))
    return 0


def _first_commands(name: str) -> tuple[str, list[str]]:
    if name == _TINY:
        return "To train on two ranks, stop halfway, and go on with one", [
            f"torchrun --nproc-per-node=2 -m olmo_resume.train {name}.yaml --stop_at=30",
            f"python -m olmo_resume.train {name}.yaml --load_path=runs/tiny/latest",
        ]
    return "To check it, and train on your token files", [
        f"olmo-resume plan {name}.yaml",
        f"sbatch --nodes=8 --gpus-per-node=8 scripts/slurm/train.sbatch {name}.yaml "
        "'--data.paths=${path.glob:/data/tokens/*.npy}'",
    ]
