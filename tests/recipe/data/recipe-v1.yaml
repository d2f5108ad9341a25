version: 1
steps:
  half: {convert: {model: model.safetensors, dtype: float16, output: half.safetensors}}
