# The architecture and pretraining recipe of OLMo 3 7B, set up for speed on GPUs, and then a
# long-context stage. The layout is the one that `plan` finds best for 8 nodes of 80 GB GPUs.
# It names no data:
#
#   olmo-resume plan configs/olmo3-7b.yaml --ranks 64
#   sbatch --nodes=8 scripts/slurm/train.sbatch configs/olmo3-7b.yaml \
#       '--data.paths=${path.glob:/data/tokens/*.npy}'
#
# To go on from one of AI2's checkpoints, use `olmo-resume import` (docs/olmo-core.md).
run_name: olmo3-7b
seed: 34521

model:
  d_model: 4096
  n_heads: 32
  n_layers: 32
  mlp_hidden_size: 22016  # SwiGLU's value and gate together.
  max_sequence_length: 8192
  sliding_windows: [4096, 4096, 4096, -1]  # Every fourth layer sees the whole sequence.
  vocab_size: 100278
  embedding_size: 100352
  eos_token_id: 100257
  pad_token_id: 100277
  activation_type: swiglu
  rope: true
  rope_theta: 500000
  norm_after: true
  layer_norm_type: rms
  layer_norm_eps: 1e-6
  attention_layer_norm: true
  include_bias: false
  weight_tying: false
  init_cutoff_factor: 3
  attention_dropout: 0.0
  residual_dropout: 0.0
  embedding_dropout: 0.0
  flash_attention: true

tokenizer:
  identifier: allenai/dolma2-tokenizer

data:
  paths: null  # Token files, as `olmo-resume prepare` writes them.
  memmap_dtype: uint32
  num_workers: 16
  prefetch_factor: 4

precision: amp_bf16
global_train_batch_size: 512
device_train_microbatch_size: 1
max_duration: 5.05e12T
max_grad_norm: 1.0
loss_denominator: targets
softmax_auxiliary_loss: true
auxiliary_loss_multiplier: 1e-5
fused_loss: true
compile: {}  # Fuses each block's norms, RoPE and SwiGLU.

optimizer:
  name: adamw
  learning_rate: 3e-4
  weight_decay: 0.1
  eps: 1e-8
  decay_norm_and_bias: true
  skip_step: {}

scheduler:
  name: cosine_with_warmup
  units: tokens
  t_warmup: 8_388_608_000  # 2,000 steps.
  t_max: 5e12
  warmup_min_lr: 0.0

stages:
  # The last 50B tokens. AI2 has a midtraining stage before this one, packs whole documents, and
  # warms up again to 2.07e-4. Here the rate goes on from where the cosine ended, down to zero.
  - at: 5e12T
    set:
      # data.paths: ${path.glob:/data/long-documents/*.npy}
      model.max_sequence_length: 65536
      model.rope_scaling: {name: yarn, factor: 8, original_length: 8192}
      data.generate_doc_lengths: true
      global_train_batch_size: 64  # The same tokens a step.
      context_parallel: 8  # A node shares each sequence.
      optimizer.learning_rate: 3e-5
      scheduler: {name: wsd, t_max: null, t_decay: 5e10, alpha_f: 0.0}

# One group for each of 8 nodes, so gradients cross the network once a step. Further nodes would
# be idle: for those, see docs/layouts.md.
reduce_group_size: 64
fsdp:
  sharding_strategy: HYBRID_SHARD  # Each node holds a replica.
  wrapping_strategy: by_block_and_size
  precision: mixed

save_folder: runs/${run_name}
save_interval: 1000
save_interval_ephemeral: 250
try_load_latest_save: true  # One command line serves the first start and every requeue.
