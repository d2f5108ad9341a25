# Teach a small model to call two tools, and write a GGUF file for llama-server and Ollama.
# The data is model-written: see make_data.py.
version: 1
steps:
  # SmolLM2's own template has no place for tools, so it learns one that has.
  caller:
    train:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      data: tools.jsonl
      chat_template: chatml
      lr: 1e-3
      epochs: 2
      output: out/caller

  gguf:
    quantize: {model: caller, type: q8_0, modelfile: true, output: out/tools.gguf}

  check:
    eval: {models: gguf, data: tools-test.jsonl, show: 2}
