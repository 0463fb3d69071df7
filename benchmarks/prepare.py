"""`prepare` beside bare `tokenizers.encode_batch` on the same cores, and its memory as input grows.

Ours is the whole command: Python's start, reading, tokenizing and writing to the disk. The peer's
time is that of its calls alone, on texts that are already in memory. The two take turns.

For chats the peer is `apply_chat_template`, on batches, with no mask asked for.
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
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content | trim }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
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


def conversations(texts: list[str]) -> list[list[dict[str, str]]]:
    """Each document as up to three short questions, with their answers."""
    found = []
    for lines in (text.split("\n") for text in texts):
        starts = range(0, len(lines), step := max(len(lines) // 3 + 1, 2))
        pairs = ((lines[at], "\n".join(lines[at + 1 : at + step]) or "Yes.") for at in starts)
        roles = ("user", "assistant")
        turns = (turn for pair in pairs for turn in zip(roles, pair, strict=True))
        found.append([{"role": role, "content": text} for role, text in turns])
    return found


def ours(corpus: Path, tokenizer: Path, *more: str | Path) -> tuple[float, float, int]:
    """Seconds, peak resident MB, and the tokens but for any EOS that was added."""
    with tempfile.TemporaryDirectory(dir=corpus.parent) as output:
        arguments = ["prepare", corpus, "--tokenizer", tokenizer, "--output", output, "--json"]
        command = [sys.executable, "-c", COMMAND, *arguments, *more]
        began = time.perf_counter()
        done = subprocess.run(command, capture_output=True)
        seconds = time.perf_counter() - began
    if done.returncode:
        sys.exit(done.stderr.decode())
    result, peak = json.loads(done.stdout), re.search(rb"VmHWM:\s*(\d+)", done.stderr)
    added = result["documents"] if result["kind"] == "text" else 0
    return seconds, int(peak[1]) * 1024 / 1e6, result["tokens"] - added


def bare(texts: list[str], tokenizer: Path) -> tuple[float, int]:
    backend, seconds, tokens = tokenizers.Tokenizer.from_file(str(tokenizer)), 0.0, 0
    for start in range(0, len(texts), BATCH):
        began = time.perf_counter()
        encodings = backend.encode_batch(texts[start : start + BATCH], add_special_tokens=False)
        seconds += time.perf_counter() - began
        tokens += sum(map(len, encodings))
    return seconds, tokens


def compare_chats(
    texts: list[str], tokenizer: Path, template: str, rounds: int, scratch: str
) -> None:
    from transformers import PreTrainedTokenizerFast

    theirs = PreTrainedTokenizerFast(tokenizer_file=str(tokenizer), eos_token="<|endoftext|>")
    chats, corpus, ratios = conversations(texts), Path(scratch, "chats.jsonl"), []
    corpus.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    for _ in range(rounds):
        expected, began = 0, time.perf_counter()
        for start in range(0, len(chats), BATCH):
            batch = theirs.apply_chat_template(chats[start : start + BATCH], chat_template=template)
            expected += sum(map(len, batch["input_ids"]))
        peer_seconds = time.perf_counter() - began
        # Python's manual quotes `<s>` and its like, and the peer takes those for tokens.
        more = "--chat-template", template, "--special-tokens"
        seconds, peak, tokens = ours(corpus, tokenizer, *more)
        if tokens != expected:
            sys.exit(f"prepare gave {tokens:,} tokens, and the peer {expected:,}.")
        ratios.append(peer_seconds / seconds)
    print(
        f"chats: {statistics.median(ratios):.2f} of the peer's speed ({min(ratios):.2f} to "
        f"{max(ratios):.2f}), {tokens / seconds:,.0f} tokens/s, peak memory {peak:.0f} MB."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=60, help="of text; a tenth runs too")
    parser.add_argument("--rounds", type=int, default=3)
    forms = ["jsonl", "parquet", "chats"]
    parser.add_argument("--formats", nargs="+", default=["jsonl"], choices=forms)
    parser.add_argument("--chat-template", type=Path, help="a .jinja file (default: a plain one)")
    parser.add_argument("--tokenizer", type=Path, help="a tokenizer.json (default: train a BPE)")
    options = parser.parse_args()
    texts, tenth = (list(documents(options.megabytes / each)) for each in (1, 10))
    print(f"{options.megabytes:g} MB of text, on {len(os.sched_getaffinity(0))} cores.")
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = options.tokenizer or Path(scratch, "tokenizer.json")
        if not options.tokenizer:
            trained = tokenizers.ByteLevelBPETokenizer()
            trained.train_from_iterator(
                tenth, 32_000, 2, False, ["<|endoftext|>", "<|turn|>", "<|end|>"]
            )
            trained.save(str(tokenizer))
        if "chats" in options.formats:
            template = options.chat_template.read_text() if options.chat_template else TEMPLATE
            compare_chats(texts, tokenizer, template, options.rounds, scratch)
        if not (forms := [form for form in options.formats if form != "chats"]):
            return
        for form in forms:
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
