import base64
import json
import math
import random
import shutil
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from olmo_resume.commands.main import main
from olmo_resume.commands.report import curves
from olmo_resume.commands.report.charts import Chart, Curve
from olmo_resume.commands.report.page import write_report
from olmo_resume.commands.report.sections.spikes import describe_spikes
from olmo_resume.data.tokenizer import load_tokenizer
from olmo_resume.data.vocabulary import KnownTokenizer
from olmo_resume.errors import OlmoResumeError
from olmo_resume.runs.timeline import Timeline
from tests.conftest import unavailable
from tests.tracking.logs import CE, FakeRun, damage

HOSTILE = "</script></pre><img src=x onerror=\"document.title='taken'\"> &amp; {{ 7 * 7 }} é"
HELD, NAMES = "eval/held/CrossEntropyLoss", ("low", "high", "cooldown")
QUIET_BROWSER = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


def eventful(folder):
    """Killed at step 130, rolled back from 260 to 220, and resumed at 300 with a smaller batch."""
    run = FakeRun(folder).train(130).resume(100, down=60).train(249).train(250, **{CE: 9.0})
    worst = {"index": 7, "loss": 11.5, "source": HOSTILE, "tokens": list(HOSTILE.encode())}
    layers = [{"name": "transformer.wte.weight", "norm": 12.5}]
    run.note("spike", onset=250, kind="onset", metric=CE, value=9.0, cause="data", layers=layers,
             detail="Another source.", instances=[worst])  # fmt: skip
    run.train(260, **{CE: 7.0}).note("spike", onset=250, kind="sustained", value=7.0).roll_back(
        250, 220
    )
    run.train(300).resume(300, changes=[("run_name", HOSTILE, "<b>"), ("batch", 16, 4)], down=10)
    run.train(400, noise=2, batch=4).status("finished", 400, HOSTILE)
    return folder


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        unavailable("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET_BROWSER)


@contextmanager
def opened(browser, path):
    """The page, drawn with no network. It may ask for nothing, and raise nothing."""
    page = browser.new_page(offline=True, viewport={"width": 1280, "height": 900})
    page.set_default_timeout(300_000)
    trouble = []
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("request", lambda at: at.url == path.as_uri() or trouble.append(at.url))
    page.goto(path.as_uri())
    assert not trouble
    page.wait_for_selector("body[data-ready]")
    yield page
    page.close()
    assert not trouble


def traces(page, chart):
    found = page.locator(f"#{chart}").evaluate("chart => chart.data")
    return {trace.get("meta") or trace.get("name"): trace for trace in found}


def test_the_page_draws_marks_and_links_in_chromium(tmp_path, browser):
    other = FakeRun(tmp_path / "<i>straight").train(399).train(400, **{CE: math.nan}).folder
    write_report([eventful(tmp_path / "run"), other], output := tmp_path / "report.html")
    with opened(browser, output) as page:
        for chart in ("ce", "z", "ce-variance", "z-variance", "norm", "lr", "speed"):
            lines = traces(page, chart)
            assert len(lines["run"]["x"]) > 350 and len(lines["&#60;i&#62;straight"]["x"]) > 350
            assert page.locator(f"#{chart} path.js-line").count() >= 2
        drawn = traces(page, "ce")
        marks = {kind: drawn[kind]["x"] for kind in ("resume", "change", "rollback", "non-finite")}
        assert marks == {
            "resume": [100, 300],
            "change": [300],
            "rollback": [260],
            "non-finite": [400],
        }
        assert drawn["run, abandoned"]["x"] == [*range(221, 261), None]

        box = (
            page.locator("#ce .overplot .scatterlayer .trace:has(.point)")
            .nth(3)
            .locator(".point")
            .bounding_box()
        )
        page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, delay=50)
        story = page.locator(".story:target")
        assert story.locator("pre").inner_text() == HOSTILE
        for words in (
            "(sustained)",
            "Loss at 9.",
            "Cause: data",
            "from step 260 to 220",
            "wte.weight",
            HOSTILE,
        ):
            assert words in story.inner_text()
        assert page.locator("img").count() == 0 and "taken" not in page.title()
        assert "smaller batch" in page.locator(".run").first.inner_text()

        story.get_by_text("Show in the charts").click()
        assert page.locator("#lr").evaluate("at => at.layout.xaxis.range") == [150, 350]
        page.locator("#z").scroll_into_view_if_needed()
        area = page.locator("#z").bounding_box()
        page.mouse.move(area["x"] + 150, area["y"] + 50)
        page.mouse.down()
        page.mouse.move(area["x"] + 250, area["y"] + 50, steps=3)
        page.mouse.up()
        first, last = page.locator("#ce").evaluate("at => at.layout.xaxis.range")
        assert 150 < first < last < 350
        page.wait_for_timeout(400)  # Or the drag would count as the first of the two clicks.
        page.mouse.dblclick(area["x"] + 150, area["y"] + 50)
        assert len(traces(page, "ce")["run"]["x"]) == 401


def test_the_mix_and_each_sources_loss_are_drawn(tmp_path, browser):
    """`math` joins after step 20 with a quarter of the tokens, and is renamed after step 30."""
    run = FakeRun(tmp_path)
    run.note("data", content={"survey": {"sources": {"web": {}, "math": {}}}})
    for step in range(1, 41):
        late = max(step - 20, 0)
        row = {"sources/web/tokens": 8 * step - 2 * late, "sources/web/loss": 3.0}
        name = "math" if step <= 30 else "sums"
        row |= {f"sources/{name}/tokens": 2 * late, f"sources/{name}/loss": 1.5} if late else {}
        run.train(step, **row)
    write_report([tmp_path], output := tmp_path / "report.html")
    with opened(browser, output) as page:
        shares, losses = traces(page, "share-0"), traces(page, "loss-0")
        assert page.locator("#share-0 path.js-fill").count() >= 3
    assert shares["web"]["y"] == [1] * 20 + [0.75] * 18
    assert shares["sums"]["y"] == [0] * 29 + [0.25] * 9
    assert (losses["math"]["x"], set(losses["math"]["y"])) == (list(range(21, 31)), {1.5})


def study(folder):
    """Two rates, and a cooldown from step 60 of the first. The second's batch doubles there."""
    runs = {}
    for name, rate in ("low", 1e-3), ("high", 3e-3), ("cooldown", 1e-3):
        settings = {"run_name": name, "optimizer": {"learning_rate": rate}}
        settings["callbacks"] = [{"name": "a.B", "args": {"note": HOSTILE[:40] * (name == "high")}}]
        settings["compile"] = {"mode": "default"} if name == "high" else None
        runs[name] = FakeRun(folder / name, settings)
    runs["cooldown"].step = 60
    runs["cooldown"].note("resume", save_id="a", checkpoint="/moved/low/step60")
    for name, run in runs.items():
        for step in range(run.step + 1, 81 if name == "cooldown" else 101):
            row = {"throughput/total_tokens": 10 * step + 10 * max(step - 60, 0) * (name == "high")}
            row |= {HELD: len(name) / step} if step % 30 == 0 or step == 80 else {}
            row |= {HOSTILE: step, "my/words": "text"} if name == "high" and step == 50 else {}
            run.train(step, **row)
            if step == 60:
                run.note("save", save_id="a" if name == "low" else "b")
    runs["high"].note("evaluation", **{"eval/downstream/piqa_acc": 0.5})
    return [run.folder for run in runs.values()]


def test_the_summary_has_the_settings_that_differ_the_last_scores_and_the_trunk(tmp_path):
    low, high, cooldown = write_report(folders := study(tmp_path), tmp_path / "r.html")
    keys = "optimizer.learning_rate", "compile", "callbacks[0].args.note"
    assert low["settings"] == dict(zip(keys, (1e-3, None, ""), strict=True))
    assert high["settings"] == dict(
        zip(keys, (3e-3, {"mode": "default"}, HOSTILE[:40]), strict=True)
    )
    assert high["scores"] == {
        HELD: {"step": 90, "value": 4 / 90},
        "eval/downstream/piqa_acc": {"step": 100, "value": 0.5},
    }
    assert (low["trunk"], cooldown["trunk"]) == (None, {"name": "low", "step": 60})
    with (folders[0] / "events.jsonl").open("a") as events:  # Step 60 is then another one.
        events.write('{"step": 70, "event": "rollback", "to_step": 50}\n')
    assert write_report(folders, tmp_path / "r.html")[2]["trunk"] is None


def test_a_study_is_compared_in_chromium(tmp_path, browser):
    write_report(study(tmp_path)[1:], output := tmp_path / "report.html")  # It finds the trunk.
    with opened(browser, output) as page:
        titles = page.locator("figcaption span").all_text_contents()
        assert titles[1:3] + titles[-1:] == ["eval/downstream/piqa_acc", HELD, HOSTILE]
        high = page.locator("#runs tbody tr").first.inner_text()
        assert all(text in high for text in ("0.003", "{mode: default}", HOSTILE[:40], "at 90"))
        assert page.locator("img").count() == 0
        page.get_by_role("columnheader", name="learning_rate").click()
        assert "from low at step 60" in page.locator("#runs tbody tr").first.inner_text()

        def ends(chart="ce"):
            found = traces(page, chart)
            return [(found[name]["x"][0], found[name]["x"][-2]) for name in NAMES]

        assert ends() == [(1, 60), (1, 100), (60, 80)]
        assert ends(page.locator(".chart").nth(2).get_attribute("id"))[2] == (60, 80)
        page.select_option("#axis", "tokens")
        assert ends() == [(10, 600), (10, 1400), (600, 800)]
        page.select_option("#axis", "time")
        assert ends() == [(1, 60), (1, 100), (60, 80)]
        page.locator("#smoothing").fill("100")
        drawn = traces(page, "ce")
        rough, smooth = (
            np.diff(drawn[name]["y"][:-1]).std() for name in ("high", "high, smoothed")
        )
        assert smooth < rough / 5
        assert drawn["cooldown, smoothed"]["y"][0] == drawn["low, smoothed"]["y"][-2]
        page.get_by_role("button", name="high").click()
        assert "high" not in traces(page, "ce")
        page.set_viewport_size({"width": 380, "height": 800})
        page.wait_for_function("() => document.documentElement.scrollWidth <= 380")


def test_status_of_several_runs_is_a_table_that_one_bad_folder_does_not_hide(tmp_path, capsys):
    folders = [*map(str, study(tmp_path))]
    assert main(["status", *folders, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert {run["run"]: run["step"] for run in found} == dict(
        zip(folders, (100, 100, 80), strict=True)
    )
    assert main(["status", str(tmp_path / "none"), *folders]) == 2
    printed = capsys.readouterr()
    heading, *lines = printed.out.splitlines()
    assert "none holds no log" in printed.err and [line.split()[0] for line in lines] == folders
    end = heading.index("Loss") + 4
    assert [line[end - 6 : end] for line in lines] == [f"{run['loss']:.4f}" for run in found]


def test_a_run_that_has_not_begun_is_named_and_the_others_are_reported(tmp_path, capsys):
    (queued := tmp_path / "queued").mkdir()
    report = ["report", "--json", f"--output={tmp_path / 'r.html'}", str(queued)]
    assert main(report) == 2 and not (tmp_path / "r.html").exists()
    assert main([*report, *map(str, study(tmp_path))]) == 2
    printed = capsys.readouterr()
    assert f"{queued} has no metrics.jsonl" in printed.err
    assert tuple(run["name"] for run in json.loads(printed.out)["runs"]) == NAMES


def test_one_high_step_in_a_million_is_still_drawn(tmp_path, browser):
    losses = np.random.default_rng(0).normal(3, 0.05, 1_000_000).round(3)
    losses[[123_456, 777_777]] = 9, 1
    lines = (f'{{"step": {at}, "{CE}": {loss}}}\n' for at, loss in enumerate(losses.tolist()))
    (tmp_path / "metrics.jsonl").write_text("".join(lines))
    write_report([tmp_path], output := tmp_path / "report.html")
    assert output.stat().st_size < 7e6
    with opened(browser, output) as page:
        line = traces(page, "ce")[tmp_path.name]
        assert page.locator("figcaption span").all_text_contents()[1:] == ["Cross-entropy variance"]
    points = dict(zip(line["x"], line["y"], strict=True))
    assert (points[123_456], points[777_777]) == (9, 1) and len(points) < 2100


def test_thinning_keeps_gaps_and_every_step_near_an_event():
    steps, values = np.arange(300_007), np.random.default_rng(0).normal(size=300_007)
    values[5003] = math.nan
    kept = curves.thin(steps, values, [200_000], 40_000)
    assert {0, 5003, *range(199_950, 200_050), 300_006} <= set(kept) and len(kept) < 41_000


def test_a_small_share_of_the_page_keeps_each_spike_and_the_true_mean():
    steps, values = np.arange(100_000), np.random.default_rng(0).normal(size=100_000)
    spikes = [*range(500, 100_000, 1000), *range(503, 100_000, 1000)]
    values[spikes] = np.linspace(10, 50, len(spikes))
    packed = curves.pack(Curve(Chart("a", "A", smooth=True), steps, values), [], 4000)
    drawn = np.frombuffer(base64.b64decode(packed["x"]), "<i4")
    means = np.frombuffer(base64.b64decode(packed["means"]["y"]), "<f4")
    assert set(spikes) <= set(drawn) and len(drawn) + len(means) <= 4000
    assert means.mean() == pytest.approx(values.mean(), rel=1e-3)


def test_a_runs_curves_share_its_points():
    many = [Curve(Chart("a", "A"), np.arange(n), np.zeros(n)) for n in (10**5, 10, 10**5)]
    assert sum(curves.share_out(many, 10_000)[::2]) == 10_000 - 10


def test_time_and_steps_lost_add_up(tmp_path, capsys):
    folder = eventful(tmp_path / "run")
    shutil.copytree(next(folder.glob("abandoned/resume-*")), folder / "abandoned/copy")
    assert main(["report", str(folder), "--output", str(tmp_path / "r.html"), "--json"]) == 0
    (run,) = json.loads(capsys.readouterr().out)["runs"]
    assert run["steps_lost"] == {"restarts": 30, "rollbacks": 40}
    steps = {"training": 400, "restarts": 30, "rollbacks": 40}
    assert run["seconds"] == steps | {"down": 70 + 4, "other": 2}
    assert (run["restarts"], run["seconds_lost"], len(run["spikes"])) == (2, 30 + 70 + 4, 1)


def test_with_no_tokenizer_at_hand_spikes_show_token_ids(tmp_path, caplog):
    (eventful(tmp_path) / "config.yaml").write_text("tokenizer: {identifier: ./gone.json}")
    (run,) = write_report([tmp_path], tmp_path / "r.html")
    assert run["spikes"][0]["instances"][0]["text"].startswith("60 47 115")
    assert "--tokenizer" in caplog.text
    (run,) = write_report([tmp_path], tmp_path / "r.html", "bytes")
    assert run["spikes"][0]["instances"][0]["text"] == HOSTILE


def test_spikes_are_decoded_with_the_tokenizer_that_made_their_files(tmp_path):
    run = FakeRun(tmp_path, {"tokenizer": {"identifier": "./other.json"}})
    known = KnownTokenizer.of(load_tokenizer("bytes"), "bytes").plain()
    run.note("data", id="a", data="abc", content={"survey": {"tokenizer": known}, "mixture": None})
    run.train(5).note(
        "spike", onset=5, kind="onset", instances=[{"index": 7, "tokens": [104, 105]}]
    )
    (spike,) = describe_spikes(Timeline(tmp_path), None)
    assert spike["instances"][0]["text"] == "hi"


@pytest.mark.parametrize("output", ["metrics.jsonl", "missing/r.html"])
def test_a_wrong_output_is_refused_and_overwrites_nothing(tmp_path, capsys, output):
    before = (FakeRun(tmp_path).train(3).folder / "metrics.jsonl").read_bytes()
    assert main(["report", str(tmp_path), "--output", str(tmp_path / output)]) == 2
    assert output in capsys.readouterr().err
    assert (tmp_path / "metrics.jsonl").read_bytes() == before


def test_empty_and_damaged_runs_give_a_page_or_a_clear_error(tmp_path):
    output, draw, pages = tmp_path / "r.html", random.Random(4), 0
    assert write_report([FakeRun(tmp_path / "empty").folder], output)[0]["step"] == 0
    folder = eventful(tmp_path / "run")
    for path in [*sorted(folder.rglob("metrics.jsonl")), *[folder / "events.jsonl"] * 5] * 4:
        original = path.read_bytes()
        path.write_bytes(damage(original, draw))
        with suppress(OlmoResumeError):
            pages += bool(json.dumps(write_report([folder], output)))
        path.write_bytes(original)
    assert 0 < pages < 32
