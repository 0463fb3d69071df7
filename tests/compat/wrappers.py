"""Users' modules around a model of `transformers`."""

from torch import nn

from olmo_resume import from_transformers


class Around(nn.Module):
    def __init__(self, config, value_head=False, **settings):
        super().__init__()
        self.inner = from_transformers(config, **settings)
        if value_head:
            self.value = nn.Linear(self.inner.config.hidden_size, 1).requires_grad_(False)

    def forward(self, input_ids):
        return self.inner(input_ids, use_cache=False)


class Apart(nn.Module):
    """Keeps the trunk and the head under names of its own."""

    def __init__(self, config, **settings):
        super().__init__()
        model = from_transformers(config, **settings)
        self.head, self.trunk = model.lm_head, model.model

    def forward(self, input_ids):
        return self.head(self.trunk(input_ids, use_cache=False).last_hidden_state)
