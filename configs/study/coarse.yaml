# Can 4×4 blocks match MLP 2×2, from a quarter of its tokens? About 2 hours on one core. See docs/results.md.
# `sheets` needs Fashion-MNIST: apt-get install dataset-fashion-mnist.
synthetic: {rows: {numbers: 1200, tables: 1200, bars: 1200, sheets: 1200}, held_out: 100}
cache_gb: 2
keep: exports

base:
  model:
    vision: google/siglip2-base-patch16-224
    llm: random-qwen3-vl # trained from nothing, which makes a sample several times cheaper than in study/cpu
    deepstack: false
    size: 4
    min_pixels: 24576 # both caps make every picture 192×128, which is whole blocks at 2×2 and 4×4
    max_pixels: 24576
    projector_width: 3072 # 4d
    projector_init: fan_in
  stages:
    stage2: {caps: model, batch_size: 16, steps: 900, lr: 1.0e-3, min_lr: 5.0e-5, part_lr: {llm: 2.0e-3}, dtype: float32}
  search: {lr: [3.0e-4, 1.0e-3, 3.0e-3]}
  eval: {max_new_tokens: 30, batch_size: 50}
  seeds: [1, 2, 3] # ttr_multi was chosen with seed 0

arms:
  mlp-2x2: {model: {merger: mlp, size: 2}}
  mlp-4x4: {model: {merger: mlp, projector_width: 768}} # about the parameters of mlp-2x2 and ttr_multi
  ttr_multi-4x4: {model: {merger: ttr_multi}}
  ttr_conv-4x4: {model: {merger: ttr_conv}}
  ttr_conv-4x4-paper: {model: {merger: ttr_conv, projector_width: null, projector_init: null}}
