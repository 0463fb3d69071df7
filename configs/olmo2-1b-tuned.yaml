# The architecture and first-stage recipe of OLMo 2 1B, set up for speed on GPUs, in the
# layout that `plan` finds best for 8 nodes of 80 GB GPUs. It names no data:
#
#   olmo-resume plan THIS_FILE --ranks 64
#   sbatch --nodes=8 scripts/slurm/train.sbatch THIS_FILE \
#       '--data.paths=${path.glob:/data/tokens/*.npy}'
extends: olmo2-1b.yaml
run_name: olmo2-1b-tuned

device_train_microbatch_size: 8  # One round on 8 nodes. For more nodes, begin the run with less.
compile: {}  # Fuses each block's norms, RoPE and SwiGLU.

fsdp:
  sharding_strategy: SHARD_GRAD_OP  # The weights fit, so the backward pass need not gather them.
