# The architecture and first-stage recipe of OLMo 2 1B. It names no data:
#
#   olmo-resume plan THIS_FILE --ranks 64
#   sbatch --nodes=8 scripts/slurm/train.sbatch THIS_FILE \
#       '--data.paths=${path.glob:/data/tokens/*.npy}'
extends: olmo2-7b.yaml
run_name: olmo2-1b

model:
  d_model: 2048
  n_heads: 16
  n_layers: 16
  mlp_hidden_size: 16384  # SwiGLU's value and gate together.

global_train_batch_size: 512
device_train_microbatch_size: 4

optimizer:
  learning_rate: 4e-4
