"""A linear layer whose three matrix products run in fp8, through torchao.

Each scale is computed from the tensor that it scales, at each use: from the gathered weight, or
from one microbatch. So there is no state to save, and nothing depends on the rank count.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ALIGNMENT = 16  # A GPU's fp8 kernel takes only sizes that are multiples of this.


class Float8Linear(nn.Linear):
    """In evaluation it is the plain layer, so that no score depends on its batch's other tokens."""

    float8_product: Any  # torchao's autograd function,
    float8_settings: tuple[Any, Any]  # and the arguments that follow its two tensors.

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        rows = input.reshape(-1, self.in_features).to(torch.bfloat16)
        count = len(rows)
        # The tokens are the inner size of the weight's gradient. Zeros change no scale and no sum.
        if padding := -count % ALIGNMENT if count else ALIGNMENT:
            rows = F.pad(rows, (0, 0, 0, padding))
        weight = self.weight.to(torch.bfloat16).t()
        output = self.float8_product.apply(rows, weight, *self.float8_settings)
        if padding:
            output = output[:count]
        output = output.view(*input.shape[:-1], self.out_features)
        return output if self.bias is None else output + self.bias.to(output.dtype)


def convert(linears: list[nn.Linear], recipe: str, *, emulate: bool) -> None:
    """Change the layers in place, so that their names, parameters and hooks stay."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.float8.float8_linear import matmul_with_hp_or_float8_args

    config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=emulate)
    theirs = convert_to_float8_training(nn.Linear(1, 1, device="meta"), config=config)
    for linear in linears:
        linear.__class__ = Float8Linear
        vars(linear).update(
            float8_product=matmul_with_hp_or_float8_args,
            float8_settings=(theirs.linear_mm_config, config),
        )
