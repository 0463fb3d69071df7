"""Mixtures and packs have the installed OLMo-core's instances, and changed data has a way on."""

import os
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from olmo_core.data import (
    DataCollator,
    InstanceFilterConfig,
    NumpyFSLDatasetConfig,
    NumpyPackedFSLDatasetConfig,
    TokenizerConfig,
)
from olmo_core.data.numpy_dataset import NumpyFSLDatasetMixture
from olmo_core.data.source_mixture import (
    SourceMixtureConfig,
    SourceMixtureDatasetConfig,
    SourceMixtureList,
)
from olmo_core.data.utils import get_labels
from tokenizers import Tokenizer, models

from olmo_resume.commands.data.steps import RunData
from olmo_resume.commands.plan.data import path_problems
from olmo_resume.commands.plan.sizes import Sizes
from olmo_resume.compat.detect import open_foreign
from olmo_resume.config import load_config
from olmo_resume.data.dataset import index_data, open_dataset
from olmo_resume.data.mixture import edits
from olmo_resume.data.mixture.order import MixtureOrder
from olmo_resume.data.mixture.unread import UnreadLists
from olmo_resume.data.order import shuffled
from olmo_resume.errors import UserError
from olmo_resume.progress import Progress
from olmo_resume.runs import history
from tests.data.servers import serving
from tests.olmo_core_runs import datasets
from tests.olmo_core_runs.datasets import BOS, EOS, PAD, source_mixture, write_documents
from tests.olmo_core_runs.support import edited, imported, train_each
from tests.runs import assert_same_run

LENGTH, BATCH = 32, 8  # Of the golden run.
TOKENIZER = TokenizerConfig(60, eos_token_id=EOS, pad_token_id=PAD)
WITH_BOS = replace(TOKENIZER, bos_token_id=BOS)


@pytest.fixture
def folder(tmp_path):
    write_documents(tmp_path / "data", LENGTH)
    return tmp_path / "data"


@pytest.fixture
def trained_on(core_runs, tmp_path):
    return partial(datasets.trained_on, core_runs / "olmo3/step12", tmp_path / "step12")


def packed(folder, **changes):
    config = NumpyPackedFSLDatasetConfig(
        tokenizer=TOKENIZER,
        paths=[f"{folder}/token_ids_part_*.npy"],
        label_mask_paths=[f"{folder}/labels_mask_*.npy"],
        expand_glob=True,
        dtype="uint16",
        sequence_length=LENGTH,
        generate_doc_lengths=True,
        source_group_size=2,
        source_permutation_seed=123,
        work_dir=f"{folder}/work",
    )
    return replace(config, **changes)


def mixed(folder, **changes):
    config = NumpyFSLDatasetConfig.from_src_mix(
        source_mixture(folder, LENGTH),
        tokenizer=TOKENIZER,
        dtype="uint16",
        sequence_length=LENGTH,
        work_dir=f"{folder}/work",
    )
    return replace(config, **changes)


def as_batch(dataset):
    return DataCollator(PAD)([dataset[number] for number in range(len(dataset))])


def assert_has_instances(file, theirs):
    """And that the checkpoint takes them for its own."""
    config = load_config(file)
    index = index_data(config.data, config.model)
    ours = open_dataset(config.data, config.model, index).read(range(index.instances))
    assert torch.equal(ours.input_ids, theirs["input_ids"])
    assert torch.equal(ours.labels, get_labels(theirs))
    if config.data.generate_doc_lengths:
        assert torch.equal(ours.doc_lens, theirs["doc_lens"])
    assert open_foreign(config.load_path).data_differences(index) == []
    assert Sizes().of(config).instances == index.instances


@pytest.mark.parametrize(
    "make, changes",
    [
        (mixed, {}),
        (mixed, {"max_target_sequence_length": 2 * LENGTH, "generate_doc_lengths": True}),
        (packed, {"instance_filter_config": InstanceFilterConfig(repetition_max_count=4)}),
        (packed, {"tokenizer": WITH_BOS, "long_doc_strategy": "fragment", "source_group_size": 1}),
        (packed, {"use_array_if_local": False, "label_mask_paths": None}),
        (packed, {"use_array_if_local": False, "tokenizer": WITH_BOS}),
    ],
)
def test_moved_files_give_the_librarys_instances(folder, trained_on, tmp_path, make, changes):
    """Whether its cache has come along or not, and whichever way the new place is given."""
    dataset = trained_on(make(folder, **changes))
    theirs, moved = as_batch(dataset), folder.rename(tmp_path / "moved")
    with pytest.raises(UserError, match="--moved OLD NEW"):
        imported(tmp_path / "step12", tmp_path / "a.yaml")
    first = imported(tmp_path / "step12", tmp_path / "a.yaml", moves={str(folder): str(moved)})
    assert_has_instances(first, theirs)
    shutil.rmtree(moved / "work")
    paths = [path.replace(str(folder), str(moved)) for path in dataset.paths]
    second = imported(tmp_path / "step12", tmp_path / "b.yaml", f"--data.paths={paths}")
    assert_has_instances(second, theirs)
    warned = ["unstable" in file.read_text() for file in (first, second)]
    assert warned == [False, make is packed]


def test_the_cached_packs_win_over_this_machines_sort(folder, trained_on, tmp_path):
    dataset = trained_on(packed(folder))
    sorted_here = as_batch(dataset)
    for file in (folder / "work").rglob("document-indices-*"):
        bounds = np.fromfile(file, np.int64).reshape(-1, 2)
        bounds[np.lexsort((-np.arange(len(bounds)), -np.diff(bounds)[:, 0]))].tofile(file)
    theirs = as_batch(dataset)
    assert not torch.equal(theirs["input_ids"], sorted_here["input_ids"])
    assert_has_instances(imported(tmp_path / "step12", tmp_path / "run.yaml"), theirs)
    os.truncate(file, 32)
    with pytest.raises(UserError, match=f"damaged.*{file.name}"):
        imported(tmp_path / "step12", tmp_path / "other.yaml")


def test_a_download_is_packed_by_the_lists_that_its_urls_had(folder, trained_on, tmp_path):
    listed = packed(folder, label_mask_paths=None, use_array_if_local=False).build()
    listed.prepare()
    with serving() as server:
        urls = [f"{server.url}/token_ids_part_{number}.npy" for number in range(5)]
        # Its fingerprint is as before 3.0, and does not cover those lists.
        changes = {"dataset.paths": urls, "dataset.expand_glob": False}
        trained_on(packed(folder, label_mask_paths=None), changes=changes)
        (tmp_path / "step12/data_paths.txt").unlink()
        file = imported(tmp_path / "step12", tmp_path / "run.yaml", moves={server.url: str(folder)})
    assert_has_instances(file, as_batch(listed))
    (folder / "token_ids_part_3.csv.gz").unlink()
    with pytest.raises(UserError, match=r"part_3.csv.gz does not exist"):
        imported(tmp_path / "step12", tmp_path / "no.yaml", moves={server.url: str(folder)})


def test_a_mixture_of_release_2_2_reads_its_shares_unrounded(folder, trained_on, tmp_path):
    paths = [f"{folder}/token_ids_part_{number}.npy" for number in range(2)]
    shares = {(path, number): 100 + 50 * number for number, path in enumerate(paths)}
    dataset = NumpyFSLDatasetMixture(
        *paths,
        path_offset_index=shares,
        seed=0,
        sequence_length=LENGTH,
        pad_token_id=PAD,
        eos_token_id=EOS,
        vocab_size=60,
    )
    module = "olmo_core.data.source_mixture"
    sources = [
        {"_CLASS_": f"{module}.SourceMixtureConfig", "source_name": path, "paths": [path]}
        | {"target_ratio": tokens / 250}
        for (path, _), tokens in shares.items()
    ]
    section = {"_CLASS_": f"{module}.SourceMixtureDatasetConfig", "source_configs": sources}
    section |= {"max_tokens": 250, "sequence_length": LENGTH, "dtype": "uint16"}
    changes = {"dataset._CLASS_": "olmo_core.data.numpy_dataset.NumpyDatasetConfig"}
    trained_on(
        mixed(folder), dataset.fingerprint, changes | {"dataset.source_mixture_config": section}
    )
    assert_has_instances(imported(tmp_path / "step12", tmp_path / "run.yaml"), as_batch(dataset))


def test_after_a_mixture_each_file_goes_on_from_where_it_was(folder, trained_on, tmp_path):
    sources = [SourceMixtureConfig("all", 1.0, [f"{folder}/token_ids_part_*.npy"])]
    recipe = SourceMixtureDatasetConfig(SourceMixtureList(sources), 16 * LENGTH, BATCH * LENGTH)
    trained_on(mixed(folder, source_mixture_config=recipe))
    config = load_config(imported(tmp_path / "step12", tmp_path / "run.yaml"))
    whole = replace(config.data, instance_table=None)
    old, new = (index_data(data, config.model) for data in (config.data, whole))
    assert old.instances < new.instances
    start, lists = Progress(step=1, position=BATCH), UnreadLists(None)
    mixture, start = edits.edited(None, start, old, new, seed=0, batch_size=1, lists=lists)
    order, left = MixtureOrder(mixture, lists), new.instances - BATCH
    after = [order.batch_at(replace(start, step=1 + n), 1)[0] for n in range(left)]
    read = [
        *open_dataset(config.data, config.model, old).read(shuffled(16, 0, 0)[:BATCH]).input_ids,
        *open_dataset(whole, config.model, new).read(after).input_ids,
    ]
    assert len(torch.stack(read).unique(dim=0)) == new.instances


def test_a_new_run_from_packed_weights_needs_none_of_their_data(folder, trained_on, tmp_path):
    trained_on(packed(folder))
    shutil.rmtree(folder)
    data = load_config(imported(tmp_path / "step12", tmp_path / "run.yaml", weights_only=True)).data
    assert data.packing and not (data.instance_table or data.paths)


def test_a_table_that_is_damaged_or_of_other_files_is_refused(folder, trained_on, tmp_path):
    trained_on(packed(folder))
    with pytest.raises(UserError, match="--moved /typo is the start of none"):
        imported(tmp_path / "step12", tmp_path / "run.yaml", moves={"/typo": str(folder)})
    file = imported(tmp_path / "step12", tmp_path / "run.yaml")
    (table,) = tmp_path.glob("*.instances")
    whole, config = table.read_bytes(), load_config(file)

    def read_all(config=config):
        index = index_data(config.data, config.model)
        open_dataset(config.data, config.model, index).read(range(index.instances))

    flips = (
        whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(0, len(whole), 97)
    )
    for content in (b"", whole[:-1], whole.replace(b"\n", b"\r\n"), *flips):
        table.write_bytes(content)
        with pytest.raises(UserError, match="is damaged"):
            read_all()
    table.write_bytes(whole)
    shorter = replace(config, model=replace(config.model, max_sequence_length=16))
    with pytest.raises(UserError, match="made for a sequence length of 32"):
        read_all(shorter)
    assert "made for a sequence length of 32" in path_problems(shorter)[0]
    turned = {key: getattr(config.data, key)[::-1] for key in ("paths", "label_mask_paths")}
    with pytest.raises(UserError, match="made for a file of"):
        read_all(replace(config, data=replace(config.data, **turned)))
    table.unlink()
    with pytest.raises(UserError, match="no such file"):
        read_all()


def test_packs_go_on_exactly_on_other_ranks_and_into_a_stage(folder, trained_on, tmp_path):
    dataset = trained_on(packed(folder))
    stages = "--stages=[{at: 16, set: {data.instance_table: null, data.packing: true}}]"
    straight, stopped = (
        imported(tmp_path / "step12", tmp_path / f"{name}.yaml", stages, "--stop_at=18")
        for name in ("straight", "stopped")
    )
    stopped.write_text(stopped.read_text() + "stop_at_epoch: 1\n")
    assert "stop_at_epoch was reached" in train_each([straight, stopped])
    assert history.last_row(tmp_path / "stopped")["step"] == 11 + len(dataset) // BATCH
    assert "exact continuation" in train_each([stopped], "--stop_at_epoch=null", ranks=2)
    assert_same_run(tmp_path / "straight", tmp_path / "stopped")

    words = {f"w{number}": number for number in range(60)}
    Tokenizer(models.WordLevel(words, "w0")).save(str(tmp_path / "tokenizer.json"))
    run = RunData(tmp_path / "straight", [f"--tokenizer.identifier={tmp_path}/tokenizer.json"])
    ((_, numbers),) = run.steps(13, 13)
    for number, shown in zip(numbers, run.instances(13, numbers, text=True), strict=True):
        ids = [words[word] for word in shown["text"].split()] + [PAD] * shown["padding"]
        assert ids == dataset[number]["input_ids"].tolist()


def test_data_that_has_changed_goes_on_as_its_refusal_advises(
    core_runs, folder, trained_on, tmp_path
):
    """In OLMo-core's way: at the same position in the order of the files as they are."""
    shutil.copytree(core_runs / "olmo3/data", tmp_path / "plain/data")
    plain = edited(core_runs / "olmo3/step12", tmp_path / "plain/step12", {})
    flag = {"data_loader.ignore_fingerprint_mismatch": True}
    ignoring = edited(core_runs / "olmo3/step12", tmp_path / "plain/ignoring", flag)
    os.truncate(tmp_path / "plain/data/part-1.npy", 4000)
    paths = trained_on(packed(folder)).paths
    os.remove(paths[0])
    os.remove(paths[0].replace("token_ids_part", "labels_mask"))
    with pytest.raises(UserError, match="--skip-missing"):
        imported(tmp_path / "step12", tmp_path / "packs.yaml")
    kept = core_runs / "olmo3/data/part-0.npy"
    private = edited(core_runs / "olmo3/step12", tmp_path / "private", {})
    (private / "data_paths.txt").write_text(f"{kept}\n{tmp_path}/private.npy")
    assert "--skip-missing" in imported(private, tmp_path / "told.yaml").read_text()
    configs = [
        imported(plain, tmp_path / "cut.yaml"),
        imported(private, tmp_path / "fewer.yaml", f"--data.paths=[{kept}]"),
        imported(tmp_path / "step12", tmp_path / "packs.yaml", f"--data.paths={list(paths[1:])}"),
    ]
    output = train_each(configs, "--stop_at=13", exit_code=2)
    assert output.count("pass --data.on_change=continue") == 3

    configs.append(imported(ignoring, tmp_path / "ignoring.yaml"))
    for checkpoint in (private, tmp_path / "step12"):
        configs.append(imported(checkpoint, checkpoint.with_suffix(".on.yaml"), skip_missing=True))
    for file in configs[:3]:
        file.write_text(file.read_text().replace("\ndata:\n", "\ndata:\n  on_change: continue\n"))
    output = train_each(configs, "--stop_at=13")
    assert output.count("ORDER IS NOT THAT OF") == 6 and "order are exact" not in output
    for file in configs:
        config = load_config(file)
        at = open_foreign(config.load_path).description.progress
        instances = index_data(config.data, config.model).instances
        at = at.aligned(BATCH, instances)
        expected = shuffled(instances, config.data.seed, at.epoch)[at.position :][:BATCH]
        assert list(history.read_indices(file.with_suffix(""))) == [(13, expected.tolist())]
