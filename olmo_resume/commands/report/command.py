"""`olmo-resume report`."""

import argparse

from olmo_resume.commands.common import as_size, local_path, show_error, show_result
from olmo_resume.errors import UserError, require
from olmo_resume.runs.history import in_words, require_logs

HELP = "compare runs on one HTML page that works offline: settings, scores, curves and spikes"
EXAMPLE = "olmo-resume report runs/first runs/second --output report.html"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", metavar="RUN", nargs="+", type=local_path, help="a run's save_folder")
    add("--output", type=local_path, default="report.html", help="the page (default: %(default)s)")
    add(
        "--tokenizer",
        help="decodes the text of spikes: a tokenizer.json, a Hugging Face name or 'bytes' "
        "(default: the run's own)",
    )
    add("--json", action="store_true", help="also print the page's tables as JSON")


def run(args: argparse.Namespace) -> int:
    require("`report`", "plotly", "plotly")
    from olmo_resume.commands.report.page import write_report

    folders, exit_code = [], 0
    for folder in args.runs:
        try:
            require_logs(folder)
            folders.append(folder)
        except UserError as error:  # One that has not begun must not hide the others.
            show_error(str(error))
            exit_code = error.exit_code
    if not folders:
        return exit_code
    runs = write_report(folders, args.output, args.tokenizer)
    lines = [f"Wrote {args.output} ({as_size(args.output.stat().st_size)})."]
    for each in runs:
        if missing := each["missing_steps"]:
            lines.append(f"{each['name']}: the rows of {in_words(missing)} are missing.")
    show_result({"output": args.output, "runs": runs}, lines, json=args.json)
    return exit_code
