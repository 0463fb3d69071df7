import json
import math
import os
import random
import resource
import struct
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest

from olmo_resume.errors import DataError, OlmoResumeError, StorageError
from olmo_resume.runs import history, jsonl
from olmo_resume.runs.columns import present, read_columns
from olmo_resume.runs.compare import first_mismatch
from olmo_resume.runs.runlog import RunLog
from tests.tracking.logs import CE, FakeRun, damage, row


def steps(folder, *bounds):
    return [row["step"] for row in history.read_rows(folder, *bounds)]


def test_a_log_that_is_only_made_or_rewound_writes_nothing(tmp_path):
    log = RunLog(tmp_path / "run")
    log.rewind(0, "x")
    log.close()
    assert not (tmp_path / "run").exists()
    assert (history.last_row(tmp_path), history.read_status(tmp_path)) == (None, None)


@pytest.mark.parametrize("special", [[], [math.inf, -math.inf, math.nan]])
def test_floats_come_back_bit_for_bit_from_both_readers(tmp_path, special):
    draw = random.Random(0)
    values = [struct.unpack("d", draw.randbytes(8))[0] for _ in range(3000)]
    values = [value for value in values if math.isfinite(value)] + [-0.0, 5e-324, 0.1, *special]
    log = RunLog(tmp_path)
    for step, value in enumerate(values, 1):
        log.append({"step": step, "x": value}, np.array([step, 2**40], np.uint64))
    columns = read_columns(tmp_path, ["x", "never logged"])
    expected = np.array(values).tobytes()
    assert np.array([row["x"] for row in history.read_rows(tmp_path)]).tobytes() == expected
    assert columns["x"].tobytes() == expected
    assert present(columns["x"]).all() and not present(columns["never logged"]).any()
    assert list(history.read_indices(tmp_path, 7, 7)) == [(7, [7, 2**40])]


def test_only_the_last_row_is_amended_and_the_log_goes_on(tmp_path):
    log = RunLog(tmp_path)
    log.append({"step": 1})
    log.append({"step": 2, "x": 0.1})
    for step, value in [(1, 1.0), (3, 3.0), (2, 2.000001), (2, 2.0)]:
        log.amend(step, {"score": value})
    log.append({"step": 3})
    expected = [{"step": 1}, {"step": 2, "x": 0.1, "score": 2.0}, {"step": 3}]
    assert list(history.read_rows(tmp_path)) == expected
    log.rewind(2, "later")
    assert list(history.read_rows(tmp_path)) == expected[:2]


def test_a_full_disk_leaves_the_row_that_was_to_be_amended(tmp_path):
    log, limits = RunLog(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    log.append({"step": 1})
    resource.setrlimit(resource.RLIMIT_FSIZE, (20, limits[1]))
    try:
        with pytest.raises(StorageError):
            log.amend(1, {"a long name of a score": 1.0})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    RunLog(tmp_path).append({"step": 2})
    assert steps(tmp_path) == [1, 2]


def test_any_range_of_steps_is_found(tmp_path):
    draw, log = random.Random(1), RunLog(tmp_path)
    held = sorted(draw.sample(range(1, 400), 150))
    for step in held:
        log.append({"step": step, "padding": "x" * draw.choice([0, 10, 70_000])})
    for _ in range(100):
        first, last = draw.randrange(-2, 405), draw.randrange(405)
        assert steps(tmp_path, first, last) == [step for step in held if first <= step <= last]
    assert history.last_row(tmp_path)["step"] == held[-1]


def test_a_log_cut_at_any_byte_is_read_and_continued(tmp_path):
    whole = b"".join(jsonl.encode({"step": step, "x": 0.5}) for step in (1, 2, 3))
    for length in range(len(whole)):
        (tmp_path / "metrics.jsonl").write_bytes(whole[:length])
        kept = list(range(1, whole[:length].count(b"}") + 1))
        assert steps(tmp_path) == read_columns(tmp_path, ["x"])["step"].tolist() == kept
        assert (history.last_row(tmp_path) or {"step": 0})["step"] == len(kept)
        log = RunLog(tmp_path)
        for step in range(len(kept) + 1, 4):
            log.append({"step": step, "x": 0.5})
        log.rewind(3, "nothing")
        log.close()
        assert (tmp_path / "metrics.jsonl").read_bytes() == whole


def test_zeros_left_by_a_power_cut_do_not_stop_a_resume(tmp_path, caplog):
    FakeRun(tmp_path).train(20).close()
    lines = (tmp_path / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    lines[10] = b"\0" * 4096 + lines[10][50:]
    (tmp_path / "metrics.jsonl").write_bytes(b"".join(lines))
    assert steps(tmp_path, 10, 12) == [10, 12]
    assert "1 damaged line" in caplog.text
    RunLog(tmp_path).rewind(10, "cut")
    assert steps(tmp_path) == list(range(1, 11))


def test_rewinding_sets_rows_aside_and_leaves_classic_olmos_files(tmp_path):
    classic = tmp_path / "data-indices" / "rank0.tsv.gz"
    classic.parent.mkdir()
    classic.write_bytes(b"theirs")
    run = FakeRun(tmp_path).train(10)
    run.rewind(6, "first")
    run.append(row(7), [70])
    assert steps(tmp_path) == list(range(1, 8))
    assert steps(tmp_path / "abandoned/first") == [7, 8, 9, 10]
    assert dict(history.read_indices(tmp_path, 6)) == {6: [6], 7: [70]}
    assert dict(history.read_indices(tmp_path / "abandoned/first", 7, 7)) == {7: [7]}
    run.rewind(-1, "first")  # A name that is used again loses nothing either.
    assert steps(tmp_path) == []
    assert len((tmp_path / "abandoned/first/metrics.1.jsonl").read_text().splitlines()) == 4
    assert classic.read_bytes() == b"theirs"


def test_a_rewind_killed_at_any_sync_is_finished_by_the_next(tmp_path, monkeypatch):
    for fatal in range(100):
        FakeRun(folder := tmp_path / str(fatal)).train(8).close()
        calls = iter(range(100))

        def fsync(_, calls=calls, fatal=fatal):
            if next(calls) == fatal:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(os, "fsync", fsync)
            RunLog(folder).rewind(5, "x")
            break
        RunLog(folder).rewind(5, "x")
        assert (steps(folder), steps(folder / "abandoned/x")) == ([1, 2, 3, 4, 5], [6, 7, 8])
        assert list(dict(history.read_indices(folder / "abandoned/x"))) == [6, 7, 8]
        assert not list(folder.rglob("*.1.jsonl"))
    assert 6 < fatal < 99


def test_a_resume_parses_few_rows_of_a_long_log(tmp_path, monkeypatch):
    (tmp_path / "metrics.jsonl").write_text("".join(f'{{"step": {n}}}\n' for n in range(200_000)))
    parsed, decode = [], jsonl.decode
    monkeypatch.setattr(jsonl, "decode", lambda line: parsed.append(line) or decode(line))
    RunLog(tmp_path).rewind(199_990, "x")
    assert steps(tmp_path, 100_000, 100_001) == [100_000, 100_001]
    assert history.last_row(tmp_path)["step"] == 199_990
    assert len(parsed) < 60


@pytest.mark.parametrize(
    "use",
    [steps, history.last_row, lambda at: read_columns(at, []), lambda at: RunLog(at).rewind(1, "")],
)
def test_an_endless_line_is_refused_in_little_memory(tmp_path, use):
    with (tmp_path / "metrics.jsonl").open("wb") as file:
        file.truncate(4 << 30)
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=r"metrics\.jsonl has a line of more than 32 MiB"):
            use(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


def test_a_write_that_fails_halfway_is_a_clear_error_and_heals(tmp_path):
    run, limits = FakeRun(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(StorageError, match=r"metrics\.jsonl: File too large"):
            run.train(100)
        with pytest.raises(StorageError):
            run.close()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    run.resume(10).train(100)
    assert steps(tmp_path) == list(range(1, 101))


def test_credentials_are_never_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "sesame-from-env")
    url = "https://me:sesame@data.invalid/a.npy?signature=sesame"
    log = RunLog(tmp_path)
    log.append({"step": 1, "data/sources": {url: 3}})
    log.event("damage", 1, detail=[{"why": f"{url} refused sesame-from-env"}])
    log.status("failed", 1, f"cannot read {url}", exit_code=1)
    for name in ("metrics.jsonl", "events.jsonl", "status.json"):
        text = (tmp_path / name).read_text()
        assert "sesame" not in text and "https://data.invalid/a.npy" in text
    assert history.read_status(tmp_path) == json.loads(text)


def test_damaged_logs_give_only_clear_errors(tmp_path):
    run = FakeRun(tmp_path).train(6)
    run.status("running", 6, None)
    run.close()
    draw = random.Random(2)
    originals = {path: path.read_bytes() for path in sorted(tmp_path.rglob("*.json*"))}
    outcomes = set()
    for _ in range(400):
        for path, content in originals.items():
            path.write_bytes(damage(content, draw))
        for read in (
            lambda: steps(tmp_path, 2, 5),
            lambda: read_columns(tmp_path, [CE, "data/digest"]),
            lambda: list(history.read_indices(tmp_path)),
            lambda: (history.read_events(tmp_path), history.read_status(tmp_path)),
            lambda: history.last_row(tmp_path),
        ):
            try:
                read()
                outcomes.add("read")
            except OlmoResumeError:
                outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def test_a_mismatch_is_named_by_its_earliest_cause():
    expected = row(1) | {"state/weights_digest": "w", "state/optimizer_digest": "o"}
    found = dict(expected)
    for key, cause in [
        ("state/weights_digest", "weights"),
        ("state/optimizer_digest", "optimizer"),
        ("optim/updates", "optimizer"),
        ("optim/total_grad_norm", "gradient"),
        (CE, "forward"),
        ("optim/learning_rate_group0", "learning rate"),
        ("data/digest", "data"),
    ]:
        value = expected[key]
        found[key] = math.nextafter(value, 0) if isinstance(value, float) else value * 2
        assert first_mismatch(expected, found) == (cause, key, value, found[key])


def test_what_equal_runs_may_differ_in_is_no_mismatch():
    keys = ["throughput/time", "System/Peak", "eval/x", "data/sources"]
    a = dict.fromkeys(keys, 1) | {CE: math.nan, "train/ZLoss": 1.0}
    assert first_mismatch(a, dict.fromkeys(keys, 2) | {CE: float("nan")}) is None
    assert first_mismatch({CE: 0.0}, {CE: -0.0}).cause == "forward"
