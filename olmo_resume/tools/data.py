"""What a run's steps trained on."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from olmo_resume.analysis.timeline import Timeline
from olmo_resume.config import TrainConfig, load_config
from olmo_resume.data.corpus import Corpus, open_parts
from olmo_resume.data.identity import survey_parts
from olmo_resume.data.order import EpochOrder
from olmo_resume.data.tokenizer import Tokenizer, load_tokenizer
from olmo_resume.errors import DataError, UserError
from olmo_resume.tracking import history


class RunData:
    """Reads a run folder, and changes nothing in it. `overrides` apply to its config.yaml."""

    def __init__(self, folder: Path, overrides: Sequence[str] = ()) -> None:
        self._folder, self._overrides = folder, overrides
        self._orders: dict[int, EpochOrder] = {}
        if overrides:
            self._config  # noqa: B018  A misspelt flag is reported even if no setting is needed.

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

    def instances(self, step: int, indices: Sequence[int]) -> list[dict[str, Any]]:
        """The file, the position in it and the text of each instance."""
        self._check_same_data(step)
        found = []
        for index in indices:
            part, start = self._corpus.find(index)
            text = self._tokenizer.decode(self._corpus.read(index)[0].tolist())
            found.append({"index": index, "source": part.tokens.name, "start": start, "text": text})
        return found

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
        self._check_same_data(step)
        place: list[Any] = [row.get(f"data/{key}") for key in ("epoch", "position", "batch_size")]
        epoch, position, size = place
        whole = all(type(number) is int and number >= 0 for number in place)
        if not whole or not position < position + size <= len(self._corpus):
            raise DataError(
                f"Step {step} of {self._folder} has neither indices nor a position in this data. "
                "Check that metrics.jsonl and config.yaml are the run's own."
            )
        seed = self._seed(step)
        if seed not in self._orders:
            chunk_size = self._config.data.chunk_size
            self._orders[seed] = EpochOrder(None, len(self._corpus), seed, chunk_size)
        return step, self._orders[seed].batch(epoch, position, size).tolist()

    def _check_same_data(self, step: int) -> None:
        launch = self._timeline.launch_of(step)
        if launch and launch.start.data not in (None, self._fingerprint):
            raise DataError(
                f"The files that {self._folder / 'config.yaml'} names are not the data that step "
                f"{step} trained on. Name those files with --data.paths=[...]."
            )

    def _seed(self, step: int) -> int:
        settings = {"seed": self._config.seed, "data.seed": self._config.data.seed}
        settings |= {change.key: change.old for change in self._timeline.changes_after(step)}
        return next(seed for seed in (settings["data.seed"], settings["seed"]) if seed is not None)

    @cached_property
    def _timeline(self) -> Timeline:
        return Timeline(self._folder)

    @cached_property
    def _config(self) -> TrainConfig:
        return load_config(self._folder / "config.yaml", self._overrides)

    @cached_property
    def _corpus(self) -> Corpus:
        data, model = self._config.data, self._config.model
        if data.custom_dataset is not None:
            raise UserError(
                f"{self._folder} uses data.custom_dataset, whose code this command does not run. "
                "It shows the indices that save_data_indices recorded; look them up in that class."
            )
        try:
            parts = open_parts(data, model.max_sequence_length)
        except DataError as error:
            raise DataError(f"{error} If the files have moved, pass --data.paths=[...].") from None
        return Corpus(parts, model.max_sequence_length, model.vocab_size, data.chunk_size)

    @cached_property
    def _fingerprint(self) -> str:
        return survey_parts(self._corpus, whole=set())["fingerprint"]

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
