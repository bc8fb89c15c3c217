# MLP 2×2, MLP 3×3 and TTR+conv 3×3 at 2B, on pictures only. `vlm-merger study study/weekend --dry-run` gives the cost.
#   data_prep/download.sh weekend /data && data_prep/weekend.sh /data
keep: exports
baseline: mlp-2x2

base:
  model: {vision: Qwen/Qwen3-VL-2B-Instruct, llm: Qwen/Qwen3-1.7B}
  stages:
    stage1: {data: data/stage1, caps: model}
    stage2: {data: data/weekend, caps: model, keep: 1}
  eval: {tasks: paper}
  seeds: [0, 1, 2]

arms:
  mlp-2x2: {model: {merger: mlp, size: 2}}
  mlp-3x3: {model: {merger: mlp, size: 3}}
  ttr_conv-3x3: {model: {merger: ttr_conv, size: 3}}
