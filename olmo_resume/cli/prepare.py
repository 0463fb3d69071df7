"""`olmo-resume prepare`."""

import argparse
from dataclasses import asdict

from olmo_resume.cli.common import as_json, local_path

HELP = "tokenize text or JSONL files (also gz and zst) into token files"
EXAMPLE = "olmo-resume prepare corpus/*.jsonl.gz --tokenizer allenai/dolma2-tokenizer --output data"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", type=local_path, metavar="INPUT", help="a file, or a folder of them")
    add("--tokenizer", required=True, help="a tokenizer.json, a Hugging Face name, or `bytes`")
    add("--output", required=True, type=local_path, metavar="DIR", help="where the token files go")
    add("--text-field", default="text", metavar="KEY", help="the JSON key of the text (text)")
    add(
        "--split",
        choices=("file", "paragraph", "line"),
        default="file",
        help="what one document of a plain text file is (file)",
    )
    add("--encoding", help="of files with no byte-order mark (UTF-8)")
    add("--eos-id", type=int, metavar="ID", help="the token that ends a document (the tokenizer's)")
    add("--part-tokens", type=int, default=1 << 29, metavar="N", help="tokens a file (2**29)")
    add("--overwrite", action="store_true", help="replace token files that are already there")
    add("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    from olmo_resume.tools.prepare import prepare

    prepared = prepare(
        args.inputs,
        args.tokenizer,
        args.output,
        text_field=args.text_field,
        split=args.split,
        encoding=args.encoding,
        eos_id=args.eos_id,
        part_tokens=args.part_tokens,
        overwrite=args.overwrite,
    )
    if args.json:
        print(as_json(asdict(prepared), indent=None))
        return 0
    print(
        f"# Wrote {prepared.tokens:,} tokens from {prepared.documents:,} document(s) to "
        f"{len(prepared.paths):,} file(s). Put these settings in the config:"
    )
    print(prepared.config_lines())
    return 0
