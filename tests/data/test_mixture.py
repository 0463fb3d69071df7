"""The order of a mixture and its edits, with no files: a survey is all that they need."""

import itertools
import json
import math
import random
from collections import Counter
from fractions import Fraction

import msgspec
import numpy as np
import pytest
import xxhash

from olmo_resume.data.index import DataIndex
from olmo_resume.data.mixture import order as order_module
from olmo_resume.data.mixture import shuffles, unread
from olmo_resume.data.mixture.changes import changes_between
from olmo_resume.data.mixture.edits import edited
from olmo_resume.data.mixture.forecast import Phase, cautions, forecast
from olmo_resume.data.mixture.listing import FileTable, instances_in_use, keys_of, numbering
from olmo_resume.data.mixture.order import MixtureOrder
from olmo_resume.data.mixture.shares import ENDLESS, Shares
from olmo_resume.data.mixture.state import Mixture, to_json
from olmo_resume.data.mixture.unread import UnreadLists
from olmo_resume.data.order import EpochOrder
from olmo_resume.errors import DataError
from olmo_resume.progress import Progress
from olmo_resume.storage.threads import in_threads

LENGTH = 4


def survey(sources, length=LENGTH, **settings):
    """`sources` gives each name's files, as "NAME:INSTANCES"; a list of them is `data.paths`.

    A keyword gives that source's weight, or its weight and max_passes.
    """
    listed = sources if isinstance(sources, dict) else {None: sources}
    files = [
        {"path": file, "sample": file, "whole": None, "count": int(file.split(":")[1]) * LENGTH}
        | ({"source": name} if name else {})
        for name, files in listed.items()
        for file in files
    ]
    found = {"files": files, "sequence_length": length}
    found["instances"] = sum(file["count"] // length for file in files)
    if isinstance(sources, dict):
        given = {name: settings.get(name, 1) for name in sources}
        pairs = {name: x if isinstance(x, tuple) else (x, None) for name, x in given.items()}
        found["sources"] = {n: {"weight": w, "max_passes": m} for n, (w, m) in pairs.items()}
    return DataIndex(**found)


class Run:
    """What the trainer does with a mixture. Its state goes through JSON at each edit."""

    def __init__(self, first, folder=None, seed=1, batch_size=1):
        self.folder, self.lists, self.seed = folder, UnreadLists(folder), seed
        self.survey, self.mixture, self.progress = first, None, Progress()
        self.edit(first, batch_size)

    def edit(self, new, batch_size=None):
        self.size = batch_size or self.size
        settings = {"seed": self.seed, "batch_size": self.size, "lists": self.lists}
        mixture, self.progress = edited(self.mixture, self.progress, self.survey, new, **settings)
        self.mixture = msgspec.convert(json.loads(json.dumps(to_json(mixture))), Mixture | None)
        self.survey, self.table = new, FileTable(new)
        self.keys = [keys_of(new)[place] for place in numbering(new)]
        if self.mixture:
            self.order = MixtureOrder(self.mixture, self.lists)
        else:
            self.order = EpochOrder(None, new.instances, self.seed)

    def draw(self, steps):
        """Each instance's file, by its key, and its index there."""
        found = []
        for _ in range(steps):
            start = self.progress.aligned(self.size, instances_in_use(self.survey))
            indices = self.order.batch_at(start, self.size)
            files = self.table.files_of(indices)
            within = (indices - self.table.starts[files]).tolist()
            found += zip((self.keys[file] for file in files), within, strict=True)
            self.progress = start.after_step(self.size, self.survey.sequence_length)
        return found


@pytest.fixture
def small_pieces(monkeypatch):
    """So that a few dozen instances cross every boundary that billions do."""
    monkeypatch.setattr(order_module, "_CHUNK", 48)
    monkeypatch.setattr(shuffles, "_LEAF", 12)


def random_edit(choose, sources, settings, pool):
    names, listed = list(sources), {file for files in sources.values() for file in files}
    name, unlisted = choose.choice(names), [file for file in pool if file not in listed]
    new_name, kind = f"s{choose.randrange(10**6)}", choose.randrange(9)
    if kind == 0:
        settings[name] = choose.choice([0, 0.1, 1, 2.5, 7]), settings.get(name, (1, None))[1]
    elif kind == 1:
        settings[name] = settings.get(name, (1, None))[0], choose.choice([None, 0.5, 1, 2, 2.5])
    elif kind == 2 and unlisted:  # A new file, or one that comes back.
        sources[name].append(choose.choice(unlisted))
    elif kind == 3 and unlisted:
        sources[new_name] = [choose.choice(unlisted)]
    elif kind == 4:
        sources[name].remove(choose.choice(sources[name]))
    elif kind == 5:
        del sources[name]
    elif kind == 6:
        sources[new_name] = sources.pop(name)[::-1]
        settings[new_name] = settings.get(name, (1, None))
    elif kind == 7:
        sources[name].append(choose.choice(sources[name]))
    else:
        file = choose.choice(sources[name])
        moved, sources[name] = [file] * sources[name].count(file), list(set(sources[name]) - {file})
        sources[name].sort()
        sources.setdefault(choose.choice([*names, new_name]), []).extend(moved)
    for empty in [name for name, files in sources.items() if not files]:
        del sources[empty]


def check_edit_sequence(seed, folder):
    choose = random.Random(seed)
    pool = [f"{name}:{choose.randint(1, 14)}" for name in "abcdef"]
    sources, settings = {"one": pool[:2], "two": pool[2:3]}, {}
    seen, total = {}, Counter()  # Each file's instances in its present pass, and in all.
    if seed % 4:
        run = Run(survey(sources), seed=seed)
    else:
        run = Run(survey(pool[:3]), folder, seed, choose.randint(1, 3))
        for key, index in run.draw(choose.randint(0, run.survey.instances // run.size)):
            seen.setdefault(key, set()).add(index)
            total[key] += 1
    for _ in range(4):
        for _ in range(choose.randint(1, 3)):
            if sources:
                random_edit(choose, sources, settings, pool)
        if not any(settings.get(name, (1,))[0] for name in sources):
            return
        new = survey(sources, **settings)
        before = run.mixture
        run.edit(new, choose.randint(1, min(5, instances_in_use(new))))
        mixture, sizes = run.mixture, {cursor.key: cursor.size for cursor in run.mixture.files}
        source_of = {key: source for source in mixture.sources for key in source.files}

        def has_left(key, source_of=source_of, sizes=sizes):
            return total[key] < math.floor((source_of[key].max_passes or 1e9) * sizes[key])

        left = run.order.shares.within(ENDLESS) - mixture.place_of(run.progress.next_batch)
        drawn, counts = run.draw(min(choose.randint(0, 40), left) // run.size), Counter()
        weights = sum(source.weight for source in mixture.sources)
        is_new = before is None or mixture.place_of(run.progress.next_batch) == len(drawn)
        for number, (key, index) in enumerate(drawn, 1):
            source = source_of[key]
            assert has_left(key) and source.weight
            if len(seen.setdefault(key, set())) == sizes[key]:
                lost = [k for k in source.files if has_left(k) and len(seen.get(k, ())) < sizes[k]]
                assert not lost, "a pass began before the last had ended"
                seen |= {k: set() for k in source.files if len(seen.get(k, ())) == sizes[k]}
            assert index not in seen[key] and 0 <= index < sizes[key]
            seen[key].add(index)
            total[key] += 1
            counts[source] += 1
            if is_new and not any(each.max_passes for each in mixture.sources):
                assert all(
                    abs(counts[s] - number * s.weight / weights) < 2 for s in mixture.sources
                )
        if len(drawn) == left:
            assert not any(has_left(key) for key in sizes if source_of[key].weight)


@pytest.mark.parametrize(
    "seeds", [range(300), pytest.param(range(300, 2300), marks=pytest.mark.slow)]
)
def test_random_edits_repeat_and_lose_nothing(small_pieces, tmp_path, seeds):
    for seed in seeds:
        try:
            check_edit_sequence(seed, tmp_path)
        except AssertionError as error:
            raise AssertionError(f"with seed {seed}") from error


@pytest.mark.parametrize(
    "weights",
    [[1, 1, 2, 3, 5, 8, 13, 21, 34], [60] + [1] * 60, [0.001, 1], [7] * 20, [3, 0, 1e-9, 2]],
)
@pytest.mark.parametrize("start", [0, 10**13])
def test_each_source_keeps_within_two_instances_of_its_weight(weights, start):
    exact = [Fraction(str(weight)) for weight in weights]
    shares = Shares(exact, [ENDLESS] * len(weights))
    given = np.cumsum(shares.sources(start, start + 3000)[:, None] == range(len(weights)), axis=0)
    assert (shares.counts(start) + given[-1]).tolist() == shares.counts(start + 3000)
    parts = [weight / sum(exact) for weight in exact]
    ahead = [float(count - start * p) for count, p in zip(shares.counts(start), parts, strict=True)]
    assert abs(ahead + given - np.outer(range(1, 3001), np.array(parts, float))).max() < 1.7


def deviation(counts):
    """How many standard deviations the chi-square statistic lies from what even odds give."""
    counts = np.ravel(counts)
    statistic = ((counts - counts.mean()) ** 2).sum() / counts.mean()
    return abs(statistic - len(counts) + 1) / math.sqrt(2 * len(counts) - 2)


@pytest.mark.parametrize("size", [2, 3, 5, 17, 1000, 10**10])
def test_a_files_shuffle_is_uniform(size):
    """Every order of a small file is as likely as another, and so is every pair of neighbours."""
    shown, bins = (size, size) if size <= 5 else (2, min(size, 20))
    keys = np.repeat(shuffles.keyed(7, np.arange(30_000)), shown)
    found = shuffles.permuted(np.tile(np.arange(shown), 30_000), size, keys).reshape(-1, shown)
    for part in (found % bins, found * bins // size):
        outcomes = Counter(map(tuple, part.tolist()))
        assert len(outcomes) == (math.perm(size, shown) if size == bins else bins**2)
        assert deviation(list(outcomes.values())) < 4


def test_a_sources_shuffle_is_uniform_and_new_in_each_pass(monkeypatch):
    monkeypatch.setattr(shuffles, "_LEAF", 3)
    drawn = Run(survey({"a": ["x:3", "y:1", "z:1"]}), batch_size=5).draw(2400)
    orders = Counter(tuple(drawn[start : start + 5]) for start in range(0, len(drawn), 5))
    assert len(orders) == 120 and all(len(set(order)) == 5 for order in orders)
    assert deviation(list(orders.values())) < 4


def test_large_files_are_interleaved_with_the_spread_of_a_true_shuffle():
    counts, place = np.array([3, 1]) * 10**5, 10**5
    given = [shuffles.stretch_at(place, counts, key).given_by(place)[1] for key in range(400)]
    spread = math.sqrt(place * (1 / 4) * (3 / 4) * (3 / 4))  # Of the hypergeometric distribution.
    assert abs(np.mean(given) - place / 4) < 4 * spread / 20
    assert 0.86 < np.std(given) / spread < 1.14


def test_the_order_keeps_its_bits_at_any_depth():
    """Runs under way rely on these very instances."""
    run = Run(survey({"a": ["x:7000000000", "y:3000000000"], "b": ["z:9"]}, a=3), batch_size=512)
    digest = xxhash.xxh3_64()
    for skipped in (0, 10**7, 10**8):
        digest.update(run.order.batch_at(Progress(fast_forwarded=skipped), 512).astype("<i8").data)
    assert digest.hexdigest() == "741da94408378240"


def test_names_listings_and_batch_sizes_change_no_instance(small_pieces):
    first = survey({"a": ["x:9", "y:30"], "b": ["z:11"]}, a=3, b=1)
    second = survey({"c": ["z:11"], "b": ["y:30", "x:9"]}, b=0.3, c=0.1)
    run = Run(first, batch_size=3)
    drawn = run.draw(7)
    run.edit(second, batch_size=7)
    assert drawn + run.draw(12) == Run(first).draw(105)
    assert changes_between(first, second) == ([], [], {"a": "b", "b": "c"})


def test_skipped_batches_are_those_that_would_have_come(small_pieces):
    first, second = survey({"a": ["x:9", "y:30"]}), survey({"a": ["y:30"], "b": ["z:5"]})
    reading, skipping = Run(first, batch_size=4), Run(first, batch_size=4)
    reading.draw(25)
    skipping.progress = skipping.progress.after_skipping(25, 4, 39)
    for run in (reading, skipping):
        run.edit(second)
    assert reading.draw(20) == skipping.draw(20)


def test_a_file_listed_twice_is_read_twice_in_two_orders():
    drawn = Run(survey({"a": ["x:20", "x:20"]})).draw(40)
    first, second = ([index for key, index in drawn if key[-1] == mention] for mention in "12")
    assert sorted(first) == sorted(second) == list(range(20)) and first != second


@pytest.mark.parametrize("plain", [True, False])
def test_a_file_keeps_its_place_when_its_copy_goes_and_comes_back(tmp_path, plain):
    def listed(*names):
        files = ["a:30"] * len(names)
        found = survey(files if plain else {"x": files})
        for file, name in zip(found.files, names, strict=True):
            file["path"] = name
        return found

    run, read = Run(listed("a", "b"), tmp_path), []
    for names, steps in [("ab", 20), ("b", 5), ("b", 5), ("ab", 30)]:
        run.edit(listed(*names))
        run.keys = [names[place] for place in numbering(run.survey)]
        read += run.draw(steps)
    assert sorted(read) == [(name, index) for name in "ab" for index in range(30)]
    assert changes_between(listed("a", "b"), listed("b")).files[-1] == "a was removed"


def test_an_edited_epoch_ends_when_the_files_that_are_left_have_been_read(tmp_path):
    run = Run(survey(["x:30", "y:20"]), tmp_path)
    of_x = [each for each in run.draw(75)[50:] if each[0][0] == "x"]
    run.edit(survey(["new:10", "x:30"]))
    assert (run.progress.epoch, run.progress.position) == (1, len(of_x))
    assert len({*of_x, *run.draw(40 - len(of_x))}) == 40
    assert run.progress.aligned(1, 40).epoch == 2


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("lengths", [(8, 4), (4, 8), (4, 12, 4), (6, 4, 10, 2)])
def test_another_sequence_length_repeats_no_token(small_pieces, tmp_path, plain, lengths):
    """A pass ends with every instance of the last length read, or sharing a token with one read."""
    files, read = ["x:90", "y:61"], set()
    listed = [survey(files if plain else {"a": files}, length) for length in lengths]
    run = Run(listed[0], tmp_path)
    for each, length in zip(listed, lengths, strict=True):
        run.edit(each)
        tokens = {
            (key, index): {(key, index * length + token) for token in range(length)}
            for key, file in zip(keys_of(each), each.files, strict=True)
            for index in range(file["count"] // length)
        }
        free = {instance for instance, own in tokens.items() if own.isdisjoint(read)}
        drawn = run.draw(len(free) if each is listed[-1] else 9)
        assert len(set(drawn)) == len(drawn) and set(drawn) <= free
        read |= set().union(*map(tokens.get, drawn))
    assert sorted(run.draw(len(tokens))) == sorted(tokens)
    if lengths[-1] == LENGTH:
        assert len(read) == 151 * LENGTH


def test_a_lost_or_damaged_list_is_made_again_and_another_shuffle_is_refused(tmp_path, monkeypatch):
    run = Run(survey(["x:1500", "y:20"]), tmp_path)
    run.draw(100)
    run.edit(survey(["x:1500"]))

    def rest():
        return MixtureOrder(run.mixture, UnreadLists(tmp_path)).instances(0, 1300).tolist()

    expected, (path,) = rest(), (tmp_path / "unread").glob("[!.]*")
    whole = path.read_bytes()
    for damaged in (b"", whole[:5000], whole[:6000] + bytes(8) + whole[6008:], whole[4104:]):
        path.write_bytes(damaged)
        assert rest() == expected
    for stored in [path, *tmp_path.glob("*.npy")]:
        stored.unlink()
    monkeypatch.setattr("olmo_resume.data.order.shuffled", lambda n, *_: np.arange(n, dtype="<u4"))
    with pytest.raises(DataError, match="NumPy"):
        rest()


def test_only_the_lists_of_the_present_mixture_are_kept_and_no_instance_changes(tmp_path):
    kept, pruned = (Run(survey(["x:500", "y:200"]), tmp_path / name) for name in "ab")
    for files, length in ((["x:500", "y:200"], 2), (["x:500"], 8), (["y:200", "x:500"], 2)):
        assert pruned.draw(10) == kept.draw(10)
        for run in (kept, pruned):
            run.edit(survey(files, length))
        (tmp_path / "b/unread/notes.txt").touch()
        pruned.lists.keep_only(pruned.mixture)
        assert len(list((tmp_path / "b/unread").glob("[!.]*"))) == 3  # A dropped file's too.
    assert pruned.draw(2000) == kept.draw(2000)


def test_ranks_that_share_a_folder_make_each_list_once(tmp_path, monkeypatch):
    runs, made, real = (
        [Run(survey(["x:50", "y:20"]), tmp_path) for _ in range(4)],
        [],
        unread._write,
    )
    monkeypatch.setattr(unread, "_write", lambda *a: made.append(a[0]) or real(*a))
    for run in runs:
        run.draw(10)
    in_threads(lambda run: run.edit(survey(["y:20", "x:50"])), runs)
    assert len(made) == 2 and len({run.mixture for run in runs}) == 1


def test_the_forecast_is_what_then_happens():
    first = survey({"web": ["x:500"], "math": ["y:10", "z:5"]}, web=3, math=(1, 6))
    second = survey({"web": ["x:500"], "math": ["y:10", "z:5"]}, web=1, math=(1, 6))
    phases = [Phase(first, Progress(), 30, 4), Phase(second, Progress(step=30), 40, 8)]
    forecasts = forecast(None, first, phases, seed=1)
    run = Run(first, batch_size=4)
    drawn = run.draw(30)
    run.edit(second, 8)
    steps = [run.draw(1) for _ in range(40)]
    counts = Counter(key[0] == "x" for key, _ in itertools.chain(drawn, *steps))
    assert (forecasts["web"].passes, forecasts["math"].passes) == (counts[True] / 500, 6)
    last = max(n for n, step in enumerate(steps, 31) if any(key[0] != "x" for key, _ in step))
    assert counts[False] == 90 and forecasts["math"].runs_out_at == last + 1
    assert [line.split(":")[0][:34] for line in cautions(forecasts)] == [
        "The source math will be repeated h",
        "The source math reaches its max_pa",
    ]


def test_a_run_is_refused_only_if_max_passes_cannot_fill_it():
    capped = survey({"a": ["x:10"], "b": ["y:8"]}, a=(5, 2), b=(1, 2.5))
    assert forecast(None, capped, [Phase(capped, Progress(), 10, 4)], 1)["b"].passes == 2.5
    for steps, skip in ((11, []), (10, [(3, 3)])):
        with pytest.raises(DataError, match=r"max_passes cannot fill .* 40 instances .* need 44"):
            forecast(None, capped, [Phase(capped, Progress(), steps, 4)], 1, skip)


def test_each_edit_is_told():
    old = survey({"a": ["x:9", "y:9"], "b": ["z:9"], "c": ["w:9"]})
    new = survey({"a": ["x:9", "v:9"], "B": ["z:9", "y:9"], "d": ["u:9"]}, 8, a=(2, 4))
    assert sorted(changes_between(old, new).in_words) == [
        "the sequence length was 4 and is 8",
        "the source B had 33.33% of the weight and has 25%",
        "the source a had 33.33% of the weight and has 50%",
        "the source a had max_passes none and has 4",
        "the source b is now B",
        "the source c was removed",
        "the source d was added",
        "u:9 was added to d",
        "v:9 was added to a",
        "w:9 was removed",
        "y:9 moved from a to B",
    ]
