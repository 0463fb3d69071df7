"""`olmo-resume docs`."""

import argparse

from olmo_resume.commands.common import show
from olmo_resume.shipped import DOCS

HELP = "print a page of this version's manual, or list the pages"
EXAMPLE = "olmo-resume docs config"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "page",
        metavar="PAGE",
        nargs="?",
        type=lambda name: name.removeprefix("docs/").removesuffix(".md"),  # As pages link to it.
        choices=_pages(),
        help="one of %(choices)s",
    )


def run(args: argparse.Namespace) -> int:
    if args.page:
        show(*_lines(args.page))
    else:
        show(*(f"{page:20} {_lines(page)[0].lstrip('# ')}" for page in _pages()))
        show("", f"`olmo-resume docs PAGE` prints one. The files are in {DOCS.resolve()}.")
    return 0


def _pages() -> list[str]:
    return sorted(path.stem for path in DOCS.glob("*.md"))


def _lines(page: str) -> list[str]:
    return (DOCS / f"{page}.md").read_text("utf-8").splitlines()
