# The architecture and first-stage recipe of OLMo 2 7B, set up for speed on GPUs, in the
# layout that `plan` finds best for 8 nodes of 80 GB GPUs. It names no data:
#
#   olmo-resume plan THIS_FILE --ranks 64
#   sbatch --nodes=8 scripts/slurm/train.sbatch THIS_FILE \
#       '--data.paths=${path.glob:/data/tokens/*.npy}'
extends: olmo2-7b.yaml
run_name: olmo2-7b-tuned

compile: {}  # Fuses each block's norms, RoPE and SwiGLU.

# One group for each of 8 nodes, so gradients cross the network once a step. Further nodes would
# be idle: for those, see `olmo-resume docs layouts`.
reduce_group_size: 64
fsdp:
  sharding_strategy: HYBRID_SHARD  # Each node holds a replica.
