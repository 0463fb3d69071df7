# The architecture and pretraining recipe of OLMo 3 7B, set up for speed on GPUs, and then a
# long-context stage. The layout is the one that `plan` finds best for 8 nodes of 80 GB GPUs.
# It names no data:
#
#   olmo-resume plan THIS_FILE --ranks 64
#   sbatch --nodes=8 scripts/slurm/train.sbatch THIS_FILE \
#       '--data.paths=${path.glob:/data/tokens/*.npy}'
#
# `olmo-resume docs olmo-core` sets it beside AI2's own stages, and says how to go on from one of
# AI2's checkpoints instead.
extends: olmo2-7b-tuned.yaml
run_name: olmo3-7b
seed: 34521

model:
  max_sequence_length: 8192
  sliding_windows: [4096, 4096, 4096, -1]  # Every fourth layer sees the whole sequence.

data:
  seed: 34522  # AI2's order, given its files in its order. Its seed is 34521, and its first epoch 1.
  instance_filter: null

global_train_batch_size: 512  # The warm-up is then 2,000 steps.
device_train_microbatch_size: 1
max_duration: 5.05e12T
loss_denominator: targets
auxiliary_loss_multiplier: 1e-5

optimizer:
  skip_step: {}

stages:
  # The last 50B tokens. The rate goes on from where the cosine ended, down to zero.
  - at: 5e12T
    set:
      # data.paths: ${path.glob:/data/long-documents/*.npy}
      # data.packing: true  # With those files, whole documents.
      model.max_sequence_length: 65536
      model.rope_scaling: {name: yarn, factor: 8, original_length: 8192}
      data.generate_doc_lengths: true
      global_train_batch_size: 64  # The same tokens a step.
      context_parallel: 8  # A node shares each sequence.
      optimizer.learning_rate: 3e-5
      scheduler: {name: wsd, t_max: null, t_decay: 5e10, alpha_f: 0.0}
