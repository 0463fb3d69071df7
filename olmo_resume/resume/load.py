"""Fills an engine and the named parts from a checkpoint, as its continuation says. Collective."""

import re
from collections.abc import Callable, Mapping

from olmo_resume.checkpoint.source import Source
from olmo_resume.engine.inheritance import inherit
from olmo_resume.engine.stateful import Stateful
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.resume.compare import Continuation, refuse_other_model
from olmo_resume.resume.grown_source import GrownSource


def load_checkpoint(
    source: Source,
    continuation: Continuation,
    *,
    engine: TransformerEngine,
    parts: Mapping[str, Stateful],
    warn: Callable[..., None],
) -> bytes | None:
    """`parts` are the trainer's. Return this rank's generators, for `seed_generators`."""
    saved, inherited = continuation.saved, continuation.inherited
    wanted: dict[str, Stateful] = {"optimizer": engine.optimizer, **parts}
    if not continuation.restarts_count:
        wanted["trainable"] = engine.trainable
    if not saved.run_id:  # Other software saves at most the optimizer's part.
        wanted = {name: part for name, part in wanted.items() if name in source.description.parts}
    if inherited:
        inherit(engine, source, inherited)
        _warn_of_new_tensors(engine, saved.location, inherited, warn)
    else:  # The plan cannot know of buffers that a callback gives the model.
        refuse_other_model(saved, {name: each.shape for name, each in engine.weights.items()})
    return engine.load(source, wanted, weights=not inherited, moments=continuation.loads_optimizer)


def as_needed(source: Source, continuation: Continuation, engine: TransformerEngine) -> Source:
    """The checkpoint, with a row for each of the engine's tokens."""
    if continuation.growth is None:
        return source
    return GrownSource(source, continuation.growth, world=engine.world, seed=engine.seed)


def loaded_digests(
    engine: TransformerEngine, source: Source, continuation: Continuation
) -> dict[str, str]:
    """Take the engine's digests, and return those of what came from the checkpoint whole."""
    engine.take_digests()
    digests = engine.digests.get()
    if isinstance(source, GrownSource):
        digests = engine.digests_less(source.digests_of_new_rows())
    if not continuation.loads_optimizer:
        del digests["optimizer"]
    if continuation.inherited:
        del digests["weights"]
    return digests


def _warn_of_new_tensors(
    engine: TransformerEngine,
    location: str,
    inherited: Mapping[str, str],
    warn: Callable[..., None],
) -> None:
    model = engine.model
    new = [name for name in (*model.parameters, *model.buffers) if name not in inherited]
    if kinds := dict.fromkeys(re.sub(r"(?<![^.])\d+(?=\.)", "*", name) for name in new):
        warn(
            "%d tensor(s) are not in %s, and start with the values that model.custom gave "
            "them: %s.",
            len(new),
            location,
            ", ".join(kinds),
        )
