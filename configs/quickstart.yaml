# The whole pipeline on a CPU, with nothing to download: a tiny Qwen3 learns to judge generated
# arithmetic word problems. The trained model can judge nothing else.
from_scratch:
  vocab_size: 576
  hidden_size: 64
  intermediate_size: 192
  num_hidden_layers: 3
  num_attention_heads: 4
  num_key_value_heads: 2
  head_dim: 16
  max_position_embeddings: 256

protocol:
  max_new_tokens: 48
  template: |
    {{ problem }}
    {%- for step in earlier %} {{ step.text }}{{ " → " ~ step.verdict if step.verdict else "" }}{% endfor %}

    Judge: {{ current.text }}
    {%- for step in later %} {{ step.text }}{% endfor %}

engine: {slots: 128, cache_tokens: 32768, prefill_tokens: 2048, page_size: 16}

data:
  arithmetic: {train: 24000, validation: 200, test: 1000, answers: true}

sft:
  steps: 3000
  batch_size: 8
  learning_rate: 3.0e-3
  warmup_steps: 50
  final_rate_share: 0.02
  weight_decay: 0.1
  row_length: 512
  remat: false
  validate_every: 250
  checkpoint_every: 500
  keep_checkpoints: 6

mining: {candidates: 3072}

grpo:
  steps: 30
  batch_size: 16
  learning_rate: 5.0e-5
  kl_weight: 0.02
  row_length: 512
  remat: false
  validate_every: 10
  validation_size: 64
  checkpoint_every: 10
