"""Stand-ins for flash-attn that run on a CPU."""

import itertools

import torch
import torch.nn.functional as F

CPU, GPU = torch.device("cpu"), torch.device("cuda")


class FlashAttnOnCpu:
    """The two functions that we call, with the arguments and layouts of flash-attn 2.8."""

    def __init__(self):
        self.deterministic, self.boundaries, self.heads = set(), None, set()

    def flash_attn_func(
        self, q, k, v, dropout_p=0.0, *, causal=False, window_size=(-1, -1), deterministic=False
    ):
        self.deterministic.add(deterministic)
        self.heads.add(q.shape[2])
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        seen = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool)
        seen = seen.tril() if causal else seen
        seen = seen.triu(-window_size[0]) if window_size[0] >= 0 else seen  # An inclusive limit.
        return F.scaled_dot_product_attention(
            *heads_first, seen, dropout_p=dropout_p, enable_gqa=True
        ).transpose(1, 2)

    def flash_attn_varlen_func(self, q, k, v, cu_q, cu_k, max_q, max_k, **options):
        assert cu_q.dtype == torch.int32 and torch.equal(cu_q, cu_k)
        assert min(max_q, max_k) >= cu_q.diff().max()
        self.boundaries = cu_q.tolist()
        documents = [slice(*ends) for ends in itertools.pairwise(self.boundaries)]
        parts = [
            self.flash_attn_func(*(x[None, at] for x in (q, k, v)), **options) for at in documents
        ]
        return torch.cat(parts, dim=1)[0]


class FlashAttn3OnCpu(FlashAttnOnCpu):
    def flash_attn_func(self, q, k, v, **options):
        assert "dropout_p" not in options
        return super().flash_attn_func(q, k, v, **options)
