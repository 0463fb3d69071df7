"""Random streams that are keyed by what they are for, and the ranks' own generators."""

import base64
import hashlib
import json
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def key_of(*parts: object) -> int:
    """64 bits that depend on nothing but these JSON values."""
    text = json.dumps(parts, sort_keys=True).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def _generators(device: torch.device) -> dict[str, torch.Generator]:
    generators = {"cpu": torch.default_generator}
    if device.type == "cuda":
        generators["cuda"] = torch.cuda.default_generators[device.index]
    return generators


@contextmanager
def keyed(device: torch.device, *key: object) -> Iterator[None]:
    """Inside, torch draws from the stream of this key. Its own stream is left where it was."""
    generators = _generators(device).values()
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(key_of(*key))
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


@contextmanager
def python_and_numpy_keyed(*key: object) -> Iterator[None]:
    """As `keyed`, for the global generators of Python and NumPy."""
    python = random.getstate()
    numpy = np.random.get_state()
    seed = key_of(*key)
    random.seed(seed)
    np.random.seed(seed % (1 << 32))
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def all_keyed(device: torch.device, *key: object) -> Iterator[None]:
    """As `keyed`, for users' code, which may also draw from Python's and NumPy's generators."""
    with python_and_numpy_keyed(*key), keyed(device, *key):
        yield


def seed_rank(device: torch.device, *key: object) -> None:
    """Seed the Python, NumPy, CPU and device generators, which only users' own code draws from."""
    seed = key_of(*key)
    random.seed(seed)
    np.random.seed(seed % (1 << 32))
    for generator in _generators(device).values():
        generator.manual_seed(seed)


def capture_rank(device: torch.device) -> bytes:
    numpy_state: Any = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": [numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:]],
        **{
            name: base64.b64encode(generator.get_state().numpy().tobytes()).decode()
            for name, generator in _generators(device).items()
        },
    }
    return json.dumps(state, separators=(",", ":")).encode()


def restore_rank(device: torch.device, captured: bytes) -> None:
    state = json.loads(captured)
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words), gaussian))
    np.random.set_state(tuple(state["numpy"]))
    for name, generator in _generators(device).items():
        if name in state:  # A run that moves from the CPU to a GPU has no state for it yet.
            raw = bytearray(base64.b64decode(state[name]))
            generator.set_state(torch.frombuffer(raw, dtype=torch.uint8))


@contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """Whatever is drawn inside, every generator ends where it began."""
    captured = capture_rank(device)
    try:
        yield
    finally:
        restore_rank(device, captured)
