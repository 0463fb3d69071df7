"""Opens the training data, and checks that every node has the same."""

import os
import shutil
import uuid
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path

from olmo_resume.checkpoint import upgrade
from olmo_resume.checkpoint.source import Description
from olmo_resume.config import DataConfig, TrainConfig, stage_configs
from olmo_resume.data.corpus import list_entries, open_parts
from olmo_resume.data.dataset import Dataset, index_data, open_dataset
from olmo_resume.data.defaults import find_chats
from olmo_resume.data.hashes.claims import with_hashes
from olmo_resume.data.identity import Sampler, has_inherited_packs, index_files
from olmo_resume.data.index import DataIndex
from olmo_resume.data.mixture.listing import FileTable, instances_in_use, with_weights
from olmo_resume.data.mixture.order import MixtureOrder
from olmo_resume.data.mixture.state import Mixture
from olmo_resume.data.mixture.unread import UnreadLists
from olmo_resume.data.order import EpochOrder
from olmo_resume.data.packing.store import PackStore
from olmo_resume.data.vocabulary import KnownTokenizer
from olmo_resume.distributed.world import World
from olmo_resume.errors import DataError, StorageError
from olmo_resume.resume.data_change import HashComparison
from olmo_resume.runs.recorder import Recorder
from olmo_resume.storage.remote import local_path
from olmo_resume.trainer.data.hashes import DataHashes, pooled, refuse_other_data


class DataFiles:
    """What a job knows of its files, whichever stage reads them. Its methods are collective."""

    def __init__(
        self, config: TrainConfig, world: World, recorder: Recorder, cleanup: ExitStack
    ) -> None:
        self.world = world
        folder = Path(config.save_folder, "train_data")
        kept_in = None if config.dry_run else folder
        self.hashes = DataHashes(world, recorder, folder, dry_run=config.dry_run)
        cleanup.callback(self.hashes.close)
        self.lists = cleanup.enter_context(closing(UnreadLists(kept_in)))
        self.packs = PackStore(kept_in, elsewhere=_folders_with_packs(config))
        # The edits that are not in the log yet: the data before each, and what changed.
        self.edits: list[tuple[DataIndex, list[str]]] = []
        self.logged_order: object = None  # The one that the log's last `data` event is of.
        # What the weights take ids for: by their origin, and by all the data that they have met.
        self.tokenizer: KnownTokenizer | None = None
        self._indexes: dict[object, DataIndex] = {}
        self.kept_readings: frozenset[str] = frozenset()
        self._packed_before: DataIndex | None = None
        self._last: TrainingData | None = None
        spare = Path(os.environ.get("TMPDIR") or "/tmp", world.broadcast(f"order-{uuid.uuid4()}"))
        if world.leads_node:
            cleanup.callback(shutil.rmtree, spare, ignore_errors=True)
        self.epoch_order = lru_cache(1)(partial(EpochOrder, kept_in, spare=spare))

    def open(self, config: TrainConfig) -> "TrainingData":
        """The data of these settings. It shares the last one's dataset, if that serves."""
        last = self._last
        if last and not self.world.any(_read_from(last.config) != _read_from(config)):
            self._last = replace(last, config=config)
            return self._last
        index = self.index_of(config)
        with self.world.raise_on_all_ranks():
            dataset = open_dataset(config.data, config.model, index, self.packs)
        self._last = data = TrainingData(
            config=config,
            files=self,
            index=index,
            dataset=dataset,
            instances=instances_in_use(index),
            table=FileTable(index) if index.sources else None,
        )
        data.pass_hashes_on()
        if own := KnownTokenizer.recorded_in(index):
            may_differ = config.tokenizer.on_mismatch == "continue"
            self.tokenizer = (
                self.tokenizer.followed_by(own) if self.tokenizer and not may_differ else own
            )
        return data

    def read_as_in(self, saved: Description | None, config: TrainConfig) -> bool:
        """From now on, read each file as this checkpoint did. Say if that changes the config's."""
        before = self.open(config).index
        self.kept_readings = upgrade.kept_readings(saved, before)
        if changes := self.world.any(self.index_of(config).files != before.files):
            self._last = None
        return changes

    def take_packs_from(self, saved: DataIndex | None, config: TrainConfig) -> None:
        """Let new copies of a checkpoint's files keep its packs.

        Their hashes will show whether they are the same, and end a job that accepts no change.
        """
        self._packed_before = None if config.data.on_change == "continue" else saved

    def distrust_packs(self) -> bool:
        """Undo that, for a run whose data need not be the checkpoint's. Say if it had an effect."""
        self._packed_before = None
        if had_effect := self.world.any(any(map(has_inherited_packs, self._indexes.values()))):
            self._indexes, self._last = {}, None
        return had_effect

    def begin_hashing(self, data: "TrainingData", comparison: HashComparison) -> None:
        """Once the start has indexed the stages to come."""
        accepts_changes = data.config.data.on_change == "continue"
        indexes = [data.index, *self._indexes.values()]
        self.hashes.begin(indexes, comparison, accepts_changes=accepts_changes)
        data.pass_hashes_on()

    def index_of(self, config: TrainConfig) -> DataIndex:
        """The sizes and fingerprints of the files of any stage, read once a job."""
        data, length = config.data, config.model.max_sequence_length
        with self.world.raise_on_all_ranks():
            cut = length, data.chunk_size, data.packing, data.generate_doc_lengths
            key = cut, data.instance_table, data.custom_dataset is None and (*list_entries(data),)
        if self.world.any(key not in self._indexes):
            self._indexes[key] = _index(config, self.world, self.packs, self._packed_before)
        as_read = upgrade.as_first_read(self._indexes[key], data, self.kept_readings)
        found = with_weights(as_read, data)
        if found.holds_chats and data.packing is None:
            raise StorageError(
                "The record of the chats among the data files was away when the job began. Check "
                "their disk, and start again."
            )
        if (instances := instances_in_use(found)) < config.global_train_batch_size:
            raise DataError(
                f"The data holds {instances:,} instances of {length:,} tokens, less than one "
                f"batch of {config.global_train_batch_size:,}. Add to "
                f"data.{'sources' if found.sources else 'paths'}, or lower "
                "global_train_batch_size."
            )
        return found


def chat_files_of(declared: TrainConfig, world: World) -> frozenset[str]:
    """Of all stages, and as any node names them. Collective."""
    found: frozenset[str] = frozenset()
    with world.raise_on_all_ranks():
        if world.leads_node:
            found = find_chats([declared, *stage_configs(declared)])
    return found.union(*world.gather(found))


def _folders_with_packs(config: TrainConfig) -> list[Path]:
    """Those of a run that this one may go on from. `load_path` is its folder, or a checkpoint."""
    runs = [Path(config.save_folder)] if config.dry_run else []
    if loaded := config.load_path and local_path(config.load_path):
        runs += [Path(loaded), Path(loaded).parent]
    return [run / "train_data" for run in runs]


def _read_from(config: TrainConfig) -> tuple[DataConfig, int]:
    """Of all that a stage may set, what a dataset depends on."""
    return config.data, config.model.max_sequence_length


@dataclass(kw_only=True)
class TrainingData:
    """The data of one stage's settings."""

    config: TrainConfig
    files: DataFiles
    index: DataIndex
    dataset: Dataset
    instances: int  # In an epoch.
    table: FileTable | None  # Of a mixture.
    order: EpochOrder | MixtureOrder = field(init=False, repr=False)  # Set as the state is loaded.

    def follow(self, mixture: Mixture | None) -> None:
        """Take the batches from this mixture, or with None in OLMo's order."""
        lists = self.files.lists
        self.order = MixtureOrder(mixture, lists) if mixture else self.plain_order(self.index)
        self.dataset = self.dataset.following(mixture)

    def plain_order(self, index: DataIndex) -> EpochOrder:
        return self.files.epoch_order(index.instances, self.config.data_seed, index.chunk_size)

    def describe(self) -> DataIndex:
        """For a checkpoint: the index, with its hashes and the weights' tokenizer. Collective."""
        described, tokenizer = self.files.hashes.describe(self.index), self.files.tokenizer
        self.pass_hashes_on()
        described = replace(described, kept_readings=sorted(self.files.kept_readings))
        return replace(described, tokenizer=tokenizer.plain()) if tokenizer else described

    def pass_hashes_on(self) -> None:
        if (known := self.files.hashes.known) and self.index.files:
            self.dataset.use_hashes(with_hashes(self.index, known))


def _index(
    config: TrainConfig, world: World, packs: PackStore, packed_before: DataIndex | None
) -> DataIndex:
    """One rank of each node sizes the files, and all must have found the same content.

    The nodes share out the opening and reading of those files that they have in common.
    """
    data = config.data
    model = config.model
    sampler = None
    opened = {}
    mine: DataIndex | None = None
    reads, nodes = world.leads_node and data.custom_dataset is None, len(set(world.nodes))
    with world.raise_on_all_ranks():
        if reads and nodes > 1:
            entries = list_entries(data)[world.node :: nodes]
            parts = open_parts(entries, data.memmap_dtype, model.max_sequence_length)
            opened = dict(zip(entries, parts, strict=True))
    opened = pooled(opened, world)
    with world.raise_on_all_ranks():
        if reads:
            sampler = Sampler(data, model, opened, packs, packed_before)
            sampler.describe(world.node, nodes)
    known = pooled(sampler.known if sampler and nodes > 1 else {}, world)
    with world.raise_on_all_ranks():
        if sampler:
            sampler.known |= known
            mine = index_files(data, model, sampler)
        elif world.leads_node:
            mine = index_data(data, model)
    first = world.broadcast(mine)
    assert first is not None
    refuse_other_data(first, mine, world)
    # Equal tokens may lie at other paths or offsets. An index is large, so only those travel.
    return world.gather(mine if mine != first else None)[world.nodes.index(world.node)] or first
