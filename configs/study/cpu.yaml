# Pretrained small towers on dense pictures, cut down until 2 CPU cores can train all arms and seeds in hours.
# `sheets` needs Fashion-MNIST: apt-get install dataset-fashion-mnist.
synthetic: {rows: {numbers: 1200, tables: 1200, bars: 1200, sheets: 1200}, held_out: 100}
cache_gb: 2
keep: exports

base:
  model:
    vision: google/siglip2-base-patch16-224
    llm: HuggingFaceTB/SmolLM2-135M-Instruct
    llm_layers: 4
    deepstack: false
    min_pixels: 4096
    projector_width: 3072 # 4d, which is also the width of MLP 2×2
    projector_init: fan_in
  stages:
    # The LM has lost most of its layers, so it learns beside the merger from the first step.
    stage2: {caps: model, batch_size: 8, lr: 1.0e-3, min_lr: 5.0e-5, part_lr: {llm: 7.0e-4}, lora: {rank: 32, alpha: 64}}
  search: {lr: [3.0e-4, 1.0e-3, 3.0e-3, 1.0e-2]}
  eval: {max_new_tokens: 14, batch_size: 50}
  seeds: [0, 1, 2]

arms:
  mlp-2x2: {model: {merger: mlp, size: 2}}
  mlp-2x2-shrunk: {model: {merger: mlp, size: 2, shrink: 1.5}}
  ttr_conv-3x3: {model: {merger: ttr_conv, size: 3}}
  mean-3x3: {model: {merger: mean, size: 3}}
  ttr_conv-3x3-paper: {model: {merger: ttr_conv, size: 3, projector_width: null, projector_init: null}}
  mean-3x3-paper: {model: {merger: mean, size: 3, projector_width: null, projector_init: null}}
  mlp-3x3: {model: {merger: mlp, size: 3}, seeds: [0]}
  ttr_conv-2x2: {model: {merger: ttr_conv, size: 2}, seeds: [0]}
  mean-2x2: {model: {merger: mean, size: 2}, seeds: [0]}
