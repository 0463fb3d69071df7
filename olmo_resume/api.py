"""The public names. `olmo_resume` imports this when one is first asked for."""

from olmo_resume.config import load_config
from olmo_resume.model.counts import add_count
from olmo_resume.model.custom.build import build_transformer
from olmo_resume.model.custom.huggingface import from_transformers
from olmo_resume.model.named_losses import add_loss
from olmo_resume.runs.sinks.base import Sink
from olmo_resume.trainer.callbacks.base import Callback, Evaluated, Microbatch, Step, Update
from olmo_resume.trainer.callbacks.ema import EMA
from olmo_resume.trainer.callbacks.log_spaced import LogSpacedSaves
from olmo_resume.trainer.exact_run import ExactRun, StepResult

__all__ = [
    "EMA",
    "Callback",
    "Evaluated",
    "ExactRun",
    "LogSpacedSaves",
    "Microbatch",
    "Sink",
    "Step",
    "StepResult",
    "Update",
    "add_count",
    "add_loss",
    "build_transformer",
    "from_transformers",
    "load_config",
]
