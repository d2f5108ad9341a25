# Teach one small model two skills, merge them, and write a GGUF file for llama.cpp.
# The data is model-written: see make_data.py.
version: 1
steps:
  # Turn a sentence into JSON.
  orders:
    train:
      model: &base HuggingFaceTB/SmolLM2-135M-Instruct
      data: orders.jsonl
      lr: 5e-4
      output: out/orders

  # Answer a complaint in a fixed style.
  tickets:
    train: {model: *base, data: tickets.jsonl, lr: 5e-4, output: out/tickets}

  # With no output of its own, the merge is computed on its way into the next steps.
  merged:
    merge: {models: [orders, tickets], base: *base, method: ties, density: 0.7}

  gguf:
    quantize: {model: merged, type: q8_0, output: out/model.gguf}

  check:
    eval:
      models: [*base, orders, tickets, merged, gguf]
      data: [orders-test.jsonl, tickets-test.jsonl]
      show: 1
      ask: What is the capital of Italy?
      max_tokens: 24
