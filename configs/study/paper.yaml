# The six rows of the paper's table, at 4B and at the authors' resolution.
# Prepare data/stage1 and data/stage2 first, with the scripts in data_prep/.
paper: true

base:
  model: {vision: Qwen/Qwen3-VL-4B-Instruct, llm: Qwen/Qwen3-4B-Instruct-2507}
  stages:
    stage1: {data: data/stage1}
    stage2: {data: data/stage2}
  eval: {tasks: paper}

arms:
  mlp-2x2: {model: {merger: mlp, size: 2}}
  ttr-2x2: {model: {merger: ttr, size: 2}}
  ttr_conv-2x2: {model: {merger: ttr_conv, size: 2}}
  mlp-3x3: {model: {merger: mlp, size: 3}}
  ttr-3x3: {model: {merger: ttr, size: 3}}
  ttr_conv-3x3: {model: {merger: ttr_conv, size: 3}}
