# An OLMo-2 model that trains in seconds on two CPU cores, one token a byte.
#
#   olmo-resume init --data-only .    # once: writes data/tiny/
#   torchrun --nproc-per-node=2 -m olmo_resume.train THIS_FILE
#
# Any setting can be changed on the command line: --optimizer.learning_rate=1e-3
run_name: tiny
seed: 6198

model:
  d_model: 64
  n_heads: 4
  n_layers: 2
  mlp_hidden_size: 256
  max_sequence_length: 64
  vocab_size: 258  # 256 bytes, then these two:
  eos_token_id: 256
  pad_token_id: 257
  embedding_size: null  # As many rows as vocab_size.
  # The OLMo-2 block.
  activation_type: swiglu
  rope: true
  rope_theta: 500000
  norm_after: true
  layer_norm_type: rms
  layer_norm_eps: 1e-6
  attention_layer_norm: true
  include_bias: false
  weight_tying: false
  init_std: 0.15  # The usual 0.02 suits a far wider model, and gives this one jumpy gradients.
  init_cutoff_factor: 3
  # OLMo 2 has no dropout. It is on here because it is what a careless resume gets wrong.
  attention_dropout: 0.05
  residual_dropout: 0.05
  embedding_dropout: 0.05

tokenizer:
  identifier: bytes

data:
  paths: ${path.glob:data/tiny/*.npy}
  memmap_dtype: uint16
  num_workers: 1

precision: fp32
global_train_batch_size: 16
device_train_microbatch_size: 4
max_duration: 60
max_grad_norm: 1.0
softmax_auxiliary_loss: true  # Z-loss.
auxiliary_loss_multiplier: 1e-4

optimizer:
  name: adamw
  learning_rate: 1e-2
  weight_decay: 0.1
  eps: 1e-8
  decay_norm_and_bias: true

scheduler:
  name: cosine_with_warmup
  t_warmup: 6

fsdp:
  wrapping_strategy: by_block
  precision: mixed

save_folder: runs/tiny
save_interval: 10
