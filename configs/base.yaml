# What the paper's recipes share. Give it data: data.train=FILE for Stage I (labels and analyses)
# and data.stage2=FILE for Stage II (labels).
extends: maths

# The published sizes.
data:
  sft_samples: 80000
  exclude: [processbench, prmbench]  # ours: half of PRMBench comes from PRM800K's training set
cases: {count: 10000, futures: 5}
mining:
  samples: 8
  candidates: 50000
  keep: 20000

# Everything below is ours: the paper's optimiser settings were not available, and these have not
# been tuned at this scale.
sft:
  epochs: 2
  batch_size: 64
  learning_rate: 1.0e-5
  warmup_steps: 20
  row_length: 4096
  validate_every: 50
  checkpoint_every: 50

grpo:
  epochs: 1
  batch_size: 64
  group_size: 8
  learning_rate: 1.0e-6
  warmup_steps: 10
  final_rate_share: 1.0
  kl_weight: 0.001
  row_length: 4096
  validate_every: 25
  checkpoint_every: 10

evaluation: {limit: 1000}
