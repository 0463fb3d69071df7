"""All that the engine knows of a model. `builtin.py` and `custom/adapter.py` implement it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from olmo_resume.config import TrainConfig
from olmo_resume.config.roles import Role
from olmo_resume.distributed.shards import Shard
from olmo_resume.model.custom import origins
from olmo_resume.model.experts.mixture import ExpertBlocks
from olmo_resume.model.loss import Losses, LossSettings
from olmo_resume.model.pieces import SequencePiece
from olmo_resume.model.roles import roles_of
from olmo_resume.model.sizes import Shapes
from olmo_resume.model.transformer import Transformer

_ONE_IN = {"one_in_two": 2, "one_in_three": 3, "one_in_four": 4, "one_in_five": 5}
_SMALLEST_UNIT_BY_SIZE = 100_000_000  # Parameters; the threshold of FSDP's size-based policy.


@dataclass(frozen=True)
class ModelShapes:
    """A model's tensors by name, as plain values."""

    parameters: Shapes
    buffers: Shapes  # Those that are saved.
    roles: Mapping[str, Role]
    frozen: frozenset[str]
    # For a model that may add to another: the names that its parameters had in that one.
    origins: Mapping[str, str] | None

    @property
    def weights(self) -> Shapes:
        """Under the names that they have in a checkpoint."""
        return {f"model/{name}": shape for name, shape in (self.parameters | self.buffers).items()}

    def saved_names(self, saved: Shapes, saved_config: Mapping[str, Any]) -> dict[str, str]:
        """The name that each tensor has among the `saved` ones, if it is there."""
        ours = self.parameters | self.buffers
        if self.origins is None or ours.keys() == saved.keys():
            return {name: name for name in ours if name in saved}
        built_in = not saved_config.get("model", {}).get("custom")
        return origins.match(ours, self.origins, saved, saved_as_built=built_in)

    def inherited_names(
        self, saved: Shapes, saved_config: Mapping[str, Any]
    ) -> dict[str, str] | None:
        """The saved name of each tensor that has one, if this model only adds to the saved one.

        None if it is the very same model, or lacks or has resized something.
        """
        ours = self.parameters | self.buffers
        if self.origins is None or ours == saved:
            return None
        found = self.saved_names(saved, saved_config)
        fits = all(ours[name] == saved[old] for name, old in found.items())
        return found if fits and set(found.values()) == saved.keys() else None


class ModelSpec(ABC):
    """A config's model, with its parameters on the meta device. One engine shards it, in place."""

    name: str  # For messages.
    flops_per_token: float
    # Whether every pass is known to call each layer once, use every parameter, and keep nothing.
    # A model that is not is tried before it is trained, and watched while it is.
    regular: bool
    loss_names: tuple[str, ...] | None  # What a pass gives to `add_loss`, if that is known.

    def __init__(
        self,
        config: TrainConfig,
        module: nn.Module,
        layers: list[nn.Module],
        origins: Mapping[str, str] | None = None,
    ) -> None:
        """`layers` are the parts that are compiled, and that run in fp8."""
        self.config = config
        self.module = module
        self.layers = layers
        self._experts = ExpertBlocks(module)
        parameters = dict(module.named_parameters())
        self.shapes = ModelShapes(
            parameters={name: tuple(each.shape) for name, each in parameters.items()},
            buffers=_saved_buffers(module),
            roles=roles_of(module, config.model),
            frozen=frozenset(name for name, each in parameters.items() if not each.requires_grad),
            origins=origins,
        )

    @abstractmethod
    def initial_rows(self, name: str, start: int, stop: int) -> Tensor:
        """These rows of a parameter's first values, whichever rank asks for them."""

    @abstractmethod
    def forward(
        self, input_ids: Tensor, *, labels: Tensor | None, loss: LossSettings | None, **inputs: Any
    ) -> Tensor | Losses:
        """The logits, or with `labels` the losses. The arguments are `Transformer.forward`'s.

        Further losses and counts go to `add_loss` and `add_count`.
        """

    def initialize(self, shards: Mapping[str, Shard]) -> None:
        self._experts.reset_biases()
        for name, shard in shards.items():
            if count := len(shard.local):
                start = shard.first_row
                shard.local.copy_(self.initial_rows(name, start, start + count))

    def forget_initial_values(self) -> None:  # noqa: B027
        """Free any memory that `initial_rows` needs. It still works afterwards."""

    def units(self) -> list[nn.Module]:
        """The modules that are gathered apart from the rest. Ordered sums ignore the choice."""
        config, module = self.config, self.module
        strategy = (config.fsdp and config.fsdp.wrapping_strategy) or "by_block"
        units = self.layers[:: _ONE_IN.get(strategy, 1)]
        if "size" in strategy and isinstance(module, Transformer) and not config.model.weight_tying:
            units += [module.transformer.wte, module.transformer.ff_out]
        if strategy == "size_based":
            sizes = {unit: sum(p.numel() for p in unit.parameters()) for unit in units}
            return [unit for unit in units if sizes[unit] >= _SMALLEST_UNIT_BY_SIZE]
        return units

    @property
    def active_parameters(self) -> int:
        """All but those of the built-in experts that a token does not choose."""
        return (
            sum(map(math.prod, self.shapes.parameters.values())) - self._experts.unused_parameters
        )

    @property
    def record(self) -> dict[str, Any]:
        """For a checkpoint's environment: what its tools cannot tell from the config."""
        return {}

    @property
    def expert_layers(self) -> list[Any]:
        """The modules that `expert_parallel` spreads over ranks."""
        return self._experts.layers

    def obstacle_to_cutting(
        self, logits_of: Callable[[Tensor, SequencePiece], Tensor]
    ) -> str | None:
        """Why context parallelism would make another model of it, if so. It may run `logits_of`."""
        return None

    def metrics(self, step: int, counts: Mapping[str, Tensor]) -> dict[str, Any]:
        """Entries for that step's row, from its counts."""
        return self._experts.metrics(step, counts)

    def faults_shown_by(self, counts: Mapping[str, Tensor]) -> dict[str, str]:
        """For a spike's diagnosis: each part that a step's counts show to have failed, and how."""
        collapse = self._experts.collapse(counts)
        return {"router": collapse} if collapse else {}

    def after_update(self, counts: Mapping[str, Tensor]) -> None:
        """Move the state that follows a step's counts, and not its gradients."""
        self._experts.move_biases(counts)

    @property
    def updated_buffers(self) -> dict[str, Tensor]:
        """Those that `after_update` may change. A step's digests cover them."""
        return self._experts.biases

    def kernel_checks(
        self, device: torch.device, dtype: torch.dtype
    ) -> dict[str, Callable[[], None]]:
        """By name, the model's own faster kernels that may suit. Each raises if it does not."""
        return self._experts.kernel_checks(device, dtype)

    def use_kernels(self, names: Collection[str]) -> None:
        self._experts.use_kernels(names)

    def may_mix_documents(self, *, packed: bool) -> bool:
        """Whether a trial must show that it keeps the documents of `doc_lens` apart."""
        return False

    def use_attention(self, kernel: str) -> None:
        for module in self.module.modules():
            if isinstance(module, Transformer):
                module.use_attention(kernel)

    def serves(self, config: TrainConfig) -> bool:
        """Whether that config would build this very model."""
        return self.settings_read(config) == self.settings_read(self.config)

    def settings_read(self, config: TrainConfig) -> list[object]:
        return [config.model, config.seed, config.activation_checkpointing]


def _saved_buffers(model: nn.Module) -> Shapes:
    shapes = {}
    for name, buffer in model.named_buffers():
        owner, _, attribute = name.rpartition(".")
        if attribute not in model.get_submodule(owner)._non_persistent_buffers_set:
            shapes[name] = tuple(buffer.shape)
    return shapes
