# One elastic model against a model for each size. About 90 minutes on one core. See docs/results.md.
# `sheets` needs Fashion-MNIST: apt-get install dataset-fashion-mnist.
synthetic: {rows: {numbers: 1200, tables: 1200, bars: 1200, sheets: 1200}, held_out: 100}
cache_gb: 3
keep: exports

base:
  model:
    vision: google/siglip2-base-patch16-224
    llm: random-qwen3-vl
    merger: ttr_conv
    deepstack: false
    min_pixels: 4096
    projector_width: 3072 # 4d
    projector_init: fan_in
  stages:
    stage2: {caps: model, batch_size: 16, steps: 900, lr: 1.0e-3, min_lr: 5.0e-5, part_lr: {llm: 2.0e-3}, dtype: float32}
  eval: {max_new_tokens: 30, batch_size: 50}
  seeds: [0, 1, 2]

arms:
  ttr_conv-2x2: {model: {size: 2}}
  ttr_conv-3x3: {model: {size: 3}}
  ttr_conv-4x4: {model: {size: 4}}
  elastic: {model: {sizes: [2, 3, 4]}}
  elastic-long: {model: {sizes: [2, 3, 4]}, stages: {stage2: {steps: 2700}}, seeds: [0]} # the other three together
