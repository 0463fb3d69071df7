# The architecture and first-stage recipe of OLMo 2 7B. It names no data:
#
#   olmo-resume plan THIS_FILE --ranks 64
#   sbatch --nodes=8 scripts/slurm/train.sbatch THIS_FILE \
#       '--data.paths=${path.glob:/data/tokens/*.npy}'
run_name: olmo2-7b
seed: 6198

model:
  d_model: 4096
  n_heads: 32
  n_layers: 32
  mlp_hidden_size: 22016  # SwiGLU's value and gate together.
  max_sequence_length: 4096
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
  instance_filter: {}  # Leaves instances with long repeats out of the loss.

precision: amp_bf16
global_train_batch_size: 1024
device_train_microbatch_size: 2
max_duration: 4e12T
max_grad_norm: 1.0
softmax_auxiliary_loss: true
auxiliary_loss_multiplier: 1e-4  # What classic OLMo applies, although its configs say 1e-5.
fused_loss: true

optimizer:
  name: adamw
  learning_rate: 3e-4
  weight_decay: 0.1
  eps: 1e-8
  decay_norm_and_bias: true

scheduler:
  name: cosine_with_warmup
  units: tokens
  t_warmup: 8_388_608_000
  t_max: 5e12
  warmup_min_lr: 0.0

fsdp:
  wrapping_strategy: by_block_and_size
  precision: mixed

save_folder: runs/${run_name}
save_interval: 1000
save_interval_ephemeral: 250
try_load_latest_save: true  # One command line serves the first start and every requeue.
