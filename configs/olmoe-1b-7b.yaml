# The architecture and first-stage recipe of OLMoE 1B-7B, set up for speed on GPUs, in the
# layout that `plan` finds best for 8 nodes of 80 GB GPUs. It names no data:
#
#   olmo-resume plan THIS_FILE --ranks 64
#   sbatch --nodes=8 scripts/slurm/train.sbatch THIS_FILE \
#       '--data.paths=${path.glob:/data/tokens/*.npy}'
extends: olmo2-7b-tuned.yaml
run_name: olmoe-1b-7b

model:
  d_model: 2048
  n_heads: 16
  n_layers: 16
  mlp_hidden_size: 2048  # Each expert's, with SwiGLU's value and gate together.
  moe: {experts: 64, top_k: 8, balance_loss: 0.01, z_loss: 0.001}
  vocab_size: 50280
  embedding_size: 50304
  eos_token_id: 50279
  pad_token_id: 1
  rope_theta: 10000
  norm_after: false
  layer_norm_eps: 1e-5

tokenizer:
  identifier: allenai/OLMoE-1B-7B-0924

data:
  memmap_dtype: uint16

max_duration: 5e12T
softmax_auxiliary_loss: false

optimizer:
  learning_rate: 4e-4
  decay_embeddings: true

scheduler:
  t_warmup: 10_485_760_000

# Each node holds a replica, and each of its ranks 8 experts of a layer, which never travel. On
# fewer than 8 ranks, lower it: that changes no bit.
expert_parallel: 8
fsdp:
  sharding_strategy: _HYBRID_SHARD_ZERO2  # The other weights are few, so they stay gathered.
