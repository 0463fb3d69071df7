"""Small chat templates, with the habits of real ones, and a tokenizer for them."""

import json

import numpy as np
import tokenizers

from olmo_resume.data.arrays import open_array
from olmo_resume.data.record import recorded_parts

SPECIAL = ["<|endoftext|>", "<|turn|>", "<|end|>", "<|call|>", "<|spare|>", "<think>", "</think>"]
_ASKING = "{% if add_generation_prompt %}<|turn|>assistant:\n{% endif %}"
_EACH = "{% for m in messages %}<|turn|>{{ m.role }}:\n"
TEMPLATES = {
    "plain": _EACH + "{{ m.content }}<|end|>\n{% endfor %}" + _ASKING,
    "marked": _EACH + "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>"
    "{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %} {% endfor %}",
    "marked without its end": _EACH + "{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}<|end|>{% endfor %}",
    "last turn differs": _EACH + "{{ m.content }}{{ eos_token if loop.last and "
    "m.role == 'assistant' else '<|end|>' }}\n{% endfor %}" + _ASKING,
    "no header": "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}<|end|>"
    "{% else %}[ASK] {{ m.content }} [/ASK]\n{% endif %}{% endfor %}",
    "words": "{% for m in messages %}{{ m.role | title }}:\n{{ m.content }}"
    "{{ '<|end|>' if m.role == 'assistant' }}\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}",
}
# It keeps only the last turn's thinking, and ends a call with another token.
AGENT = (
    "{% if tools %}<|turn|>tools:\n{{ tools | tojson }}<|end|>{% endif %}"
    + _EACH
    + "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}"
    "{{ m.content if loop.last else (m.content or '').split('</think>')[-1] }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}{{ '<|call|>' if m.tool_calls else '<|end|>' }}{% endfor %}" + _ASKING
)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def turns(*contents):
    return [said(("user", "assistant")[n % 2], text) for n, text in enumerate(contents)]


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def chat_tokenizer(folder, template, words=300):
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(["user assistant system What is it? It is four."], words, 1, False)
    backend.add_special_tokens(SPECIAL)
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": SPECIAL[0]}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"chat_template": template})
    )
    return str(folder)


def documents_of(prepared, paths=None):
    """Each document's ids, and its mask or None, as the trainer finds them."""
    arrays = [open_array(str(path), prepared.dtype, "") for path in paths or prepared.paths]
    found = []
    for part in recorded_parts(arrays):
        ids, ends = np.fromfile(part.array.location, prepared.dtype), part.read_ends().tolist()
        mask = part.mask and np.fromfile(part.locate(part.mask), "uint8").tolist()
        for start, stop in zip([0, *ends], ends, strict=False):
            found.append((ids[start:stop].tolist(), mask and mask[start:stop]))
    return found


def targets_in(document, decode):
    ids, mask = map(np.array, document)
    stretches = np.split(np.arange(len(ids)), np.flatnonzero(np.diff(mask)) + 1)
    return [decode(ids[places].tolist()) for places in stretches if mask[places[0]]]
