# The paper's six mergers, but not its resolution: all see the same pixels, under the model's own caps. It costs less.
base:
  model: {vision: Qwen/Qwen3-VL-4B-Instruct, llm: Qwen/Qwen3-4B-Instruct-2507}
  stages:
    stage1: {data: data/stage1, caps: model}
    stage2: {data: data/stage2, caps: model}
  eval: {tasks: paper}

arms:
  mlp-2x2: {model: {merger: mlp, size: 2}}
  ttr-2x2: {model: {merger: ttr, size: 2}}
  ttr_conv-2x2: {model: {merger: ttr_conv, size: 2}}
  mlp-3x3: {model: {merger: mlp, size: 3}}
  ttr-3x3: {model: {merger: ttr, size: 3}}
  ttr_conv-3x3: {model: {merger: ttr_conv, size: 3}}
