"""What a checkpoint says of its run, as typed values. No tensor is read for it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict

from olmo_resume.checkpoint.manifest import Head
from olmo_resume.checkpoint.source import Source
from olmo_resume.config.in_force import AsTrained
from olmo_resume.config.passed import Passed
from olmo_resume.data.index import DataIndex
from olmo_resume.optim.per_parameter import PART_NAME
from olmo_resume.progress import Progress
from olmo_resume.resume.code import Code
from olmo_resume.resume.steering import Rollback, Steering

# Under this key a checkpoint's environment lists the callbacks without which it is another run.
TRAINING_CALLBACKS = "training_callbacks"

StoredStage = dict[str, Any]  # As `config_to_dict` gives it.
Probe = dict[str, Any]  # What the next step will begin with. It is compared as a whole.


class OrderChecksum(TypedDict):
    epoch: int
    checksum: str


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What a checkpoint holds so that a resume can check itself. Each is a part of that name."""

    order: OrderChecksum | None = None  # NumPy made the order, and might change.
    code: Code | None = None
    probe: Probe | None = None
    digests: Mapping[str, str] | None = None  # Of the weights, and of the optimizer.

    @classmethod
    def from_parts(cls, parts: Mapping[str, Any]) -> "Evidence":
        return cls(**{name: parts.get(name) for name in vars(cls())})

    def to_parts(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class UnfinishedEvaluation:
    """A stop cut the evaluation of the checkpoint's step short."""

    tallies: str | None = None  # How far it had come, as JSON.

    @classmethod
    def from_parts(cls, parts: Mapping[str, Any]) -> "UnfinishedEvaluation | None":
        return cls(tallies=parts.get("partial_evaluation")) if "owes_evaluation" in parts else None

    def to_parts(self) -> dict[str, Any]:
        return {"owes_evaluation": True, "partial_evaluation": self.tallies}


@dataclass(frozen=True, kw_only=True)
class SavedRun:
    """The first fields are those of `Source` and its `Description`, and the rest its parts."""

    location: str
    format: str = ""
    head: Head | None = None
    passed_over: int | None = None
    notes: tuple[str, ...] = ()
    drift: tuple[str, ...] = ()
    obstacles: tuple[str, ...] = ()
    optimizer_fault: str | None = None
    shapes: Mapping[str, tuple[int, ...]]  # Of all its tensors.

    progress: Progress | None
    run_id: str | None
    config: dict[str, Any]  # The settings in force, as `config_to_dict` gives them.
    index: DataIndex | None  # Other software records none.
    environment: Mapping[str, Any]

    steering: Steering | None = None
    optimizer_parts: Mapping[str, Any] = field(default_factory=dict)  # Only optim/ reads them.
    passed: Passed = field(default_factory=Passed)
    past_stages: list[StoredStage] = field(default_factory=list)
    as_trained: Mapping[str, AsTrained] = field(default_factory=dict)
    is_mixture: bool = False
    evidence: Evidence = Evidence()
    unfinished_evaluation: UnfinishedEvaluation | None = None

    @classmethod
    def of(cls, source: Source) -> "SavedRun":
        saved, parts = source.description, source.description.parts
        stages = parts.get("stages", {})
        return cls(
            location=source.location,
            format=source.format,
            head=source.head,
            passed_over=source.passed_over,
            notes=source.notes,
            drift=source.drift,
            obstacles=source.obstacles,
            optimizer_fault=source.optimizer_fault,
            shapes={name: tuple(spec.shape) for name, spec in source.specs.items()},
            progress=saved.progress,
            run_id=saved.run_id,
            config=saved.config,
            index=saved.data_index if saved.data else None,
            environment=saved.environment,
            steering=Steering.from_part(parts["steering"]) if parts.get("steering") else None,
            optimizer_parts={n: parts[n] for n in ("optimizer", PART_NAME) if n in parts},
            passed=Passed.from_part(stages),
            past_stages=stages.get("past", []),
            as_trained=parts.get("as_trained", {}),
            is_mixture=bool(parts.get("mixture", {}).get("current")),
            evidence=Evidence.from_parts(parts),
            unfinished_evaluation=UnfinishedEvaluation.from_parts(parts),
        )

    @property
    def step(self) -> int:
        return self.progress.step if self.progress else 0

    @property
    def weights(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the model's tensors, under the model's own names."""
        ours = (name for name in self.shapes if name.startswith("model/"))
        return {name.removeprefix("model/"): self.shapes[name] for name in ours}

    @property
    def settings_digest(self) -> str:
        """Of every change of settings that has led to it."""
        return self.steering.branch if self.steering else ""

    @property
    def rollbacks(self) -> list[Rollback]:
        return self.steering.rollbacks if self.steering else []
