data:
  paths:
  - tokens.npy
device_train_microbatch_size: 2
global_train_batch_size: 8
hang_timeout: 120
max_duration: 6
max_grad_norm: 1.0
model:
  attention_layer_norm: true
  d_model: 8
  embedding_size: 101
  eos_token_id: 99
  include_bias: false
  layer_norm_type: rms
  max_sequence_length: 16
  mlp_hidden_size: 14
  n_heads: 2
  n_layers: 1
  norm_after: true
  pad_token_id: 100
  residual_dropout: 0.1
  rope: true
  vocab_size: 101
  weight_tying: false
no_pre_train_checkpoint: true
optimizer:
  learning_rate: 0.003
  name: adamw
  weight_decay: 0.1
precision: fp32
run_name: test
save_folder: run
save_interval: 5
scheduler:
  t_warmup: 5
softmax_auxiliary_loss: true
tokenizer:
  identifier: bytes
