# Offline, on a tiny random model, to try the tools. Its scores say nothing about the mergers.
synthetic: {rows: {words: 600, charts: 300}, held_out: 45}
cache_gb: 0.2

base:
  model: {vision: random-qwen3-vl, projector_width: 256, projector_init: fan_in}
  stages:
    stage2: {batch_size: 8, lr: 1.5e-3, dtype: float32}
  eval: {max_new_tokens: 4, batch_size: 45}

arms:
  mlp-2x2: {model: {merger: mlp, size: 2}, seeds: [0, 1]}
  mlp-2x2-shrunk: {model: {merger: mlp, size: 2, shrink: 1.5}}
  ttr_conv-3x3: {model: {merger: ttr_conv, size: 3}, seeds: [0, 1]}
  mean-3x3: {model: {merger: mean, size: 3}}
