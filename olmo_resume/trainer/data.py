"""Opens the training data, and checks that every node has the same."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from olmo_resume.config import TrainConfig
from olmo_resume.data.dataset import Dataset, open_dataset, survey
from olmo_resume.data.identity import Survey, differences
from olmo_resume.data.order import EpochOrder
from olmo_resume.distributed.world import World
from olmo_resume.errors import DataError


class TrainingData(NamedTuple):
    dataset: Dataset
    order: EpochOrder
    survey: Survey  # The files' sizes and fingerprints.


def open_data(config: TrainConfig, world: World, cleanup: ExitStack) -> TrainingData:
    found = _survey(config, world)
    with world.together():
        dataset = open_dataset(config.data, config.model, found)
        if len(dataset) < config.global_train_batch_size:
            raise DataError(
                f"The data holds {len(dataset):,} instances of "
                f"{config.model.max_sequence_length:,} tokens, less than one batch of "
                f"{config.global_train_batch_size:,}. "
                "Add to data.paths, or lower global_train_batch_size."
            )
    orders = None if config.dry_run else Path(config.save_folder, "train_data")
    order = EpochOrder(orders, len(dataset), config.data_seed, config.data.chunk_size)
    return TrainingData(dataset, cleanup.enter_context(closing(order)), found)


def _survey(config: TrainConfig, world: World) -> Survey:
    """One rank of each node sizes the files, and all must have found the same content."""
    with world.together():
        mine = survey(config.data, config.model) if world.leads_node else {}
    first = world.broadcast(mine)
    with world.together():
        if mine and (found := differences(first, mine)):
            raise DataError(
                f"Rank {world.rank} on {world.hosts[world.rank]} sees other data than rank 0 on "
                f"{world.hosts[0]}: {'; '.join(found)}. Copy the same files to every node."
            )
    # Equal tokens may lie at other paths or offsets. A survey is large, so only those travel.
    return world.gather(mine if mine != first else {})[world.nodes.index(world.node)] or first
