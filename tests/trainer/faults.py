"""Trainers with one thing wrong. Each is a `work` for a job, and changes only its own process."""

import os
import signal
from dataclasses import replace

import torch

from olmo_resume.train import main


def after(owner, name, then):
    """Call `then(*arguments)` after each call of the owner's function."""
    original = getattr(owner, name)

    def wrapped(*arguments, **options):
        result = original(*arguments, **options)
        then(*arguments)
        return result

    setattr(owner, name, wrapped)


def after_restore(then):
    from olmo_resume.trainer.switch import Restorer

    after(Restorer, "_load", lambda restorer, *_: then(restorer))


def killed_after(step, argv):
    """SIGKILL, once that step's row is in the log and the saves before it are whole."""
    from olmo_resume.trainer.loop import Loop

    def kill(loop):
        if loop.state.progress.step == step:
            loop.checkpointer.store.wait()
            loop.stepper.engine.world.gather(None)
            os.kill(os.getpid(), signal.SIGKILL)

    after(Loop, "_write_row", kill)
    return main(argv)


def disk_full(argv):
    from olmo_resume.checkpoint.store import CheckpointStore
    from olmo_resume.errors import StorageError

    def fail(*_, **__):
        raise StorageError("No space left on device.")

    CheckpointStore.save = fail
    return main(argv)


def adam_count_reset(argv):
    after_restore(lambda part: setattr(part.engine.optimizer, "updates", 0))
    return main(argv)


def position_off_by_a_batch(argv):
    def shift(part):
        progress = part.state.progress
        part.state.progress = replace(progress, position=progress.position + 8)

    after_restore(shift)
    return main(argv)


def schedule_off_by_a_step(argv):
    def lag(part):
        timetable = type(part.timetable)
        rate = timetable.learning_rate
        timetable.learning_rate = lambda t, start: rate(t, replace(start, step=start.step - 1))

    after_restore(lag)
    return main(argv)


def flip(tensor, bit):
    tensor.view(-1).view(torch.int32)[0] ^= 1 << bit


def weight_bit_flipped(argv):
    def damage(part):
        if part.engine.world.rank == part.engine.world.size - 1:
            flip(part.engine.weights["model/transformer.ln_f.weight"].local, 0)

    after_restore(damage)
    return main(argv)


def randomness_not_keyed(argv):
    from contextlib import nullcontext

    from olmo_resume.engine.engine import Engine

    Engine.dropout_of = lambda *_: nullcontext()
    return main(argv)


def hidden_module_state(argv):
    """A module that counts its backward passes, in an attribute that nothing saves."""
    from olmo_resume.engine.engine import Engine

    def plant(engine, *_):
        def drift(module, _, output):
            module.calls = getattr(module, "calls", 0) + torch.is_grad_enabled()
            return output * (1 + 0.01 * module.calls)

        engine.model.module.transformer.ln_f.register_forward_hook(drift)

    after(Engine, "__init__", plant)
    return main(argv)


def dropout_left_off(argv):
    """As by an evaluation after step 2 that never switches back."""
    from olmo_resume.trainer.step import Stepper

    def evaluate(stepper, *_):
        if stepper.state.progress.step + 1 == 2:
            stepper.engine.model.module.eval()

    after(Stepper, "complete", evaluate)
    return main(argv)


def at_step(step, then):
    """Call `then(stepper)` once, as that step begins."""
    from olmo_resume.trainer.step import Stepper

    pending = [then]
    after(
        Stepper,
        "read",
        lambda s: s.state.progress.step + 1 == step and pending and pending.pop()(s),
    )


def gradient_bit_flipped(step, rank, argv):
    """Once, on one rank, the top exponent bit of one gradient element."""

    def plant(part):
        def damage(gradient):
            hook.remove()
            gradient = gradient.clone(memory_format=torch.contiguous_format)
            flip(gradient, 30)
            return gradient

        def on_output(_module, _inputs, output):
            nonlocal hook
            hook.remove()
            hook = output.register_hook(damage)

        if part.engine.world.rank == rank:
            hook = part.engine.model.module.transformer.wte.register_forward_hook(on_output)

    at_step(step, plant)
    return main(argv)


def resident_bit_flipped(step, rank, argv):
    def damage(part):
        if part.engine.world.rank == rank:
            flip(part.engine.weights["model/transformer.ff_out.weight"].local, 30)

    at_step(step, damage)
    return main(argv)


def poisoned(batch, factor, argv):
    poison(batch, factor)
    return main(argv)


def poison(batch, factor):
    """That batch's embeddings are multiplied by the factor, however often it is run."""
    from olmo_resume.engine.transformer import TransformerEngine

    measure = TransformerEngine.measure

    def measure_poisoned(engine, data, *arguments):
        scale = factor if data.start.next_batch == batch else 1.0
        embedding = engine.model.module.transformer.wte
        with embedding.register_forward_hook(lambda _, __, output: output * scale):
            return measure(engine, data, *arguments)

    TransformerEngine.measure = measure_poisoned
