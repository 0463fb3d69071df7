"""The built-in model, as a `ModelSpec`."""

from typing import Any

import torch
from torch import Tensor

from olmo_resume.config import TrainConfig
from olmo_resume.model.experts.block import BALANCE_LOSS, Z_LOSS
from olmo_resume.model.init import initial_rows
from olmo_resume.model.loss import Losses
from olmo_resume.model.sizes import flops_per_token
from olmo_resume.model.spec import ModelSpec
from olmo_resume.model.transformer import Transformer


class TransformerSpec(ModelSpec):
    name = "the built-in model"
    regular = True

    def __init__(self, config: TrainConfig) -> None:
        with torch.device("meta"):
            model = Transformer(
                config.model, activation_checkpointing=config.activation_checkpointing
            )
        super().__init__(config, model, layers=list(model.transformer.blocks))
        self.loss_names = (BALANCE_LOSS, Z_LOSS) if config.model.moe else ()
        self.flops_per_token = flops_per_token(config.model)

    def initial_rows(self, name: str, start: int, stop: int) -> Tensor:
        shape = self.shapes.parameters[name]
        return initial_rows(self.config.model, self.config.seed, name, shape, start, stop)

    def forward(self, input_ids: Tensor, **inputs: Any) -> Tensor | Losses:
        return self.module(input_ids, **inputs)
