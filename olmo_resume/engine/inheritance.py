"""Starts a model from the checkpoint of the model that it adds to."""

from collections.abc import Mapping

from olmo_resume.checkpoint.source import Source
from olmo_resume.engine.transformer import TransformerEngine


def inherit(engine: TransformerEngine, source: Source, saved_names: Mapping[str, str]) -> None:
    """Load these weights, and give the other parameters the values that their author gave."""
    weights, waiting = engine.weights, dict(saved_names)
    with engine.world.raise_on_all_ranks():
        shards = engine.model.parameters.items()
        engine.spec.initialize({name: s for name, s in shards if name not in waiting})
    engine.spec.forget_initial_values()
    while waiting:  # Again for those of one origin, as a teacher's and its student's are.
        turn = {old: name for name, old in waiting.items()}
        with engine.world.raise_on_all_ranks():
            source.load({f"model/{old}": weights[f"model/{n}"] for old, n in turn.items()})
        waiting = {name: old for name, old in waiting.items() if turn[old] != name}
