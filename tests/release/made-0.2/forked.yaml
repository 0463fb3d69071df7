callbacks:
- name: fork.Norms
data:
  paths:
  - 0.npy
  - 1.npy
device_train_microbatch_size: 2
global_train_batch_size: 8
max_duration: 12
max_grad_norm: 1.0
model:
  attention_layer_norm: true
  custom:
    name: fork.build_model
  d_model: 8
  embedding_size: 31
  eos_token_id: 29
  include_bias: false
  init_std: 0.2
  layer_norm_type: rms
  max_sequence_length: 16
  mlp_hidden_size: 14
  n_heads: 2
  n_layers: 1
  norm_after: true
  pad_token_id: 30
  rope: true
  sliding_windows:
  - 5
  vocab_size: 31
  weight_tying: false
no_pre_train_checkpoint: true
optimizer:
  custom:
    name: torch.optim.Adafactor
  learning_rate: 0.03
  name: adamw
  weight_decay: 0.1
precision: fp32
save_num_checkpoints_to_keep: 1
scheduler:
  t_warmup: 5
softmax_auxiliary_loss: true
spikes:
  lr_factor: 0.5
  patience: 2
  rollback_steps: 2
tokenizer:
  identifier: bytes
