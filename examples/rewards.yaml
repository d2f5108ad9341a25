# Reward a small model for the right sum within 16 tokens. It is never shown an answer.
# The data is model-written: see make_data.py.
version: 1
steps:
  rewarded:
    train:
      model: &base HuggingFaceTB/SmolLM2-135M-Instruct
      data: sums.jsonl
      objective: grpo
      reward: number
      max_tokens: 16
      output: out/rewarded

  check:
    eval:
      models: [*base, rewarded]
      data: sums-test.jsonl
      metric: number
      max_tokens: 16
      show: 2
