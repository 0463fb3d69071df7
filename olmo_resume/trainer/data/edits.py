"""Carries the run's place over to the data in force, and says what that will lead to."""

from olmo_resume.data.index import DataIndex
from olmo_resume.data.mixture.changes import changes_between
from olmo_resume.data.mixture.edits import edited
from olmo_resume.data.mixture.forecast import Phase, SourceForecast, forecast
from olmo_resume.data.mixture.listing import numbering
from olmo_resume.optim.schedule import spans
from olmo_resume.trainer.data.files import TrainingData
from olmo_resume.trainer.state import Parts, Timetable, TrainState


def carry_over(data: TrainingData, state: TrainState, old: DataIndex) -> TrainState:
    """Go on in `data` from a state that counts in `old`. Collective.

    A resume and a stage both come here, which is why the one equals the other.
    """
    config = data.config
    new = data.index
    before = state.parts.mixture.current
    size = config.global_train_batch_size
    with data.files.world.raise_on_all_ranks():
        after = edited(
            before,
            state.progress,
            old,
            new,
            seed=config.data_seed,
            batch_size=size,
            lists=data.files.lists,
            dataset=data.dataset,
        )
    # Paths tell copies of a file apart, and another node may have others.
    state.parts.mixture.current, progress = data.files.world.broadcast(after)
    data.follow(state.parts.mixture.current)
    if old.files and new.files:
        _follow_the_files(data, state.parts, old)
    return state.at(progress)


def _follow_the_files(data: TrainingData, parts: Parts, old: DataIndex) -> None:
    """Bring what is counted by source or by file up to date, and note the edit for the log."""
    new = data.index
    changes = data.files.world.broadcast(changes_between(old, new))
    stats, tokens = parts.batch_stats, parts.mixture.tokens
    kept = {name: count for name, count in tokens.items() if name not in changes.names}
    parts.mixture.tokens = kept | {
        to: tokens[was] for was, to in changes.names.items() if was in tokens
    }
    if changes.in_words:
        data.files.edits.append((old, changes.in_words))
    if changes.files or changes.weights:
        stats.reset()  # What was usual need not be now.
    else:
        paths = ([index.files[n]["path"] for n in numbering(index)] for index in (old, new))
        stats.rename_sources(dict(zip(*paths, strict=True)))


def look_ahead(data: TrainingData, timetable: Timetable) -> dict[str, SourceForecast]:
    """Open the data of each stage to come, and refuse a run that it cannot fill. Collective."""
    config = timetable.config
    phases = [
        Phase(data.files.index_of(each), start, steps or 0, each.global_train_batch_size)
        for each, start, steps, _ in spans(config, timetable.next_start, data.instances)
    ]
    mixture = timetable.state.parts.mixture.current
    return forecast(mixture, data.index, phases, config.data_seed, timetable.skipped_ranges)
