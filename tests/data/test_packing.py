"""Packs of whole documents: how they are made, kept and read, and made anew within a pass."""

import random
import shutil
from collections import Counter
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from olmo_resume.config import DataConfig
from olmo_resume.config.sections import InstanceFilterConfig, SourceConfig
from olmo_resume.data import checks
from olmo_resume.data.corpus import Entry, open_parts
from olmo_resume.data.dataset import index_data, open_dataset
from olmo_resume.data.identity import differences
from olmo_resume.data.mixture.edits import cursors_at, edited
from olmo_resume.data.mixture.order import MixtureOrder
from olmo_resume.data.mixture.state import Mixture, to_json
from olmo_resume.data.mixture.unread import UnreadLists
from olmo_resume.data.order import EpochOrder
from olmo_resume.data.packing import documents as documents_module
from olmo_resume.data.packing.documents import Documents
from olmo_resume.data.packing.packer import Packs, best_fit
from olmo_resume.data.packing.report import counts_of, real_share
from olmo_resume.data.packing.spans import Spans
from olmo_resume.data.packing.store import Counts, PackStore
from olmo_resume.errors import DataError
from olmo_resume.progress import Progress
from tests.data.documents import documents_in, random_chats, write_prepared
from tests.data.helpers import EOS, PAD, dataset, model, surveyed, write


def everything(data):
    return data.read(range(len(data)))


def one_at_a_time(lengths, length):
    """Best fit decreasing, as a textbook has it. Each pack lists its documents' numbers."""
    packs, rooms, last_filled = [], [], []
    for turn, number in enumerate(sorted(range(len(lengths)), key=lambda n: -lengths[n])):
        fitting = [at for at, room in enumerate(rooms) if room >= lengths[number]]
        if not fitting:
            fitting = [len(packs)]
            packs, rooms, last_filled = [*packs, []], [*rooms, length], [*last_filled, 0]
        best = min(fitting, key=lambda at: (rooms[at], last_filled[at]))
        packs[best].append(number)
        rooms[best], last_filled[best] = rooms[best] - lengths[number], turn
    return packs


def test_packs_are_those_of_best_fit_over_a_stable_sort():
    for seed in range(60):
        choose = random.Random(seed)
        length = choose.choice([1, 7, 16, 300, 70_000])
        sizes = [choose.randint(1, length) for _ in range(choose.randint(1, 12))]
        lengths = [-(-choose.choice(sizes) // choose.randint(1, 4)) for _ in range(90)]
        spans = Spans.ending_at(np.cumsum(lengths))
        packs = best_fit(spans, length)
        numbers = np.searchsorted(spans.starts, packs.spans.starts)
        found = [each.tolist() for each in np.split(numbers, packs.offsets[1:-1])]
        assert found == one_at_a_time(lengths, length), seed


def test_text_is_split_at_the_eos_and_no_target_crosses_a_boundary(tmp_path):
    texts = [[2, 3, EOS], [*range(10, 20), EOS], [4, EOS], [5, 6]]
    path = write(tmp_path / "a.npy", np.concatenate(texts), "uint16")
    batch = everything(dataset([path], packing=True))
    assert batch.input_ids.tolist() == [
        [10, 11, 12, 13, 14, 15, 16, 17],
        [2, 3, EOS, 18, 19, EOS, 4, EOS],
        [5, 6, *[PAD] * 6],
    ]
    assert all(targets == ids[1:] for ids, targets in documents_in(batch))
    assert batch.position_ids[1].tolist() == [0, 1, 2, 0, 1, 2, 0, 1]
    assert batch.totals[2:] == (18, 13, 5)  # Real tokens, targets and documents.
    counts = counts_of(surveyed([path], packing=True))
    assert counts == Counts(documents=4, split_documents=1, kept_tokens=18)


def test_chats_need_only_their_files_named(tmp_path):
    chats, masks = random_chats(300, longest=8)
    chats[0][0] = 70_000
    path = write_prepared(tmp_path, chats, masks, dtype="uint32")
    data, shape = DataConfig(paths=[path]), model(32, vocab_size=70_001, pad_token_id=80_000)
    index = index_data(data, shape)
    batch = everything(open_dataset(data, shape, index))
    expected = [(c.tolist(), c[mask].tolist()) for c, mask in zip(chats, masks, strict=True)]
    assert sorted(documents_in(batch)) == sorted(expected)
    assert batch.input_ids.max() == 70_000 and real_share(index) > 0.97
    assert not list(checks.against_settings(index, data, shape, "data"))


def test_a_conversation_is_one_document_though_its_turns_end_with_the_eos(tmp_path):
    chats = [[5, EOS, 6, EOS, 7], [8, EOS, 9, 9, 9, EOS], [3, 4, 5, 6, 7, 8]]
    batch = everything(dataset([write_prepared(tmp_path, chats)], generate_doc_lengths=True))
    assert batch.doc_lens.tolist() == [[5, 3], [3, 5]]
    assert batch.position_ids is None and (batch.labels[:, :-1] == batch.input_ids[:, 1:]).all()


def test_long_chats_are_cut_or_left_out_and_all_is_counted(tmp_path):
    chats = [[2] * 11, [3] * 12, [4] * 5, [5] * 3]
    masks = [np.arange(len(c)) >= first for c, first in zip(chats, (7, 8, 1, 1), strict=True)]
    path = write_prepared(tmp_path, chats, masks)
    found = documents_in(everything(dataset([path])))
    assert found == [([2] * 8, [2]), ([4] * 5, [4] * 4), ([5] * 3, [5] * 2)]
    index = surveyed([path])
    assert counts_of(index) == Counts(4, 0, 1, 1, kept_tokens=16, cut_tokens=3, dropped_tokens=12)
    (warning,) = checks.against_settings(index, DataConfig(), model(), "data")
    assert "1 are cut, losing 3 tokens, and 1 that would have no target" in warning
    with pytest.raises(DataError, match=r"No conversation .* has a target within its first 1 tok"):
        surveyed([path], length=1)


def test_text_beside_chats_is_all_targets_and_padding_is_no_repetition(tmp_path):
    chats = write_prepared(tmp_path, [[2, 3, 4]], [[0, 0, 1]])
    text = write(tmp_path / "text.npy", [5, 6, EOS], "uint16")
    data = dataset([chats, text], 64, instance_filter=InstanceFilterConfig())
    assert documents_in(everything(data)) == [([2, 3, 4], [4]), ([5, 6, EOS], [6, EOS])]


def test_packing_text_with_no_eos_is_refused(tmp_path):
    data = DataConfig(paths=[write(tmp_path / "a.npy", range(2, 40), "uint16")], packing=True)
    with pytest.raises(DataError, match=r"data\.packing finds no documents"):
        list(checks.against_settings(index_data(data, model()), data, model(), "data"))


def test_packs_are_made_once_and_again_only_if_they_are_lost(tmp_path, monkeypatch):
    made = []
    monkeypatch.setattr(documents_module, "best_fit", lambda *a: made.append(1) or best_fit(*a))
    folder, chats = tmp_path / "train_data", random_chats(2000, longest=8)

    def start(path):
        data, store = DataConfig(paths=[path]), PackStore(folder)
        return everything(open_dataset(data, model(), index_data(data, model(), store), store))

    first = start(write_prepared(tmp_path / "here", *chats))
    assert start(moved := write_prepared(tmp_path / "moved", *chats)).digest == first.digest
    assert len(made) == 1
    (stored,) = folder.glob("packs/[!.]*")
    stored.write_bytes(stored.read_bytes()[:-9] + b"\xff" * 9)
    assert start(moved).digest == first.digest and len(made) == 2
    shutil.rmtree(folder)
    folder.touch()  # Nothing can be stored there now.
    assert start(moved).digest == first.digest


def test_where_documents_end_is_a_part_of_a_files_identity_while_it_is_used(tmp_path):
    ids = np.arange(2, 18)
    one, other = (write_prepared(tmp_path / str(n), np.split(ids, [n])) for n in (5, 6))
    bare = write(tmp_path / "bare.npy", ids, "uint16")

    def change(path, **settings):
        return "".join(differences(surveyed([one], **settings), surveyed([path], **settings)))

    assert change(other) == change(bare) == ""
    assert "end elsewhere" in change(other, packing=True)
    assert "end elsewhere" in change(other, generate_doc_lengths=True)
    assert "has lost the file that says where" in change(bare, generate_doc_lengths=True)
    masked = (surveyed([path], generate_doc_lengths=True) for path in (bare, one))
    assert "has gained the file that says where" in "".join(differences(*masked))
    assert differences(surveyed([one]), surveyed([one], packing=True)) == [
        "the documents are now packed"
    ]


class Run:
    """What the trainer does with the data, one instance a step. Each token is in the files once."""

    def __init__(self, data, length, folder):
        self.mixture, self.progress, self.index = None, Progress(), None
        self.folder, self.lists = folder, UnreadLists(folder)
        self.edit(data, length)

    def edit(self, data, length):
        shape, store = model(length, vocab_size=10_000), PackStore(self.folder)
        old, self.index = self.index, index_data(data, shape, store)
        self.opened = open_dataset(data, shape, self.index, store)
        mixture, self.progress = edited(
            self.mixture,
            self.progress,
            old or self.index,
            self.index,
            seed=3,
            batch_size=1,
            lists=self.lists,
            dataset=self.opened,
        )
        self.mixture = msgspec.convert(to_json(mixture), Mixture | None)

    @property
    def left_of_pass(self):
        if self.mixture is None:
            return self.index.instances - self.progress.position
        return sum(each.size - each.taken for each in cursors_at(self.mixture, self.progress))

    def draw(self, steps):
        """The real tokens of so many instances."""
        order, found = EpochOrder(None, self.index.instances, 3), []
        order = MixtureOrder(self.mixture, self.lists) if self.mixture else order
        data = self.opened.following(self.mixture)
        for _ in range(steps):
            start = self.progress.aligned(1, self.index.instances)
            ids = data.read(order.batch_at(start, 1)).input_ids
            found += ids[ids != PAD].tolist()
            self.progress = start.after_step(1, self.index.sequence_length)
        return found


def numbered_files(folder, choose, *, chats, longest):
    paths, first = [], 2
    for name in "ab":
        ends = np.cumsum([choose.randint(2, longest) for _ in range(choose.randint(20, 50))])
        documents, first = np.split(first + np.arange(ends[-1]), ends[:-1]), first + ends[-1]
        masks = [np.ones(len(each)) for each in documents] if chats else None
        paths.append(write_prepared(folder / name, documents, masks))
    return paths, set(range(2, first))


@pytest.mark.parametrize("seed", range(24))
def test_a_new_length_or_packing_repacks_what_the_pass_has_not_read(tmp_path, seed):
    choose, chats, always_packed = random.Random(seed), seed % 2, seed % 3
    paths, tokens = numbered_files(tmp_path, choose, chats=chats, longest=8 if chats else 30)
    data = DataConfig(sources={"s": SourceConfig(paths)}) if seed % 4 < 2 else DataConfig(paths)

    def any_cut():
        packing = bool(always_packed) or choose.random() < 0.5
        return replace(data, packing=packing), choose.choice([8, 11, 16, 24])

    run, seen = Run(*any_cut(), tmp_path / "train_data"), []
    for _ in range(4):
        seen += run.draw(choose.randint(0, run.left_of_pass // 3))
        if choose.random() < 0.3:
            shutil.rmtree(run.folder, ignore_errors=True)
        run.edit(*any_cut())
    run.edit(replace(data, packing=True), 12)
    seen += run.draw(run.left_of_pass)
    assert max(Counter(seen).values()) == 1
    # What is left of a conversation that was cut in two waits for the next pass.
    assert set(seen) == tokens or (chats and not always_packed)
    assert sorted(run.draw(run.index.instances)) == sorted(tokens)


def test_an_edit_that_keeps_the_length_keeps_the_packs(tmp_path):
    paths, tokens = numbered_files(tmp_path, random.Random(0), chats=True, longest=8)
    run = Run(DataConfig(paths[:1]), 16, tmp_path / "train_data")
    seen = run.draw(5)
    run.edit(DataConfig(paths), 16)
    assert not any(cursor.is_repacked for cursor in run.mixture.files)
    assert sorted(seen + run.draw(run.index.instances - 5)) == sorted(tokens)


def test_the_rest_of_a_pass_never_has_more_instances_than_a_whole_one(tmp_path, monkeypatch):
    path = write_prepared(tmp_path, [[2] * length for length in (3, 5, 2, 6)])
    (part,) = open_parts([Entry(path, None, None)], "uint16", 8)
    documents = Documents(part, EOS, PackStore(tmp_path))
    assert len(documents.instances(8, packed=True)) == 2
    # Best fit does worse on fewer documents too rarely for a small example.
    one_each = lambda spans, _: Packs(spans, np.arange(len(spans) + 1))  # noqa: E731
    monkeypatch.setattr(documents_module, "best_fit", one_each)
    rest = documents.unread(Spans(np.array([3]), np.array([5])), 8, packed=True)
    assert len(rest) == 2 and sorted(rest.spans.starts) == [0, 8, 10]
