"""`olmo-resume prepare`."""

import argparse
import re
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING

from olmo_resume.commands.common import as_json, local_path, show

if TYPE_CHECKING:
    from olmo_resume.commands.prepare.result import Prepared

HELP = "make token files from text, chats or token ids, in JSON, CSV, Parquet, Arrow or text files"
EXAMPLE = """\
olmo-resume prepare corpus/*.jsonl.gz --tokenizer allenai/dolma2-tokenizer --output data
olmo-resume prepare fineweb/ --tokenizer gpt2 --output data --validation 0.1% --task 3/16
olmo-resume prepare chats.jsonl --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --output data"""


def _share(text: str) -> float:
    try:
        return float(text.removesuffix("%") + ("e-2" if text.endswith("%") else ""))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share, such as 0.01 or 1%") from None


def _task(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,5})/(\d{1,5})", text)
    if not match or int(match[1]) > int(match[2]) or not int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a task's number and a count, as in 3/16")
    return int(match[1]) % int(match[2]), int(match[2])  # An array may count from 0 or from 1.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", type=local_path, metavar="INPUT", help="a file, or a folder of them")
    add("--tokenizer", required=True, help="a tokenizer.json, a Hugging Face name, or `bytes`")
    add("--output", required=True, type=local_path, metavar="DIR", help="where the token files go")
    add(
        "--text-field",
        "--text-column",
        metavar="KEY",
        help="the JSON key or the column of the documents (text, messages, input_ids and the like)",
    )
    add(
        "--chat-template",
        metavar="TEMPLATE",
        help="for conversations: a .jinja file, or a tokenizer that has one (the tokenizer's own)",
    )
    add(
        "--add-tokens",
        nargs="+",
        action="extend",
        default=[],
        metavar="TOKEN",
        help="append these special tokens to the tokenizer, as for the turns of a new template",
    )
    add("--exclude", action="append", default=[], metavar="GLOB", help="leave out such files")
    add(
        "--allow-missing-shards",
        action="store_true",
        help="go on though some of the files numbered as train-00003-of-00008 are not there",
    )
    add(
        "--split",
        choices=("file", "paragraph", "line"),
        default="file",
        help="what one document of a plain text file is (file)",
    )
    add("--encoding", help="of files with no byte-order mark (UTF-8)")
    add("--eos-id", type=int, metavar="ID", help="the token that ends a document (the tokenizer's)")
    add(
        "--special-tokens",
        action="store_true",
        help="read a special token in a text, such as <|endoftext|>, as that token and not as text",
    )
    add(
        "--validation",
        type=_share,
        default=0.0,
        metavar="SHARE",
        help="hold this share of the documents out, as 0.01 or 1%%, and print their evaluator",
    )
    add(
        "--task",
        type=_task,
        default=(0, 1),
        metavar="I/N",
        help="do the Ith of N shares of the work, as one task of a job array",
    )
    add("--part-tokens", type=int, default=1 << 29, metavar="N", help="tokens a file (2**29)")
    add("--overwrite", action="store_true", help="replace token files that are already there")
    add("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    from olmo_resume.commands.prepare import prepare

    def report(prepared: "Prepared") -> None:
        if args.json:
            print(as_json(asdict(prepared), indent=None))
        else:
            _show(prepared, args.task[1])
        sys.stdout.flush()

    prepare(**{key: value for key, value in vars(args).items() if key != "json"}, report=report)
    return 0


def _show(prepared: "Prepared", tasks: int) -> None:
    show(*(f"# {line}" for line in prepared.listing()))
    if prepared.waiting_for:
        show(
            f"# This task is done. The token files appear, and the settings are printed, when "
            f"these are too: {', '.join(f'{task}/{tasks}' for task in prepared.waiting_for)}."
        )
        return
    if prepared.validation_paths:
        print(
            f"# Held out {prepared.validation_tokens:,} tokens in "
            f"{prepared.validation_documents:,} document(s)."
        )
    print(
        f"# Wrote {prepared.tokens:,} tokens from {prepared.documents:,} document(s) to "
        f"{len(prepared.paths):,} file(s). Put these settings in the config:"
    )
    print(prepared.config_lines())
