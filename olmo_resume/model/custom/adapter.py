"""Makes the module that `model.custom` builds into a `ModelSpec`."""

import inspect
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from olmo_resume.config import TrainConfig
from olmo_resume.errors import ConfigError
from olmo_resume.model.custom import splitting, units
from olmo_resume.model.custom.balancing import BalancingLoss
from olmo_resume.model.custom.build import build_custom
from olmo_resume.model.custom.huggingface import FROM_TRANSFORMERS, Wrapped, find_wrapped
from olmo_resume.model.custom.origins import origins_in
from olmo_resume.model.loss import Losses, LossSettings, losses_from_logits
from olmo_resume.model.masks import position_ids_of
from olmo_resume.model.named_losses import add_loss
from olmo_resume.model.pieces import SequencePiece
from olmo_resume.model.sizes import learns_positions
from olmo_resume.model.spec import ModelSpec
from olmo_resume.model.transformer import Head, Transformer

log = logging.getLogger(__name__)

_SOURCES = {
    "attention_mask": "data.generate_attention_mask",
    "attention_bias": "the dataset's attention bias",
    "doc_lens": "the documents of data.packing or data.generate_doc_lengths",
    "position_ids": "the positions of packed documents",
}


class ModuleSpec(ModelSpec):
    regular = False
    loss_names = None

    def __init__(self, config: TrainConfig) -> None:
        assert config.model.custom is not None
        self.name, self._vocabulary = config.model.custom.name, config.model.vocab_size
        module, self._initial = build_custom(config)
        super().__init__(config, module, units.find_layers(module), origins_in(module))
        self.flops_per_token = getattr(module, "flops_per_token", 6 * self.active_parameters)
        tensors = self.shapes.parameters | self.shapes.buffers
        self._wrapped = find_wrapped(module, tensors, origins_in(module))
        for key in ("compile", "activation_checkpointing"):
            if getattr(config, key) and not self.layers:
                raise ConfigError(
                    f"{key} acts on each layer, and none was found in the model of {self.name}. "
                    "Keep them in a ModuleList named layers, or give it a sharding_units() method."
                )
        if not self.layers:
            log.info("No layers were found in the model, so each rank gathers it whole in a pass.")
        units.recompute(self.layers, config.activation_checkpointing)
        self._check_experts()
        self._has_built_in_head = _has_built_in_head(self.module)
        if config.fused_loss and not self._has_built_in_head:
            raise ConfigError(
                "fused_loss needs the built-in model's own head and forward pass, which "
                f"{self.name} has replaced. Set fused_loss to false."
            )
        if config.cuts_sequences and not self._has_built_in_head:
            raise ConfigError(
                "context_parallel needs the built-in model's own head and forward pass, which "
                f"{self.name} has replaced. Set context_parallel to 1."
            )
        inner = list(module.modules())
        kinds = [each.kind for each in inspect.signature(module.forward).parameters.values()]
        self._takes_any_keyword = inspect.Parameter.VAR_KEYWORD in kinds
        self._wraps_a_cache = any(hasattr(getattr(m, "config", None), "use_cache") for m in inner)
        self._wraps_learned_positions = any(
            isinstance(each, Transformer) and learns_positions(each.config) for each in inner
        )
        self._arguments = self._read_signature()
        self._finish: Any = None
        self._balancing = BalancingLoss(module)
        # Before FSDP2's hook, which must find the loss among the outputs.
        self.module.register_forward_hook(lambda _, __, out: self._finish and self._finish(out))

    def _check_experts(self) -> None:
        spreads = self.config.expert_parallel > 1
        if spreads and not self.expert_layers:
            raise ConfigError(
                f"expert_parallel spreads the built-in model's experts, and the model of "
                f"{self.name} has none of those. Build it with build_transformer, or set "
                "expert_parallel to 1."
            )
        if spreads and not all(each.can_spread for each in self.expert_layers):
            raise ConfigError(
                f"expert_parallel spreads the experts' two weights alone, and {self.name} has "
                "added to them or parametrized them. Put what it adds in a module around "
                "block.experts, or set expert_parallel to 1."
            )
        if self.config.model.moe and self.name == FROM_TRANSFORMERS:
            raise ConfigError(
                "model.moe is for the built-in model, and from_transformers would ignore it. Set "
                "it to null, and give that model's own settings in model.custom.args."
            )

    @property
    def record(self) -> dict[str, Any]:
        is_wrapped = self._wrapped and self.name != FROM_TRANSFORMERS
        return {Wrapped.KEY: vars(self._wrapped)} if is_wrapped else {}

    def initial_rows(self, name: str, start: int, stop: int) -> Tensor:
        if not self._initial:  # They were forgotten, and a rollback has gone back to the start.
            self._initial = build_custom(self.config)[1]
        values = self._initial[name](start, stop)
        if values.isnan().any():
            raise ConfigError(
                f"model.custom: {self.name} leaves {name} unfilled, or NaN. "
                "Give it values, with torch.nn.init for one."
            )
        return values

    def forget_initial_values(self) -> None:
        self._initial = {}

    def units(self) -> list[nn.Module]:
        return units.separable(super().units(), self.module)

    def obstacle_to_cutting(
        self, logits_of: Callable[[Tensor, SequencePiece], Tensor]
    ) -> str | None:
        embedding = self.module.get_submodule("transformer.wte")
        return splitting.obstacle(logits_of, embedding, self.config.model.max_sequence_length)

    def may_mix_documents(self, *, packed: bool) -> bool:
        """Without packing, a model that takes `doc_lens` decides for itself what they mean."""
        return packed or self._separates_by_positions

    @property
    def _separates_by_positions(self) -> bool:
        """As `transformers` does, which begins a document wherever the positions begin again."""
        return "doc_lens" not in self._arguments and "position_ids" in self._arguments

    def settings_read(self, config: TrainConfig) -> list[object]:
        """The user's function is given the whole config. It is called again for these too."""
        losses = [
            config.fused_loss,
            config.softmax_auxiliary_loss,
            config.auxiliary_loss_multiplier,
        ]
        return [*super().settings_read(config), *losses, config.data.masks_documents]

    def forward(
        self, input_ids: Tensor, *, labels: Tensor | None, loss: LossSettings | None, **masks: Any
    ) -> Tensor | Losses:
        if self._has_built_in_head:
            return self.module(input_ids, labels=labels, loss=loss, **masks)
        given = {name: mask for name, mask in masks.items() if mask is not None}
        if "unpadded" not in self._arguments:  # Routers then tell padding by its token.
            given.pop("unpadded", None)
        if self._separates_by_positions and "doc_lens" in given:
            doc_lens = given.pop("doc_lens")
            if "position_ids" not in given:
                given["position_ids"] = position_ids_of(doc_lens, input_ids)
            # With a cache, `transformers` takes each row for one document.
            if self._wraps_a_cache and self._takes_any_keyword:
                given["use_cache"] = False
        elif "position_ids" not in self._arguments and not self._wraps_learned_positions:
            given.pop("position_ids", None)  # They follow from `doc_lens`, if it needs them.
        if untaken := sorted(given.keys() - self._arguments - {"use_cache"}):
            raise ConfigError(
                f"model.custom: the model of {self.name} takes no {untaken[0]}, so it would ignore "
                f"{_SOURCES[untaken[0]]}. Add that argument to its forward, or do without."
            )
        if "use_cache" in self._arguments:
            given["use_cache"] = False
        self._finish = partial(self._read_output, input_ids.shape, labels, loss)
        try:
            with self._balancing.over(masks.get("unpadded")):
                return self.module(input_ids, **given)
        finally:
            self._finish = None

    def _read_signature(self) -> set[str]:
        signature = inspect.signature(self.module.forward)
        try:
            signature.bind("input_ids")
        except TypeError:
            pass
        else:
            if type(self.module).forward is not nn.Module.forward:
                # `transformers` takes any keyword and ignores it, so `**kwargs` proves little.
                wraps_ours = any(isinstance(each, Transformer) for each in self.module.modules())
                if not self._takes_any_keyword:
                    return set(signature.parameters)
                # A trial shows whether positions that are passed on keep documents apart.
                passed_on = _SOURCES if wraps_ours else ["position_ids"] * self._wraps_a_cache
                for_routers = ["unpadded"] if self.expert_layers else []
                return {*signature.parameters, *passed_on, *for_routers}
        raise ConfigError(
            f"model.custom: the model of {self.name} cannot be called with input_ids alone. "
            "Give it a method forward(self, input_ids) that returns logits."
        )

    def _read_output(
        self, shape: torch.Size, labels: Tensor | None, loss: LossSettings | None, output: Any
    ) -> Tensor | Losses:
        logits = getattr(output, "logits", output)
        expected = f"logits of shape {(*shape, self._vocabulary)} for input_ids of {tuple(shape)}"
        if not isinstance(logits, Tensor):
            found = type(logits).__name__
        elif logits.shape[:-1] != shape or logits.shape[-1] < self._vocabulary:
            found = f"shape {tuple(logits.shape)}"
        elif not logits.is_floating_point():
            found = str(logits.dtype)
        elif torch.is_grad_enabled() and not logits.requires_grad:
            found = "logits with no gradient, as if detached or all frozen"
        else:
            for name, value in (getattr(output, "losses", None) or {}).items():
                add_loss(name, value)
            if isinstance(auxiliary := getattr(output, "aux_loss", None), Tensor):
                add_loss("AuxLoss", auxiliary, self._balancing.weight_of(auxiliary))
            if labels is None:
                return logits
            return losses_from_logits(logits, labels, loss or LossSettings())
        raise ConfigError(
            f"model.custom: the model of {self.name} returned {found}. Return {expected}, or an "
            "object with them as .logits. The last size is model.vocab_size or more."
        )


def _has_built_in_head(module: nn.Module) -> bool:
    """Whether nothing of the user's expects logits, so that the head can give the losses."""
    if getattr(module.forward, "__func__", None) is not Transformer.forward:
        return False
    head = getattr(module.transformer, "ff_out", None)
    hooked = module._forward_hooks or (head is not None and head._forward_hooks)
    return not hooked and (head is None or type(head) is Head)
