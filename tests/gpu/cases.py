"""The settings under which a run is killed and resumed on a GPU."""

RECOMPUTED = {"activation_checkpointing": "whole_layer"}
DOCUMENTS = {"data": {"generate_doc_lengths": True, "num_workers": 1}}
NO_DROPOUT = {f"{place}_dropout": 0.0 for place in ("attention", "residual", "embedding")}
# The compiler writes other reductions for the 7B model's width and microbatch than for a small one.
WIDE = {"d_model": 4096, "n_heads": 32, "mlp_hidden_size": 2048, "max_sequence_length": 4096}
WIDE |= NO_DROPOUT
LONG = {"d_model": 512, "n_heads": 4, "mlp_hidden_size": 1024, "max_sequence_length": 8192}
LONG |= NO_DROPOUT
SMALL = {"d_model": 128, "n_heads": 2, "mlp_hidden_size": 512, "max_sequence_length": 1024}
# OLMoE's widths, with a quarter of its experts.
EXPERTS = {"d_model": 2048, "n_heads": 16, "mlp_hidden_size": 2048, "max_sequence_length": 2048}
EXPERTS |= {"moe": {"experts": 16, "top_k": 4, "bias_rate": 0.01}}
CASES = {
    "wide": {"model": WIDE},
    "dropout": {**RECOMPUTED, "model": SMALL | {"embedding_size": 100_352}},
    "documents": {
        **RECOMPUTED,
        **DOCUMENTS,
        "model": LONG | {"n_layers": 2, "sliding_windows": [4096, -1]},
    },
    "documents-dropout": {**RECOMPUTED, **DOCUMENTS, "model": SMALL | {"sliding_windows": [40]}},
    "experts": {**RECOMPUTED, "model": EXPERTS},
    "fp8-tensorwise": {"float8": {"recipe": "tensorwise"}, "model": WIDE},
    "fp8-rowwise": {"float8": {"recipe": "rowwise"}, **RECOMPUTED, "model": WIDE},
}
