"""`prepare` beside bare `tokenizers.encode_batch` on the same cores, and its memory as input grows.

Ours is the whole command: Python's start, reading, tokenizing and writing to the disk. The peer's
time is that of its calls alone, on texts that are already in memory. The two take turns.
"""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import pyarrow
import tokenizers
from pyarrow import parquet

BATCH = 1000
# A child's ru_maxrss starts from its parent's, so it reports its own peak.
COMMAND = """
import sys
from olmo_resume.commands.main import main
code = main(sys.argv[1:])
sys.stderr.write(open("/proc/self/status").read())
sys.exit(code)
"""


def documents(megabytes: float) -> Iterator[str]:
    """Paragraphs of Python's manual and source, in documents of about a web page's length."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    texts = [*topics.values(), *(path.read_text("utf-8", "replace") for path in modules)]
    paragraphs = [" ".join(part.split()) for text in texts for part in text.split("\n\n")]
    paragraphs, draw, left = list(filter(None, paragraphs)), random.Random(0), megabytes * 1e6
    while left > 0:
        yield (text := "\n".join(draw.choices(paragraphs, k=1 + int(draw.expovariate(1 / 16)))))
        left -= len(text)


def write(path: Path, texts: list[str]) -> Path:
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.table({"text": texts}), path)
    else:
        with path.open("w") as file:
            file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
    return path


def ours(corpus: Path, tokenizer: Path) -> tuple[float, float, int]:
    """Seconds, peak resident MB, and tokens without the EOS."""
    with tempfile.TemporaryDirectory(dir=corpus.parent) as output:
        arguments = ["prepare", corpus, "--tokenizer", tokenizer, "--output", output, "--json"]
        began = time.perf_counter()
        done = subprocess.run([sys.executable, "-c", COMMAND, *arguments], capture_output=True)
        seconds = time.perf_counter() - began
    if done.returncode:
        sys.exit(done.stderr.decode())
    result, peak = json.loads(done.stdout), re.search(rb"VmHWM:\s*(\d+)", done.stderr)
    return seconds, int(peak[1]) * 1024 / 1e6, result["tokens"] - result["documents"]


def bare(texts: list[str], tokenizer: Path) -> tuple[float, int]:
    backend, seconds, tokens = tokenizers.Tokenizer.from_file(str(tokenizer)), 0.0, 0
    for start in range(0, len(texts), BATCH):
        began = time.perf_counter()
        encodings = backend.encode_batch(texts[start : start + BATCH], add_special_tokens=False)
        seconds += time.perf_counter() - began
        tokens += sum(map(len, encodings))
    return seconds, tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=60, help="of text; a tenth runs too")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--formats", nargs="+", default=["jsonl"], choices=["jsonl", "parquet"])
    parser.add_argument("--tokenizer", type=Path, help="a tokenizer.json (default: train a BPE)")
    options = parser.parse_args()
    texts, tenth = (list(documents(options.megabytes / each)) for each in (1, 10))
    print(f"{options.megabytes:g} MB of text, on {len(os.sched_getaffinity(0))} cores.")
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = options.tokenizer or Path(scratch, "tokenizer.json")
        if not options.tokenizer:
            trained = tokenizers.ByteLevelBPETokenizer()
            trained.train_from_iterator(tenth, 32_000, 2, False, ["<|endoftext|>"])
            trained.save(str(tokenizer))
        for form in options.formats:
            corpus, ratios, peaks = write(Path(scratch, f"large.{form}"), texts), [], []
            for _ in range(options.rounds):
                peer_seconds, expected = bare(texts, tokenizer)
                seconds, peak, tokens = ours(corpus, tokenizer)
                if tokens != expected:
                    sys.exit(f"prepare gave {tokens:,} tokens, and the peer {expected:,}.")
                ratios.append(peer_seconds / seconds)
                peaks.append(peak)
            small = ours(write(Path(scratch, f"small.{form}"), tenth), tokenizer)[1]
            print(
                f"{form}: {statistics.median(ratios):.2f} of the peer's speed "
                f"({min(ratios):.2f} to {max(ratios):.2f}), {tokens / seconds:,.0f} tokens/s.\n"
                f"{form}: peak memory {max(peaks):.0f} MB, and {small:.0f} MB on a tenth of the "
                f"input: {max(peaks) / small:.2f} times."
            )
        record = write(Path(scratch, "record.jsonl"), ["\n".join(texts)[:16_000_000]])
        size, peak = record.stat().st_size / 1e6, ours(record, tokenizer)[1]
        print(f"One JSONL record of {size:.0f} MB: peak memory {peak:.0f} MB.")


if __name__ == "__main__":
    main()
