"""`olmo-resume generate`."""

import argparse
import math
import sys
from collections.abc import Callable

from olmo_resume.commands.common import local_path, positive, show_result
from olmo_resume.config.consent import FLAG
from olmo_resume.errors import UserError

HELP = "continue a text or a chat with a checkpoint's model"
EXAMPLE = """olmo-resume generate runs/tiny --prompt 'The value of ' --max-tokens 40
olmo-resume generate runs/tuned --chat --prompt 'Name a prime.' --temperature 0.7 --top-p 0.9"""
TAKES_OVERRIDES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "checkpoint",
        metavar="CHECKPOINT",
        help="a checkpoint of any format that load_path takes, or a run folder for its newest",
    )
    add("--prompt", metavar="TEXT", help="the text to continue, or - for standard input")
    add("--max-tokens", metavar="N", type=positive, default=50, help="default: %(default)s")
    add("--json", action="store_true", help="print the new `ids` and their `text`")

    add = parser.add_argument_group("chats").add_argument
    add("--chat", action="store_true", help="take the prompt as a user's turn, and print the reply")
    add("--system", metavar="TEXT", help="begin the chat with this system message")
    add("--messages", metavar="JSON", type=local_path, help="a file with the chat so far")

    sampling = "sampling (without any of the first four, the likeliest token is taken)"
    add = parser.add_argument_group(sampling).add_argument
    share = _number("above 0 and at most 1", lambda value: 0 < value <= 1)
    add("--temperature", metavar="T", type=_number("of 0 or more", lambda value: value >= 0))
    add("--top-k", metavar="K", type=positive, help="keep the K likeliest tokens")
    add("--top-p", metavar="P", type=share, help="keep the likeliest, until they add up to P")
    add("--min-p", metavar="P", type=share, help="keep those P times as likely as the likeliest")
    add("--seed", metavar="N", type=int, default=0, help="default: %(default)s")
    add(
        "--repetition-penalty",
        metavar="R",
        type=_number("above 0", lambda value: value > 0),
        help="above 1, tokens of the text so far become less likely",
    )

    add = parser.add_argument_group("the model").add_argument
    add("--ema", action="store_const", const="", help="take the moving average of the weights")
    add("--ema-label", dest="ema", metavar="LABEL", help="take this one of several averages")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="default: as in an export")
    add("--tokenizer", help="a tokenizer.json, a hub name or `bytes` (default: the run's)")
    add("--force", action="store_true", help="accept what `export --force` does")
    add(FLAG, action="store_true", help="run the code, and read the variables, that it names")


def _number(wanted: str, allows: Callable[[float], bool]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not (math.isfinite(value := float(text)) and allows(value)):
            raise argparse.ArgumentTypeError(f"{text!r} is not a number {wanted}")
        return value

    return number


def run(args: argparse.Namespace) -> int:
    from olmo_resume.commands.generate.prompts import read_prompt

    if args.prompt is None and args.messages is None:
        raise UserError("Give the text to continue as --prompt, or a chat as --messages.")
    text = sys.stdin.read() if args.prompt == "-" else args.prompt
    prompt = read_prompt(text, chat=args.chat, system=args.system, messages=args.messages)

    from olmo_resume.commands.generate.generation import generate
    from olmo_resume.commands.generate.models import ModelChoice
    from olmo_resume.commands.generate.sampling import Sampling

    choice = ModelChoice(
        checkpoint=args.checkpoint,
        overrides=args.overrides,
        ema=args.ema,
        dtype=args.dtype,
        tokenizer=args.tokenizer,
        force=args.force,
        import_code=args.import_code,
    )
    sampling = Sampling(
        max_tokens=args.max_tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        min_p=args.min_p,
        repetition_penalty=args.repetition_penalty,
        seed=args.seed,
    )
    found = generate(choice, prompt, sampling)
    result = {key: getattr(found, key) for key in ("ids", "text", "prompt_ids", "stopped")}
    shown = found.with_prompt if isinstance(prompt, str) else found.text
    show_result(result, shown.split("\n"), json=args.json)
    return 0
