"""`data.sources` with real files: what is refused, what is read, and what `plan` says."""

import json
import os
import shutil
from collections import Counter
from unittest import mock

import numpy as np
import pytest

from olmo_resume.commands.main import main
from olmo_resume.config import DataConfig, TrainConfig, config_from_dict, load_config
from olmo_resume.data import corpus, identity
from olmo_resume.data.batch import IGNORED
from olmo_resume.data.dataset import index_data, open_dataset
from olmo_resume.data.identity import differences
from olmo_resume.data.index import DataIndex
from olmo_resume.data.packing.store import PackStore
from olmo_resume.errors import ConfigError, DataError
from olmo_resume.trainer.data.files import _index
from tests.compat.support import serving
from tests.data.helpers import model, tokens, write
from tests.ranks import on_ranks
from tests.runs import Lab


def opened(sources):
    data = config_from_dict({"data": {"sources": sources}}).data
    return open_dataset(data, model(), index_data(data, model()))


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    web, math = lab.paths
    sources = {"web": {"paths": [web], "weight": 3}, "math": {"paths": [math]}}
    return Lab(tmp_path, data={"paths": None, "sources": sources})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("web.weight=-1", r"data\.sources\.web\.weight must be at least 0"),
        ("web.weight=.nan", r"data\.sources\.web\.weight must be a number"),
        ("web.weight=.inf", r"data\.sources\.web\.weight must be a number"),
        ("web.weight=0 math.weight=0", "Every weight under data.sources is zero"),
        ("web.weight=0 math=null", "Every weight under data.sources is zero"),
        ("math.paths=[]", "data.sources.math is empty"),
        ("maht.weight=2", "data.sources.maht is empty"),
        ("math=null --stages=[{at:9,set:{data.sources.math.paths:[a]}}]", "Remove that null"),
        ("math.max_passes=0", "max_passes must be above 0"),
        ("math.wieght=2", "Did you mean .*weight"),
        ("math.label_mask_paths=[a,b]", "one for each token file"),
        ("--data.paths=[a]", "data.paths and data.sources exclude each other"),
        ("--data.label_mask_paths=[a]", "Give each source its own"),
        ("--data.sources={'a/b':{paths:[a]}}", "needs a name of letters"),
        ("--evaluators=[{label:x,data:{sources:{a:{paths:[a]}}}}]", "only for training data"),
        ("--stages=[{at:9,set:{data.sources.web.weight:0,data.sources.math.weight:0}}]", "is zero"),
    ],
)
def test_a_meaningless_mixture_is_refused_by_name(lab, overrides, message):
    words = overrides.split()
    flags = [w.replace(":", ": ") if w[0] == "-" else f"--data.sources.{w}" for w in words]
    with pytest.raises(ConfigError, match=message):
        load_config(lab.config, flags)


def test_a_file_in_two_sources_and_a_source_with_no_instance_are_refused(tmp_path):
    a, short = write(tmp_path / "a.npy", tokens(80)), write(tmp_path / "short.npy", tokens(7))
    copy = str(shutil.copy(a, tmp_path / "copy.npy"))
    for other, message in [
        (a, "in the source x and in y"),
        (copy, "as its copy"),
        (short, "y is empty"),
    ]:
        with pytest.raises(DataError, match=message):
            opened({"x": {"paths": [a]}, "y": {"paths": [other]}})
    assert len(opened({"x": {"paths": [a, a, short]}})) == 20


def test_a_batch_may_mix_remote_and_local_files_with_and_without_masks(tmp_path):
    ids = {name: tokens(16, seed) for seed, name in enumerate(("plain", "masked"))}
    plain = write(tmp_path / "plain.npy", ids["plain"])
    write(tmp_path / "masked.npy", ids["masked"])
    write(tmp_path / "mask.npy", np.arange(16) % 8 < 4, bool)
    with serving(tmp_path) as (url, _):
        masked = {"paths": [f"{url}/masked.npy"], "label_mask_paths": [f"{url}/mask.npy"]}
        dataset = opened({"plain": {"paths": [plain]}, "masked": masked})
        batch = dataset.read([0, 2])
    for row, index in enumerate((0, 2)):
        name = dataset.label_of(index)
        assert batch.input_ids[row].tolist() == ids[name][:8].tolist()
        assert (batch.labels[row] != IGNORED).sum() == {"plain": 7, "masked": 3}[name]


def index_as_a_node(world, folder, paths):
    """The index and what it took, and then the error once `own.npy` is node 1's other file."""
    os.chdir(folder / f"node{world.node}")
    opens = corpus.open_part = mock.Mock(wraps=corpus.open_part)
    reads = identity._describe_part = mock.Mock(wraps=identity._describe_part)
    found = _index(TrainConfig(model=model(), data=DataConfig(paths)), world, PackStore(), None)
    counts = opens.call_count, reads.call_count
    with pytest.raises(DataError, match="sees other data"):
        _index(TrainConfig(model=model(), data=DataConfig(["own.npy"])), world, PackStore(), None)
    return found.fingerprint, *counts


def test_nodes_share_out_the_files_that_they_have_in_common(tmp_path):
    paths = [write(tmp_path / f"{n}.npy", tokens(80, n)) for n in range(6)]
    for node in range(2):
        (folder := tmp_path / f"node{node}").mkdir()
        write(folder / "own.npy", tokens(80, 10 + node))
        copy = write(folder / "copy.npy", tokens(80, 9))
    expected = index_data(DataConfig([*paths, copy]), model()).fingerprint
    found = on_ranks(2, index_as_a_node, tmp_path, [*paths, "copy.npy"], ranks_per_node=1)
    assert found == [(expected, 4, 4)] * 2


def test_comparing_many_files_takes_work_in_proportion(monkeypatch):
    files = [{"path": f"{n}", "count": 8, "sample": f"{n}", "whole": None} for n in range(2000)]
    comparisons, real = [], Counter.__eq__
    monkeypatch.setattr(Counter, "__eq__", lambda *pair: comparisons.append(1) or real(*pair))
    assert not differences(*[DataIndex(files=files, sequence_length=8)] * 2)
    assert len(comparisons) <= 1


def planned(capsys, lab, *flags):
    assert main(["plan", str(lab.config), "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


def test_plan_shows_each_sources_passes_and_warns_of_many(lab, capsys):
    found = planned(capsys, lab)
    assert {name: each["passes"] for name, each in found["sources"].items()} == {
        "web": 180 / 48,
        "math": 60 / 32,
    }
    assert not found["notes"] and found["instances"] == 80
    found = planned(capsys, lab, "--stages=[{at: 10, set: {data.sources.math.weight: 9}}]")
    assert found["sources"]["math"]["passes"] == (20 + 120) / 32
    assert ["math will be repeated heavily: 4.4 passes" in note for note in found["notes"]] == [
        True
    ]
    remote = planned(capsys, lab, "--data.sources.web.paths=[s3://bucket/a.npy]")["sources"]
    assert remote["web"] == {"share": 0.75, "instances": None, "passes": None}
    assert main(["plan", str(lab.config)]) == 0
    assert "75.0% of the weight; 48 instances, 3.75 passes" in capsys.readouterr().out


def test_a_run_that_max_passes_cannot_fill_is_refused_at_its_start(lab, capsys):
    """It would run out only in a later stage, and this job would stop before that."""
    flags = "--data.sources.web.max_passes=3", "--data.sources.math.max_passes=3", "--stop_at=2"
    assert not [note for note in planned(capsys, lab, *flags)["notes"] if "cannot fill" in note]
    flags += ("--stages=[{at: 29, set: {global_train_batch_size: 9}}]",)
    assert "max_passes cannot fill" in planned(capsys, lab, *flags)["notes"][0]
    assert "max_passes cannot fill" in lab.train("run", *flags, ranks=2, exit_code=2)
    assert not (lab / "run/metrics.jsonl").exists()
