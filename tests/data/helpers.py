import json
import struct

import numpy as np

from olmo_resume.config import DataConfig, ModelConfig
from olmo_resume.data.dataset import index_data, open_dataset
from olmo_resume.data.index import DataIndex

EOS, PAD, VOCABULARY = 0, 1, 1000


def model(length=8, **settings):
    ids = {"vocab_size": VOCABULARY, "eos_token_id": EOS, "pad_token_id": PAD}
    return ModelConfig(max_sequence_length=length, **ids | settings)


def tokens(count, seed=0, dtype="uint16"):
    return np.random.default_rng(seed).integers(2, VOCABULARY, count).astype(dtype)


def write(path, values, dtype=None):
    np.asarray(values, dtype).tofile(path)
    return str(path)


def with_a_header(form, ids):
    """The bytes of a token file of `llm.c` or `litgpt`, which may be `wide`."""
    wide = form.endswith("wide")
    if form.startswith("llm.c"):
        head = struct.pack("<3i", *((20240801, 7) if wide else (20240520, 1)), len(ids))
        head = head.ljust(1024, b"\0")
    else:
        head = b"LITPKDS" + struct.pack("<QBQ", 1, 4 if wide else 8, len(ids))
    return head + np.asarray(ids, "uint32" if wide else "uint16").tobytes()


def surveyed(paths, length=8, **settings):
    return index_data(DataConfig(paths=list(map(str, paths)), **settings), model(length))


def as_stored(index):
    return DataIndex.from_json(json.loads(json.dumps(index.to_json())))


def dataset(paths=None, length=8, **settings):
    data = DataConfig(paths=paths and list(map(str, paths)), **settings)
    return open_dataset(data, model(length), index_data(data, model(length)))


def damage(content, random):
    """The bytes with a cut, a flipped bit, a zeroed or random range, or an insertion."""
    content = bytearray(content)
    at, size = random.randrange(len(content)), random.randint(1, 12)
    match random.randrange(5):
        case 0:
            del content[at:]
        case 1:
            content[at] ^= 1 << random.randrange(8)
        case 2:
            content[at : at + size] = bytes(len(content[at : at + size]))
        case 3:
            content[at : at + size] = random.randbytes(len(content[at : at + size]))
        case 4:
            content[at:at] = random.randbytes(size)
    return bytes(content)
