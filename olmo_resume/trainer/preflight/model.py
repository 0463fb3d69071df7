"""Passes that try a model before it is trained."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from olmo_resume.config.imports import last_frame
from olmo_resume.data.batch import IGNORED, Batch, positions_in_documents
from olmo_resume.engine import fingerprints
from olmo_resume.engine.buffers import BufferWatch
from olmo_resume.engine.extra_passes import try_batch
from olmo_resume.engine.fingerprints import GENERATOR, VALUE
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.errors import ConfigError
from olmo_resume.model.custom.leaks import leaks
from olmo_resume.model.pieces import SequencePiece

_ON_GENERATORS = "Draw from torch's default generator, which is keyed by step and microbatch."
_ON_STATE = (
    "Keep state in a callback's state_dict, and count with add_count. A module may keep nothing "
    "from one pass to the next."
)


def try_model(engine: TransformerEngine, blank: Batch) -> None:
    """Refuse a model that cannot be trained, or not as exactly as is promised. Collective."""
    engine.spec.forget_initial_values()
    if engine.config.cuts_sequences:
        check_cut(engine)
    if not engine.spec.regular:
        with engine.uncompiled(), engine.leaving_no_trace():
            _try_passes(engine, blank)
    check_documents(engine, blank)


def check_documents(engine: TransformerEngine, blank: Batch, key: str = "data") -> None:
    """Refuse a model in which a document of such a batch would see another. Collective.

    `key` is the place of the batch's data in the config.
    """
    packed, length = blank.position_ids is not None, blank.input_ids.shape[1]
    # A model that can be cut mixes positions only in the built-in attention.
    if blank.doc_lens is None or length < 2 or engine.config.context_parallel > 1:
        return
    if not engine.spec.may_mix_documents(packed=packed):
        return
    batch, boundary = _filled(blank.first(1), engine.config.model.vocab_size), length // 2
    batch.labels[:, :boundary] = IGNORED
    doc_lens = np.array([[boundary, length - boundary]], np.int32)
    positions = torch.from_numpy(positions_in_documents(doc_lens)) if packed else None
    batch = replace(batch, doc_lens=torch.from_numpy(doc_lens), position_ids=positions)
    with engine.uncompiled(), engine.leaving_no_trace():
        run = partial(try_batch, engine, batch, scale=1.0)
        found = leaks(engine.spec.module, batch.input_ids.shape, boundary, run)
    engine.model.drop_gradients(engine.model.gradients())
    if engine.world.any(found):
        setting = f"{key}.packing" if packed else f"{key}.generate_doc_lengths"
        if blank.attention_mask is not None:
            setting = f"{key}.generate_attention_mask, or else {setting},"
        raise ConfigError(
            f"In a trial, the model of {engine.spec.name} let a document see the one before it, as "
            f"recurrent layers and convolutions do. Set {setting} to false, or have the model "
            "begin afresh at each document."
        )


def check_cut(engine: TransformerEngine) -> None:
    """Refuse a model that context parallelism would turn into another. Collective."""

    def logits_of(ids: Tensor, piece: SequencePiece) -> Tensor:
        return engine.forward(replace(Batch.blank(*ids.shape), input_ids=ids), piece=piece)

    with engine.uncompiled(), engine.evaluating():
        found = engine.spec.obstacle_to_cutting(logits_of)
    if found := engine.world.broadcast(found):
        raise ConfigError(
            f"context_parallel cannot cut the sequence: the model of {engine.spec.name} "
            f"{found}. Set context_parallel to 1."
        )


@contextmanager
def refusing_ungathered(model: nn.Module) -> Iterator[None]:
    """Around a pass. A layer's parameters are whole only while that layer is being called."""

    def refusal(what: str) -> ConfigError:
        return ConfigError(
            f"model.custom: the model uses {what} outside the call of its layer, where a rank has "
            "only its own rows. Use it inside `layer(...)`, or give the model a sharding_units() "
            "method that leaves that layer out. It may return []."
        )

    reached: list[str] = []  # FSDP2 sets a shard's gradient itself, and not through autograd.
    with ExitStack() as hooks:
        for name, shard in model.named_parameters():
            if shard.requires_grad:
                hooks.enter_context(shard.register_hook(lambda _, n=name: reached.append(n)))
        try:
            yield
        except RuntimeError as error:
            if "DTensor" not in str(error):
                raise
            place = f"a parameter, at {last_frame(error)},"
            raise refusal(reached[0] if reached else place) from None
    if reached:
        raise refusal(reached[0])


def _try_passes(engine: TransformerEngine, blank: Batch) -> None:
    """Report what one pass leaves to the next. Each draws the same from torch's generator, and the
    first, on the blank, may fill caches."""
    model, promise = engine.model, engine.promise
    watch = BufferWatch(model, promise)
    with refusing_ungathered(model.module), model.blank():
        try_batch(engine, blank)
    batch = _filled(blank, engine.config.model.vocab_size)
    losses = []
    states = []
    for _ in range(2):
        losses.append(try_batch(engine, batch).float().view(torch.int32))
        states.append(fingerprints.of_model(model.module) | fingerprints.of_shared_generators())
    if model.world.any(bool(watch.changes())):
        watch.report()

    generators, changed = (
        fingerprints.differing(states[0], states[1], kind) for kind in (GENERATOR, VALUE)
    )
    buffers = {f"model.{name}" for name in model.unsaved_buffers}
    found = [(f"a pass draws from {place}", _ON_GENERATORS) for place in generators]
    found += [(f"every pass changes the buffer {p}", _ON_STATE) for p in changed if p in buffers]
    # Under `off`, the kernels themselves may give other bits.
    if not (found or promise.is_waived or losses[0].equal(losses[1])):
        likely = f", and every pass changes {' and '.join(changed[:3])}" if changed else ""
        found.append((f"one microbatch gave other losses the second time{likely}", _ON_STATE))
    for cause, advice in next(filter(None, model.world.gather(found)), []):
        promise.report(cause, advice)


def _filled(blank: Batch, vocabulary: int) -> Batch:
    """With tokens and targets. Special tokens tend to come last, so only low ids are drawn."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(min(vocabulary, 64), blank.input_ids.shape, generator=generator)
    return replace(blank, input_ids=tokens, labels=tokens.roll(-1, 1))
