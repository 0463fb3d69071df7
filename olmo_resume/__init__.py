"""An OLMo-style FSDP trainer whose runs resume bit for bit.

The names in `__all__` are the whole Python API. Every submodule is internal.
"""

from typing import TYPE_CHECKING, Any

from olmo_resume.errors import OlmoResumeError, TrainingError, UserError

if TYPE_CHECKING:
    from olmo_resume.api import (
        EMA,
        Callback,
        Evaluated,
        ExactRun,
        LogSpacedSaves,
        Microbatch,
        Sink,
        Step,
        StepResult,
        Update,
        add_count,
        add_loss,
        build_transformer,
        from_transformers,
        load_config,
    )

__all__ = [
    "EMA",
    "Callback",
    "Evaluated",
    "ExactRun",
    "LogSpacedSaves",
    "Microbatch",
    "OlmoResumeError",
    "Sink",
    "Step",
    "StepResult",
    "TrainingError",
    "Update",
    "UserError",
    "add_count",
    "add_loss",
    "build_transformer",
    "from_transformers",
    "load_config",
]
__version__ = "0.3.0"


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from olmo_resume import api  # It needs torch, which most commands start without.

    return getattr(api, name)
