# R-PRM's stages on the quickstart's task: SFT, DPO, and judging by the mean of four samples.
extends: quickstart
protocol: {extends: r-prm, max_new_tokens: 48}

data:
  arithmetic: {analyses: r-prm}
mining: null
grpo: null
pairs: {candidates: 3072, validation: 256}

dpo:
  steps: 30
  batch_size: 16
  learning_rate: 2.0e-5
  row_length: 512
  remat: false
  validate_every: 10
  checkpoint_every: 10
