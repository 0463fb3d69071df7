"""`olmo-resume init`."""

import argparse
from pathlib import Path

from olmo_resume.commands.common import local_path

HELP = "write a small config and sample token files, ready to train; overwrites nothing"
EXAMPLE = "olmo-resume init first-run"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", type=local_path, nargs="?", default=Path(), help="default: here")
    add("--data-only", action="store_true", help="write only data/tiny/, for configs/tiny.yaml")


def run(args: argparse.Namespace) -> int:
    from olmo_resume.commands.init.starter import DATA_FOLDER, write_sample_data, write_starter
    from olmo_resume.config.printed import shell_path

    folder = args.folder
    if args.data_only:
        print(f"The token files are in {write_sample_data(folder)}.")
        return 0
    config = write_starter(folder)
    train = f"-m olmo_resume.train {config.name}"
    print(f"The config is {config}, and its token files are in {folder / DATA_FOLDER}.")
    print("To train on two ranks, stop halfway, and go on with one:\n")
    if folder.resolve() != Path.cwd():
        print(f"  cd {shell_path(folder)}")
    print(f"  torchrun --nproc-per-node=2 {train} --stop_at=30")
    print(f"  python {train} --load_path=runs/tiny/latest")
    return 0
