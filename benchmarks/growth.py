"""How the cost of a resume and of the tools grows with a run's history, and with its sources.

The histories are written directly, so nothing is trained and no rank is launched. Each case
prepares its input, and returns the work to measure.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from olmo_resume.checkpoint import layout
from olmo_resume.checkpoint.background.archive import Archive
from olmo_resume.checkpoint.branches import MAIN, Branch, run_tag
from olmo_resume.checkpoint.catalog import Catalog
from olmo_resume.checkpoint.folder import arrange
from olmo_resume.checkpoint.manifest import MANIFEST, FileEntry, Head, Manifest, shard_name
from olmo_resume.checkpoint.source import Description
from olmo_resume.commands.inspect.describe import inspect
from olmo_resume.config import TrainConfig
from olmo_resume.data.index import DataIndex
from olmo_resume.data.mixture.changes import changes_between
from olmo_resume.data.mixture.edits import edited
from olmo_resume.data.mixture.forecast import Phase, forecast
from olmo_resume.data.mixture.order import MixtureOrder
from olmo_resume.data.mixture.unread import UnreadLists
from olmo_resume.progress import Progress
from olmo_resume.resume.decide import Origin, StartContext, choose, decide
from olmo_resume.runs import history
from olmo_resume.runs.timeline import Timeline

Work = Callable[[], object]
RUN, STEPS, BATCH = "run", 10, 64  # STEPS lie between two checkpoints.


def write_run(folder: Path, checkpoints: int, *, changes: bool) -> list[Head]:
    """With `changes`, each checkpoint is of another job, which changed a setting."""
    (folder / layout.BRANCHES).mkdir(parents=True)
    heads: list[Head] = []
    branch, events = MAIN, []
    for number in range(checkpoints):
        start, step = number * STEPS, (number + 1) * STEPS
        if changes or not heads:
            events.append({"event": "start", "step": start})
        if changes and heads:
            record = Branch(
                time_ns=2 * number,
                step=start,
                run=run_tag(RUN),
                name=f"after-step{start}",
                parent=branch,
                recipe=f"{number:x}",
                gives_up_to=start,
            )
            (folder / layout.BRANCHES / record.file_name).touch()
            branch = record.id
            events.append({"event": "resume", "step": start, "save_id": heads[-1].save_id})
        head = Head(
            save_id=f"{number:032x}",
            run_id=RUN,
            step=step,
            saved_ns=2 * number + 1,
            ephemeral=False,
            node_local=False,
            ranks=1,
            total_bytes=8,
            branch=branch,
        )
        _write_checkpoint(folder / f"step{step}", head)
        heads.append(head)
        events.append({"event": "data", "step": start, "id": str(number), "content": {"n": number}})
        events.append({"event": "save", "step": step, "save_id": head.save_id})
    (folder / history.EVENTS).write_text("".join(f"{json.dumps(each)}\n" for each in events))
    return heads


def _write_checkpoint(folder: Path, head: Head) -> None:
    manifest = Manifest(
        head=head,
        description=Description(Progress(step=head.step), run_id=RUN),
        block_bytes=1 << 20,
        specs={},
        runs={},
        files=[FileEntry(size=8, checksum="0" * 16)],
    )
    folder.mkdir()
    (folder / shard_name(0)).write_bytes(bytes(8))
    (folder / MANIFEST).write_bytes(manifest.encode())


def resume_after_changes(folder: Path, changes: int) -> Work:
    """List the folder, choose a checkpoint, decide, and put the folder on that branch."""
    newest = write_run(folder, changes, changes=True)[-1]
    config = TrainConfig(save_folder=str(folder), try_load_latest_save=True)
    context = StartContext(time_ns=newest.saved_ns + 1, new_run_id="another")

    def work() -> object:
        catalog = Catalog([layout.list_run(str(folder))])
        chosen = choose(catalog, config, context).checkpoints[0]
        origin = Origin(
            location=chosen.location,
            step=chosen.step,
            run_id=RUN,
            head=chosen.head,
            by_name=False,
            place="inside",
            saved_recipe="old",
            recipe="new",
            changed=True,
        )
        plan = decide(catalog, config, context, origin)
        arrange(folder, [*catalog.tree.branches, *plan.new], RUN, plan.branch, plan.new[-1])
        return chosen.step

    return work


def review_of_uploads(folder: Path, checkpoints: int) -> Work:
    """Find which checkpoints the remote folder lacks: here, the later half."""
    heads = write_run(folder / "local", checkpoints, changes=False)
    write_run(folder / "remote", checkpoints // 2, changes=False)

    def work() -> object:
        archive = Archive(str(folder / "remote"))
        lacking = archive.lacking(heads)
        return len(lacking) - len(archive.declined(lacking))

    return work


def inspect_checkpoints(folder: Path, checkpoints: int) -> Work:
    write_run(folder, checkpoints, changes=False)
    return lambda: inspect(str(folder))["checkpoints"][-1]["parent"]


def timeline_of_jobs(folder: Path, jobs: int) -> Work:
    """Find each job's data in the events, as `report` and `data` do."""
    write_run(folder, jobs, changes=True)

    def work() -> object:
        timeline = Timeline(folder)
        return [timeline.data_of(launch.step + 1) for launch in timeline.current][-1]

    return work


def _sources(count: int, *, version: str = "") -> DataIndex:
    """Of 1,000 instances each, with one pass and unequal weights, so that they run out in turn."""
    names = [f"source{number}" for number in range(count)]
    files = [
        {"path": name + version, "sample": name + version, "count": 16_000, "source": name}
        for name in names
    ]
    settings = {name: {"weight": 1 + n / count, "max_passes": 1} for n, name in enumerate(names)}
    return DataIndex(files=files, sequence_length=16, sources=settings)


def _train_on(index: DataIndex, *, share: float) -> object:
    """Forecast a run through this share of the data, and find its last batch."""
    steps = int(share * 1000 * len(index.files)) // BATCH
    forecast(None, index, [Phase(index, Progress(), steps, BATCH)], seed=0)
    lists = UnreadLists(None)
    mixture, _ = edited(None, Progress(), index, index, seed=0, batch_size=BATCH, lists=lists)
    return len(MixtureOrder(mixture, lists).batch_at(Progress(step=steps - 1), BATCH))


def limited_sources(_folder: Path, count: int) -> Work:
    """The run ends before a source has had its max_passes."""
    return lambda: _train_on(_sources(count), share=0.5)


def exhausted_sources(_folder: Path, count: int) -> Work:
    """Nearly all run out, and each time the others' weights make a new tree."""
    return lambda: _train_on(_sources(count), share=1)


def replaced_sources(_folder: Path, count: int) -> Work:
    """Say what has changed, when every source has other files."""
    old, new = _sources(count), _sources(count, version="-new")
    return lambda: len(changes_between(old, new).files)


def edit_after_edits(folder: Path, edits: int, tokens: int = 6_000_000) -> Work:
    """Each edit sets another sequence length, and is followed by a step and the removal of lists.

    The work is one more edit. It returns the bytes that the folder then holds.
    """
    file = {"path": "tokens", "sample": "tokens", "count": tokens}
    lists = UnreadLists(folder)
    state: dict[str, Any] = {"mixture": None, "progress": Progress()}

    def index(number: int) -> DataIndex:
        length = (16, 32)[number % 2]
        return DataIndex(files=[file], sequence_length=length, instances=tokens // length)

    def edit(number: int) -> object:
        old, new = index(number), index(number + 1)
        now = state["progress"].after_step(BATCH, old.sequence_length)
        state["mixture"], state["progress"] = edited(
            state["mixture"], now, old, new, seed=0, batch_size=BATCH, lists=lists
        )
        lists.keep_only(state["mixture"])
        return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())

    for number in range(edits):
        edit(number)
    return lambda: edit(edits)


# Each case with a large size that is still usual. It also runs at a tenth and at ten times that.
CASES: dict[Callable[[Path, int], Work], int] = {
    resume_after_changes: 500,
    review_of_uploads: 1000,
    inspect_checkpoints: 1000,
    timeline_of_jobs: 500,
    limited_sources: 200,
    exhausted_sources: 200,
    replaced_sources: 200,
    edit_after_edits: 20,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [case.__name__ for case in CASES]
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    chosen = parser.parse_args().cases
    for case, usual in CASES.items():
        for size in (usual // 10, usual, 10 * usual) if case.__name__ in chosen else ():
            with tempfile.TemporaryDirectory() as folder:
                work = case(Path(folder), size)
                began = time.process_time()
                result = work()
                seconds = time.process_time() - began
            held = f", {result / 1e6:.1f} MB stored" if case is edit_after_edits else ""
            print(f"{case.__name__:<22} {size:>7,}: {seconds:8.3f} s of CPU{held}", flush=True)


if __name__ == "__main__":
    main()
