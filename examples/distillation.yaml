# Drop a fifth of a small model's layers, and let it learn from the whole model what it lost.
# The data is model-written: see make_data.py.
version: 1
steps:
  shallow:
    prune:
      model: &base HuggingFaceTB/SmolLM2-135M-Instruct
      drop_layers: 20-25
      output: out/shallow

  healed:
    train:
      model: shallow
      data: [tickets.jsonl, orders.jsonl]
      objective: distill
      teacher: *base
      output: out/healed

  check:
    eval:
      models: [shallow, healed]
      reference: *base
      data: [tickets-test.jsonl, orders-test.jsonl]
