"""Tiny models as transformers publishes them, and their exports."""

import copy

import torch
import transformers

from olmo_resume.compat.huggingface import writer as hf_writer
from olmo_resume.data.tokenizer import load_tokenizer
from olmo_resume.model.transformer import Transformer
from tests.compat.support import OLMO1, OLMO2

TOKENS = torch.randint(256, (3, 16), generator=torch.Generator().manual_seed(0))
LLAMA = OLMO2 | {"norm_after": False, "attention_layer_norm": False}
LLAMA |= {"n_kv_heads": 2, "weight_tying": True}
YARN = {"factor": 4, "original_length": 64}
QK_NORM = {"attention_layer_norm": True}
MOE = {"experts": 5, "top_k": 3, "balance_loss": 0.01, "z_loss": 0.002}
MODELS = {
    "olmo": OLMO1,
    "olmo, grouped and untied": OLMO1 | {"n_kv_heads": 2, "weight_tying": False, "rope_theta": 77},
    "olmo, llama blocks": OLMO1 | {"block_type": "llama", "norm_after": True},
    "olmo2": OLMO2,
    "olmo3": OLMO2 | {"sliding_windows": [4, -1], "rope_scaling": YARN},
    "olmo3, all sliding": OLMO2 | {"sliding_windows": [4], "n_kv_heads": 2},
    "olmo3, all sliding and scaled": OLMO2
    | {"sliding_windows": [4], "rope_scaling": YARN | {"full_attention_only": False}},
    "olmo3, two bases": OLMO2 | {"sliding_windows": [-1, 4], "sliding_rope_theta": 20},
    "llama": LLAMA | {"head_dim": 12, "rope_scaling": YARN | {"name": "llama3"}},
    "llama, llama blocks": LLAMA | {"block_type": "llama", "rope_scaling": {"name": "linear"}},
    "mistral": LLAMA | {"sliding_windows": [4], "weight_tying": False},
    "mistral, as llama's heads must divide its width": LLAMA | {"d_model": 30, "head_dim": 8},
    "ministral": LLAMA | {"sliding_windows": [-1, 4]},
    "qwen2": LLAMA
    | {"qkv_bias": True, "sliding_windows": [-1, 4]}
    | {"rope_scaling": YARN | {"full_attention_only": False, "attention_factor": 1.5}},
    "qwen3": LLAMA
    | {"attention_layer_norm": True, "attention_layer_norm_by_head": True, "head_dim": 16}
    | {"sliding_windows": [4, -1]},
    "olmo2, one key head and tied": OLMO2 | {"multi_query_attention": True, "weight_tying": True},
    "olmoe": LLAMA | QK_NORM | {"moe": MOE},
    "flex_olmo": OLMO2 | {"moe": MOE | {"renormalize": True}},
    "qwen3_moe": LLAMA
    | QK_NORM
    | {"attention_layer_norm_by_head": True, "head_dim": 16, "sliding_windows": [4]}
    | {"moe": MOE | {"renormalize": True, "dense_layers": [0], "dense_hidden_size": 20}},
    "mixtral": LLAMA | {"moe": MOE | {"renormalize": True}, "sliding_windows": [4]},
}


def exported(source, folder, dtype=None):
    hf_writer.write_hf(source, source.config.model, load_tokenizer("bytes"), folder, dtype)
    return folder


QWEN_WINDOWS = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}


def our_logits(model, source, tokens=TOKENS):
    with torch.device("meta"):
        network = Transformer(model)
    weights = {name: source.read(f"model/{name}").float() for name in network.state_dict()}
    network.load_state_dict(weights, assign=True)
    return network.eval()(tokens)


def published(family, dtype=torch.float32, **settings):
    """A tiny model of `transformers`, with weights that `dtype` holds exactly."""
    sizes = {"hidden_size": 32, "intermediate_size": 40, "vocab_size": 300, "eos_token_id": 2}
    sizes |= {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(sizes | settings))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    torch.manual_seed(0)
    for parameter in model.requires_grad_(False).parameters():
        parameter.copy_((0.2 * torch.randn_like(parameter) + (parameter.ndim == 1)).to(dtype))
    return model
