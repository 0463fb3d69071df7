"""`olmo-resume report`."""

import argparse
from pathlib import Path

from olmo_resume.cli.output import as_json, as_size
from olmo_resume.errors import require
from olmo_resume.tracking.text import printable

HELP = "draw curves, resumes, spikes and variance on one HTML page that works offline"
EXAMPLE = "olmo-resume report runs/first runs/second --output report.html"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", type=Path, help="a run's save_folder")
    parser.add_argument(
        "--output", type=Path, default=Path("report.html"), help="the page (default: %(default)s)"
    )
    parser.add_argument(
        "--tokenizer",
        help="decodes the text of spikes: a tokenizer.json, a Hugging Face name or 'bytes' "
        "(default: the run's own)",
    )
    parser.add_argument("--json", action="store_true", help="also print the page's tables as JSON")


def run(args: argparse.Namespace) -> int:
    require("`report`", "plotly", "plotly")
    from olmo_resume.analysis.report.page import write_report

    output = args.output.expanduser()
    runs = write_report([folder.expanduser() for folder in args.runs], output, args.tokenizer)
    if args.json:
        print(as_json({"output": str(output), "runs": runs}))
    else:
        print(printable(f"Wrote {output} ({as_size(output.stat().st_size)})."))
    return 0
