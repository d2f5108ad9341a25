merge_method: dare
base_model: base
afinar:
  version: 1
  seed: 4
  on_mismatch: keep-base
  only: [layers]
  exclude: [mlp]
  quantize: int8
models:
- model: tune1
  parameters:
    weight:
    - filter: model.layers.
      value: [1.0, 1.0]
    - {value: 1.0}
    density: 0.5
parameters: {normalize: true, lambda: 1.0}
