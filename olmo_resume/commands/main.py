"""`olmo-resume COMMAND`: arguments in, messages and exit codes out."""

import argparse
import importlib
import keyword
import logging
import os
import signal
import sys
from collections.abc import Sequence
from types import ModuleType

from olmo_resume import __version__
from olmo_resume.commands.common import show_error
from olmo_resume.errors import OlmoResumeError, may_pass_by_itself

COMMANDS = (
    "init",
    "import",
    "prepare",
    "plan",
    "launch",
    "data",
    "inspect",
    "export",
    "gather",
    "average",
    "eval",
    "generate",
    "verify",
    "diff",
    "replay",
    "report",
    "status",
    "docs",
)
_ABOUT = "Tools around a trainer whose runs resume bit for bit, on any number of ranks."
_EPILOG = """\
to train:
  olmo-resume launch CONFIG.yaml [--key.sub=value ...]
  torchrun --nproc-per-node=2 -m olmo_resume.train CONFIG.yaml [--key.sub=value ...]

`olmo-resume COMMAND --help` shows a command's options and an example, and
`olmo-resume docs` has the manual."""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        module, args = _parse(arguments)
    except SystemExit as stop:  # argparse has printed the help or the mistake.
        return int(stop.code or 0)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("olmo_resume").setLevel(logging.INFO)
    try:
        code = module.run(args)
        sys.stdout.flush()
        return code
    except OlmoResumeError as error:
        return _fail(str(error), error.exit_code)
    except BrokenPipeError:
        # The reader, such as `head`, has what it wants. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        return _fail(f"{place}{error.strerror or error}.", 1 if may_pass_by_itself(error) else 2)
    except KeyboardInterrupt:
        return _fail("interrupted.", 128 + signal.SIGINT)


def _parse(arguments: list[str]) -> tuple[ModuleType, argparse.Namespace]:
    if arguments and arguments[0] in COMMANDS:
        module = command_module(arguments[0])
        parser = _parser(f"olmo-resume {arguments[0]}", module.HELP, _example(module))
        module.add_arguments(parser)
        if not getattr(module, "TAKES_OVERRIDES", False):
            return module, parser.parse_args(arguments[1:])
        parser.usage = parser.format_usage()[len("usage: ") :].rstrip() + " [--key.sub=value ...]"
        args, overrides = parser.parse_known_args(arguments[1:])
        args.overrides = overrides
        return module, args

    parser = _parser("olmo-resume", _ABOUT, _EPILOG)
    parser.add_argument("--version", action="version", version=f"olmo-resume {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name in COMMANDS:
        commands.add_parser(
            name, help=command_module(name).HELP.partition("\n")[0].replace("%", "%%")
        )
    if arguments and not arguments[0].startswith("-"):
        from olmo_resume.config.reading.suggest import nearest

        close = nearest(arguments[0], COMMANDS)
        advice = f"Did you mean {close}?" if close else f"The commands are {', '.join(COMMANDS)}."
        parser.error(f"{arguments[0]!r} is not a command. {advice}\n\n{_EPILOG}")
    parser.parse_args(arguments)
    parser.print_help(sys.stderr)
    raise SystemExit(2)


def command_module(command: str) -> ModuleType:
    folder = f"{command}_" if keyword.iskeyword(command) else command
    return importlib.import_module(f"olmo_resume.commands.{folder}.command")


def _parser(name: str, description: str, epilog: str) -> argparse.ArgumentParser:
    # With abbreviations, the override `--st` could be taken for the option `--steps`.
    return argparse.ArgumentParser(
        name,
        description=description,
        epilog=epilog,
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def _example(module: ModuleType) -> str:
    return "example:\n" + "\n".join(f"  {line.strip()}" for line in module.EXAMPLE.splitlines())


def _fail(message: str, exit_code: int) -> int:
    show_error(message)
    return exit_code
