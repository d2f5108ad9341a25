# Teach a small model to prefer a helpful reply to a brush-off, in four ways. In the table, `choice`
# is the share of held-out pairs whose chosen reply is the likelier one.
# The data is model-written: see make_data.py.
version: 1
steps:
  # At the default rates, these 18 steps are too few to change which reply is the likelier.
  dpo:
    train:
      model: &base HuggingFaceTB/SmolLM2-135M-Instruct
      data: replies.jsonl
      objective: dpo
      lr: 5.0e-4
      output: out/dpo

  orpo:
    train: {model: *base, data: replies.jsonl, objective: orpo, lr: 1.0e-3, output: out/orpo}

  simpo:
    train: {model: *base, data: replies.jsonl, objective: simpo, lr: 5.0e-4, output: out/simpo}

  # It takes a pair as one good answer and one bad.
  kto:
    train: {model: *base, data: replies.jsonl, objective: kto, lr: 5.0e-4, output: out/kto}

  check:
    eval:
      models: [*base, dpo, orpo, simpo, kto]
      data: replies-test.jsonl
      metric: choice
      show: 1
      max_tokens: 24
