# Real weights and real problems on a CPU: SmolLM2 learns from GSM8K with errors injected by rule.
model: HuggingFaceTB/SmolLM2-135M-Instruct

# Later steps are not shown, so the step to judge always comes last, where a small model finds it,
# and all of a solution's prompts share their tokens.
protocol:
  max_new_tokens: 96
  future: false
  look_ahead: false
  goal_alignment: false
  verdict_heading: "Correct:"
  correct: "Yes"
  incorrect: "No"
  system: Check the last step.
  template: |
    {{ problem }}
    {% for step in earlier %}
    {{ step.text }} {{ step.verdict or "" }}
    {% endfor %}
    {{ current.text }}

engine: {slots: 64, cache_tokens: 24576, prefill_tokens: 256, page_size: 16}

data:
  train: gsm8k
  inject: {validation: 100, test: 200}
  solutions_per_problem: 2
  second_error_share: 1.0  # steps after an error are then trained on, so few tokens go to waste
  exclude: [processbench]

sft:
  steps: 150
  batch_size: 5
  learning_rate: 4.0e-4
  warmup_steps: 8
  row_length: 512
  remat: false
  validate_every: 75
  validation_size: 8
  checkpoint_every: 25

mining: {candidates: 64}

grpo:
  steps: 8
  batch_size: 4
  learning_rate: 5.0e-6
  row_length: 640
  remat: false
  validation_size: 0

validation: {solutions: 32, analyses: 8}

evaluation:
  untrained: false
