"""Which files hold chats, for the settings whose defaults depend on that."""

from collections.abc import Iterable

from olmo_resume.config import TrainConfig
from olmo_resume.config.in_force import with_chat_defaults
from olmo_resume.data.index import DataIndex
from olmo_resume.data.record import find_listings


def find_chats(configs: Iterable[TrainConfig]) -> frozenset[str]:
    """Those of their training files that `prepare` made from conversations. It opens none."""
    paths = list(dict.fromkeys(path for config in configs for path in config.data.token_paths))
    return frozenset(
        path
        for path, listing in zip(paths, find_listings(paths), strict=True)
        if listing and listing.record.kind == "chats" and listing.name in listing.record.parts
    )


def with_data_defaults(config: TrainConfig, index: DataIndex) -> TrainConfig:
    """For one stage's config, whose data has this index."""
    return with_chat_defaults(
        config, frozenset(config.data.token_paths if index.holds_chats else ())
    )
