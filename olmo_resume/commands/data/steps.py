"""What a run's steps trained on."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from olmo_resume.checkpoint import upgrade
from olmo_resume.commands.data.files import FileFinder
from olmo_resume.commands.data.text import describe
from olmo_resume.config import TrainConfig, stage_configs
from olmo_resume.config.consent import read_run_config, with_variables
from olmo_resume.config.loader import with_overrides
from olmo_resume.data.corpus import Part, Place, list_entries, open_parts, place_of
from olmo_resume.data.identity import index_files, index_parts, is_packed
from olmo_resume.data.index import DataIndex, IndexedFile
from olmo_resume.data.mixture.listing import FileTable
from olmo_resume.data.mixture.order import MixtureOrder
from olmo_resume.data.mixture.repacked import Repacker
from olmo_resume.data.mixture.state import Mixture
from olmo_resume.data.mixture.unread import UnreadLists
from olmo_resume.data.order import EpochOrder
from olmo_resume.data.packing.documents import Documents, version_in
from olmo_resume.data.packing.spans import Spans
from olmo_resume.data.packing.store import PackStore
from olmo_resume.data.table import TableFile
from olmo_resume.data.tokenizer import Tokenizer, load_tokenizer
from olmo_resume.data.vocabulary import KnownTokenizer
from olmo_resume.errors import DataError, UserError
from olmo_resume.progress import Progress
from olmo_resume.runs import history
from olmo_resume.runs.timeline import Timeline


class _Data(NamedTuple):
    data_index: DataIndex
    table: FileTable
    order: MixtureOrder | None
    packs: TableFile | None  # Those of data.instance_table.


class RunData:
    """Reads a run folder, and changes nothing in it. `overrides` apply to its config.yaml."""

    def __init__(
        self, folder: Path, overrides: Sequence[str] = (), *, import_code: bool = False
    ) -> None:
        self._folder = folder
        self._overrides = overrides
        self._import_code = import_code
        self._epoch_order = lru_cache(1)(partial(EpochOrder, None))
        self._lists = UnreadLists(None)
        self._packs = PackStore(elsewhere=[folder / "train_data"])
        self._recorded: dict[str, Tokenizer | None] = {}  # By fingerprint.
        self._last: tuple[dict[str, Any], _Data] | None = None
        if overrides:
            self._config  # noqa: B018  A misspelt flag is reported even if no setting is needed.

    def close(self) -> None:
        self._lists.close()

    def steps(self, first: int, last: int) -> Iterator[tuple[int, list[int]]]:
        """Each step's global batch: as recorded, or else computed from the step's position."""
        self._check_range(first, last)
        recorded = history.read_indices(self._folder, first, last)
        coming = next(recorded, None)
        expected = first
        for row in history.read_rows(self._folder, first):
            if row["step"] > expected <= last:
                raise DataError(
                    f"The rows of {history.in_words([(expected, row['step'] - 1)])} are missing "
                    f"from {self._folder / history.METRICS}. Try another node's folder."
                )
            if row["step"] > last:
                return
            expected = row["step"] + 1
            while coming and coming[0] < row["step"]:
                coming = next(recorded, None)
            yield coming if coming and coming[0] == row["step"] else self._recompute(row)

    def stage(self, step: int) -> int | None:
        """None if the run had no stages."""
        event = self._timeline.stage_of(step)
        return event.stage if event else None

    def instances(self, step: int, indices: Sequence[int], *, text: bool) -> list[dict[str, Any]]:
        """Each instance's file and its index there, and with `text` what it says."""
        data, found = self._data_of(step), []
        table, data_index = data.table, data.data_index
        places, total = table.files_of(np.array(indices)), table.starts[-1]
        for number, place in zip(indices, places, strict=True):
            is_repacked = data.order and data.order.mixture.files[place].is_repacked
            if not 0 <= number < total * (2 if is_repacked else 1):
                raise self._not_its_own(step)
            file = table.files[data.packs.documents(number)["file"][0] if data.packs else place]
            instance = {"path": file["path"], "index": table.index_in_file(number)}
            instance |= {"source": file["source"]} if "source" in file else {}
            found.append(instance | ({"repacked": True} if number >= total else {}))
        if not text:
            return found
        show = partial(
            describe,
            tokenizer=self._tokenizer_of(data_index),
            length=data_index.sequence_length,
            packed=data_index.packed,
            eos_id=self._config.model.eos_token_id if self._masks_documents(step) else None,
        )
        pairs = zip(found, indices, strict=True)
        return [instance | show(self._places(step, number)) for instance, number in pairs]

    def _check_range(self, first: int, last: int) -> None:
        newest = history.last_row(self._folder) if self._folder.is_dir() else None
        if newest is None:
            raise UserError(f"{self._folder} holds no logged step. Give a run's save_folder.")
        oldest = next(history.read_rows(self._folder))
        if first < oldest["step"] or last > newest["step"]:
            missing = first if not oldest["step"] <= first <= newest["step"] else last
            raise UserError(
                f"{self._folder} has no step {missing}. "
                f"Choose from steps {oldest['step']} to {newest['step']}."
            )

    def _recompute(self, row: dict[str, Any]) -> tuple[int, list[int]]:
        step = row["step"]
        data = self._data_of(step)
        place: list[Any] = [row.get(f"data/{key}") for key in ("epoch", "position", "batch_size")]
        epoch, position, size = place
        whole = all(type(number) is int and number >= 0 for number in place)
        if not whole or not position < position + size <= data.data_index.instances:
            raise self._not_its_own(step)
        if data.order is None:
            shape = data.data_index.instances, self._seed(step), data.data_index.chunk_size
            return step, self._epoch_order(*shape).batch(epoch, position, size).tolist()
        batch = row.get("data/batch")
        if type(batch) is not int or batch < data.order.mixture.first_batch:
            raise self._not_its_own(step)
        start = Progress(step - 1, fast_forwarded=batch - step)
        return step, data.order.batch_at(start, size).tolist()

    def _not_its_own(self, step: int) -> DataError:
        return DataError(
            f"What {self._folder} has logged of step {step} does not fit its data. "
            "Check that its logs and config.yaml are the run's own."
        )

    def _data_of(self, step: int) -> _Data:
        if (logged := self._timeline.data_of(step)) is None:
            logged, launch = self._configured, self._timeline.launch_of(step)
            if launch and launch.start.data not in (None, logged["survey"]["fingerprint"]):
                logged = self._configured_raw
                if launch.start.data != logged["survey"]["fingerprint"]:
                    raise self._other_files(step)
        if self._last is None or self._last[0] is not logged:
            try:
                mixture = msgspec.convert(logged["mixture"], Mixture | None)
                data_index = DataIndex.from_json(logged["survey"])
                if not (data_index.instances and data_index.files and data_index.sequence_length):
                    raise self._not_its_own(step)
                order = MixtureOrder(mixture, self._lists) if mixture else None
                packs = self._table_of(data_index)
                self._last = logged, _Data(data_index, FileTable(data_index), order, packs)
            except (KeyError, TypeError, ValueError):
                raise self._not_its_own(step) from None
        return self._last[1]

    def _table_of(self, data_index: DataIndex) -> TableFile | None:
        if not (table := data_index.table) or not table["packs"]:
            return None
        return TableFile(self._config.data.instance_table or table["path"], expected=table)

    def _other_files(self, step: int) -> DataError:
        return DataError(
            f"The files that {self._folder / 'config.yaml'} names are not the data that step "
            f"{step} trained on. Name those files with {self._override}."
        )

    @property
    def _override(self) -> str:
        return f"--data.{'sources.NAME.' if self._config.data.listed_sources else ''}paths='[...]'"

    def _places(self, step: int, number: int) -> list[Place]:
        """Where the tokens of this instance of the step lie now."""
        data = self._data_of(step)
        if data.packs:
            return [
                Place(
                    part=self._part(step, data.table.files[file]),
                    stretches=[(start, length)],
                    documents=Spans(np.array([start]), np.array([length])),
                )
                for file, length, start in data.packs.documents(number).tolist()
            ]
        place = int(data.table.files_of(np.array([number]))[0])
        file, index = data.table.files[place], data.table.index_in_file(number)
        part = self._part(step, file)
        documents = Documents(part, self._config.model.eos_token_id, self._packs, version_in(file))
        table = documents.table(file)
        if data.order and number >= data.table.starts[-1]:
            mixture = data.order.mixture
            repacker = Repacker(self._packs, mixture.seed, mixture.plain)
            table = repacker.rest(mixture.files[place], documents)
        if table is not None and index >= len(table):
            raise self._not_its_own(step)
        return [place_of(part, index, data.data_index.sequence_length, table)]

    def _part(self, step: int, file: IndexedFile) -> Part:
        if (part := self._files.find(file)) is None:
            raise DataError(
                f"{file['path']} is gone, or is not the file that step {step} trained on. "
                f"If it has moved, pass {self._override}."
            )
        return part

    def _masks_documents(self, step: int) -> bool:
        stages = stage_configs(self._config)
        return stages[min(self.stage(step) or 0, len(stages) - 1)].data.generate_doc_lengths

    def _seed(self, step: int) -> int:
        settings = {"seed": self._config.seed, "data.seed": self._config.data.seed}
        settings |= {change.key: change.old for change in self._timeline.changes_after(step)}
        return next(seed for seed in (settings["data.seed"], settings["seed"]) if seed is not None)

    @cached_property
    def _files(self) -> FileFinder:
        return FileFinder(self._config.data)

    @cached_property
    def _timeline(self) -> Timeline:
        return Timeline(self._folder)

    @cached_property
    def _config(self) -> TrainConfig:
        config = with_overrides(read_run_config(self._folder), self._overrides)
        needed = ("data.paths", "data.label_mask_paths", "data.datasets", "data.sources")
        return with_variables(
            config,
            self._folder,
            needed=(*needed, "data.instance_table", "tokenizer"),
            consent=self._import_code,
        )

    @cached_property
    def _configured(self) -> dict[str, Any]:
        """For a step whose files the log does not list."""
        data, model = self._config.data, self._config.model
        if data.custom_dataset is not None:
            raise UserError(
                f"{self._folder} uses data.custom_dataset, whose code this command does not run. "
                "It shows the indices that save_data_indices recorded; look them up in that class."
            )
        if data.listed_sources:
            raise DataError(
                f"{self._folder / history.EVENTS} lacks the `data` event that lists the step's "
                "files. Try another node's folder."
            )
        try:
            parts = open_parts(list_entries(data), data.memmap_dtype, model.max_sequence_length)
        except DataError as error:
            raise DataError(f"{error} If the files have moved, pass {self._override}.") from None
        packed = is_packed(data, parts)
        data_index = index_files(data, model) if packed else index_parts(parts, data, model)
        return {"survey": data_index.to_json(), "mixture": None}

    @cached_property
    def _configured_raw(self) -> dict[str, Any]:
        data_index = DataIndex.from_json(self._configured["survey"])
        raw = upgrade.with_headers_as_tokens(data_index, upgrade.raw_samples(data_index))
        return {"survey": raw.to_json(), "mixture": None}

    def _tokenizer_of(self, data_index: DataIndex) -> Tokenizer:
        """The one that `prepare` recorded, unless it is gone or the user names another."""
        known = KnownTokenizer.recorded_in(data_index)
        if known is None or any(each.startswith("--tokenizer") for each in self._overrides):
            return self._tokenizer
        if known.fingerprint not in self._recorded:
            self._recorded[known.fingerprint] = known.open()
        return self._recorded[known.fingerprint] or self._tokenizer

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        identifier, vocab_size = self._config.tokenizer.identifier, self._config.model.vocab_size
        tokenizer = load_tokenizer(identifier)
        # Some configs round the vocabulary up, but none by a whole block of embeddings.
        if not 0 <= vocab_size - tokenizer.vocab_size < 1024:
            raise UserError(
                f"The tokenizer {identifier} has {tokenizer.vocab_size:,} tokens and the model "
                f"{vocab_size:,}. Name the one that made the data with --tokenizer.identifier=..."
            )
        return tokenizer
