run_name: null
seed: 6198
dry_run: false
model:
  d_model: 8
  n_heads: 2
  n_layers: 1
  n_kv_heads: null
  multi_query_attention: null
  mlp_ratio: 4
  mlp_hidden_size: 14
  activation_type: swiglu
  block_type: sequential
  block_group_size: 1
  norm_after: true
  clip_qkv: null
  alibi: false
  alibi_bias_max: 8.0
  rope: true
  rope_full_precision: true
  rope_theta: 10000
  flash_attention: false
  attention_dropout: 0.1
  residual_dropout: 0.1
  embedding_dropout: 0.1
  layer_norm_type: rms
  layer_norm_eps: 1.0e-05
  layer_norm_with_affine: true
  attention_layer_norm: true
  attention_layer_norm_with_affine: true
  embedding_layer_norm: false
  include_bias: false
  bias_for_layer_norm: null
  max_sequence_length: 16
  vocab_size: 31
  embedding_size: 31
  weight_tying: false
  scale_logits: false
  eos_token_id: 29
  pad_token_id: 30
  init_device: null
  init_fn: normal
  init_std: 0.2
  init_cutoff_factor: null
  emb_init_std: null
  scale_emb_init: false
  precision: null
  head_dim: null
  qkv_bias: false
  attention_layer_norm_by_head: false
  sliding_windows: null
  sliding_rope_theta: null
  rope_scaling: null
  custom: null
optimizer:
  name: muon
  learning_rate: 0.03
  weight_decay: 0.1
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-05
  decay_norm_and_bias: false
  decay_embeddings: false
  selective_updates: false
  no_decay_norm_and_bias: null
  metrics_log_interval: null
  record_update_metrics: false
  skip_step: null
  step_increment_bugfix: true
  custom: null
  groups: []
  momentum: 0.95
  nesterov: true
  ns_steps: 5
  ns_coefficients:
  - 3.4445
  - -4.775
  - 2.0315
  adjust_lr_fn: null
scheduler:
  name: wsd
  units: steps
  t_warmup: 5
  t_max: null
  t_decay: 4
  decay: linear
  olmo_core: null
  alpha_f: 0.1
  warmup_min_lr: null
  grad_clip_warmup_steps: null
  grad_clip_warmup_factor: null
data:
  paths: null
  label_mask_paths: null
  datasets: null
  memmap_dtype: uint16
  seed: null
  chunk_size: 1
  pad_direction: right
  generate_attention_mask: false
  generate_doc_lengths: false
  drop_last: false
  instance_filter: null
  custom_dataset: null
  num_workers: 0
  timeout: 0
  prefetch_factor: null
  pin_memory: false
  persistent_workers: false
  skip: []
  sources:
    math:
      paths:
      - 2.npy
      label_mask_paths: null
      weight: 1.0
      max_passes: null
    web:
      paths:
      - 0.npy
      label_mask_paths: null
      weight: 2.0
      max_passes: null
  on_change: continue
stages:
- at: 2
  set:
    global_train_batch_size: 6
- at: 8
  set:
    data.sources.math.weight: 4.0
tokenizer:
  identifier: bytes
  truncate_direction: right
global_train_batch_size: 8
device_train_microbatch_size: 2
device_train_batch_size: null
device_train_grad_accum: null
max_grad_norm: 1.0
max_grad_norm_ratio: null
precision: fp32
softmax_auxiliary_loss: true
auxiliary_loss_multiplier: 0.0001
fused_loss: null
loss_denominator: tokens
loss_groups: 1
spikes:
  action: log
  window: 128
  threshold: 6.0
  patience: 2
  rollback_steps: 2
  max_rollbacks: 3
  max_skip_batches: 200
  lr_factor: 0.5
  lr_steps: 100
  recheck: true
determinism: portable
reduce_group_size: 8
context_parallel: 1
threads: null
hang_timeout: 1800.0
distributed_strategy: fsdp
fsdp:
  use_orig_params: true
  sharding_strategy: FULL_SHARD
  hybrid_sharding_num_model_replicas: null
  precision: pure
  wrapping_strategy: null
ddp: null
single:
  device: auto
compile: null
activation_checkpointing: null
gen1_gc_interval: 1
max_duration: 12
stop_at: 6
stop_after: null
time_limit: null
early_stopping_factor: null
canceled_check_interval: 50
extra_steps_after_cancel: 10
save_folder: recipe
remote_save_folder: null
save_interval: 1000
save_interval_unsharded: null
save_interval_ephemeral: null
save_every: null
save_num_checkpoints_to_keep: 1
save_num_unsharded_checkpoints_to_keep: -1
save_overwrite: false
force_save_unsharded: false
no_pre_train_checkpoint: true
save_data_indices: true
checkpoint:
  async: true
  node_local: false
  replicas: 1
  on_mismatch: warn
  upload_timeout: 600.0
sharded_checkpointer: torch_legacy
new_style_checkpoints: null
load_path: null
load_path_sharded_checkpointer: null
try_load_latest_save: true
epoch: null
reset_optimizer_state: false
reset_trainer_state: false
restore_dataloader: true
fast_forward_batches: null
evaluators: []
eval_interval: 1000
eval_subset_num_batches: -1
eval_on_load: false
device_eval_batch_size: 16
hf_datasets_cache_dir: null
callbacks:
- name: olmo_resume.EMA
  args:
    decay: 0.8
sinks: []
console_log_interval: 1
wandb: null
tensorboard: false
speed_monitor:
  window_size: 100
  gpu_flops_available: null
python_profiling: false
torch_profiling: false
module_outputs_save_steps: null
