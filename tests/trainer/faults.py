"""Trainers with one thing wrong. Each is a `work` for a job, and changes only its own process.

A fault enters as an `Extension` of the job. `main` trains with all that have been planted.
"""

import os
import signal
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch

from olmo_resume import train
from olmo_resume.errors import StorageError
from olmo_resume.trainer.callbacks.base import Callback
from olmo_resume.trainer.job import Extension
from olmo_resume.trainer.state import Timetable

_planted = []


def main(argv):
    return train.main(argv, extensions=_planted)


def plant(extension):
    _planted.append(extension)


def after(owner, name, then):
    """Call `then(*arguments)` after each call of the owner's function."""
    original = getattr(owner, name)

    def wrapped(*arguments, **options):
        result = original(*arguments, **options)
        then(*arguments)
        return result

    setattr(owner, name, wrapped)


@dataclass
class _Fault(Extension):
    on_stepper: object = None
    on_restore: object = None
    make_callback: object = None

    def wrap_stepper(self, job, stepper):
        if self.on_stepper:
            self.on_stepper(job, stepper)
        return stepper

    def callbacks(self, job):
        return [self.make_callback(job)] if self.make_callback else []

    def after_load(self, job, *, fresh):
        if self.on_restore and not fresh:
            self.on_restore(job)


def with_each_stepper(then):
    """Call `then(job, stepper)` as each trainer is built."""
    _planted.append(_Fault(on_stepper=then))


def after_restore(then):
    _planted.append(_Fault(on_restore=then))


def in_hook(hook, then):
    """Call `then(job, argument)` in that hook, after the trainer's own callbacks."""

    def make_callback(job):
        callback = Callback()
        setattr(callback, hook, lambda argument: then(job, argument))
        return callback

    _planted.append(_Fault(make_callback=make_callback))


def after_each_read(then):
    with_each_stepper(lambda job, stepper: after(stepper, "read", lambda _: then(job)))


def at_step(step, then):
    """Call `then(job)` once, as that step begins."""
    pending = [then]

    def once(job):
        if job.state.progress.step + 1 == step and pending:
            pending.pop()(job)

    after_each_read(once)


def killed_after(step, argv):
    """SIGKILL, once that step's row is in the log and the saves before it are whole."""

    def kill(job, _=None):
        if job.state.progress.step == step and job.recorder.open_row is None:
            job.store.wait()
            job.world.gather(None)
            os.kill(os.getpid(), signal.SIGKILL)

    in_hook("after_row", kill)
    after_each_read(kill)  # For a job that has loaded that very step.
    return main(argv)


def disk_full(argv):
    def fail(*_, **__):
        raise StorageError("No space left on device.")

    with_each_stepper(lambda job, _: setattr(job.store, "save", fail))
    return main(argv)


def adam_count_reset(argv):
    after_restore(lambda job: reset_adams_count(job.trainer.engine.optimizer))
    return main(argv)


def reset_adams_count(optimizer):
    optimizer.load_state_dict(optimizer.state_dict() | {"updates": 0})


def position_off_by_a_batch(argv):
    def shift(job):
        progress = job.state.progress
        job.state = job.state.at(replace(progress, position=progress.position + 8))

    after_restore(shift)
    return main(argv)


def schedule_off_by_a_step(argv):
    def lag(_):
        rate = Timetable.learning_rate
        Timetable.learning_rate = lambda t, start: rate(t, replace(start, step=start.step - 1))

    after_restore(lag)
    return main(argv)


def flip(tensor, bit):
    tensor.view(-1).view(torch.int32)[0] ^= 1 << bit


def weight_bit_flipped(argv):
    def damage(job):
        if job.world.rank == job.world.size - 1:
            flip(job.trainer.engine.weights["model/transformer.ln_f.weight"].local, 0)

    after_restore(damage)
    return main(argv)


def randomness_not_keyed(argv):
    def unkey(_, stepper):
        stepper.engine.dropout_of = lambda *_: nullcontext()

    with_each_stepper(unkey)
    return main(argv)


def hidden_module_state(argv):
    """A module that counts its backward passes, in an attribute that nothing saves."""

    def drift(module, _, output):
        module.calls += torch.is_grad_enabled()
        return output * (1 + 0.01 * module.calls)

    def plant(_, stepper):
        norm = stepper.engine.model.module.transformer.ln_f
        if not hasattr(norm, "calls"):
            norm.calls = 0
            norm.register_forward_hook(drift)

    with_each_stepper(plant)
    return main(argv)


def dropout_left_off(argv):
    """As by an evaluation after step 2 that never switches back."""

    def evaluate(job, step):
        if step.number == 2:
            job.trainer.engine.model.module.eval()

    in_hook("after_step", evaluate)
    return main(argv)


def gradient_bit_flipped(step, rank, argv):
    """Once, on one rank, the top exponent bit of one gradient element."""

    def plant(job):
        def damage(gradient):
            hook.remove()
            gradient = gradient.clone(memory_format=torch.contiguous_format)
            flip(gradient, 30)
            return gradient

        def on_output(_module, _inputs, output):
            nonlocal hook
            hook.remove()
            hook = output.register_hook(damage)

        if job.world.rank == rank:
            hook = job.trainer.engine.model.module.transformer.wte.register_forward_hook(on_output)

    at_step(step, plant)
    return main(argv)


def resident_bit_flipped(step, rank, argv):
    def damage(job):
        if job.world.rank == rank:
            flip(job.trainer.engine.weights["model/transformer.ff_out.weight"].local, 30)

    at_step(step, damage)
    return main(argv)


def poisoned(batch, factor, argv):
    poison(batch, factor)
    return main(argv)


def poison(batch, factor):
    """That batch's embeddings are multiplied by the factor, however often it is run."""

    def plant(_, stepper):
        measure = stepper.measure

        def measure_poisoned(data, *arguments):
            scale = factor if data.start.next_batch == batch else 1.0
            embedding = stepper.engine.model.module.transformer.wte
            with embedding.register_forward_hook(lambda _, __, output: output * scale):
                return measure(data, *arguments)

        stepper.measure = measure_poisoned

    with_each_stepper(plant)
