"""Files for OLMo-core to mix and pack, and checkpoints that have trained on what it made."""

import gzip
import json

import numpy as np
import torch
from olmo_core.data.source_mixture import (
    SourceMixtureConfig,
    SourceMixtureDatasetConfig,
    SourceMixtureList,
)

from tests.olmo_core_runs.support import edited

BOS, EOS, PAD = 57, 58, 59


def write_documents(folder, length):
    """Five files, named as for OLMo 3's tuning. Beside each is its mask and its documents' list.

    Some documents are longer than an instance, some have no BOS, and some have lost their EOS.
    """
    generator = np.random.default_rng(1)
    folder.mkdir(exist_ok=True)
    for number in range(5):
        sizes = [*generator.integers(3, length * 3 // 4, 11), length * 3 // 2, 5]
        ends = np.cumsum(sizes)
        tokens = generator.integers(0, BOS, ends[-1]).astype(np.uint16)
        tokens[np.delete(ends, 4) - 1], tokens[np.delete(ends, [2, -1])] = EOS, BOS
        tokens.tofile(folder / f"token_ids_part_{number}.npy")
        (generator.random(len(tokens)) < 0.7).tofile(folder / f"labels_mask_{number}.npy")
        lines = "".join(f"{end - size},{end}\n" for size, end in zip(sizes, ends, strict=True))
        (folder / f"token_ids_part_{number}.csv.gz").write_bytes(gzip.compress(lines.encode()))
    np.arange(5, dtype=np.uint16).tofile(folder / "token_ids_part_0.short")


def source_mixture(folder, length):
    """Of `write_documents`. One source is repeated, and the other has a file too short to read."""
    patterns = [f"{folder}/token_ids_part_{name}" for name in ("1.npy", "2.npy", "0.*t", "3.n*")]
    sources = [
        SourceMixtureConfig("math", 0.6, patterns[:2], max_repetition_ratio=3),
        SourceMixtureConfig("web", 0.4, [*patterns[2:], f"{folder}/token_ids_part_4.npy"], 2),
    ]
    return SourceMixtureDatasetConfig(
        SourceMixtureList(sources), 30 * length, global_batch_size=4 * length, quiet=True
    )


def trained_on(checkpoint, folder, config, fingerprint=None, changes={}):  # noqa: B006
    """A copy of the checkpoint that is one batch into this dataset, and the library's dataset."""
    dataset = config.build()
    dataset.prepare()
    section = json.loads(json.dumps(config.as_config_dict()))
    edited(checkpoint, folder, {"dataset": section} | changes)
    (folder / "data_paths.txt").write_text("\n".join(dataset.paths))
    state = torch.load(folder / "train/rank0.pt", weights_only=False)
    loader = state["data_loader"]
    loader["tokens_processed"] //= loader["batches_processed"]
    loader |= {"batches_processed": 1, "dataset_fingerprint": fingerprint or dataset.fingerprint}
    torch.save(state, folder / "train/rank0.pt")
    return dataset
