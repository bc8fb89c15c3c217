# Every step of study/paper, with its model and settings, for two arms on a few GB of data. Its scores mean nothing.
#   data_prep/download.sh rehearsal /data && data_prep/rehearsal.sh /data
keep: exports

base:
  model: {vision: Qwen/Qwen3-VL-4B-Instruct, llm: Qwen/Qwen3-4B-Instruct-2507}
  stages:
    # LLaVA-558K's pictures are one file of 27 GB, so both stages take the same rows. Each saves once on its way.
    stage1: {data: data/rehearsal, steps: 10, save_every: 6}
    stage2: {data: data/rehearsal, steps: 10, save_every: 6}
  eval: {tasks: "mmstar,chartqa", limit: 20}

arms:
  mlp-2x2: {model: {merger: mlp, size: 2}}
  ttr_conv-3x3: {model: {merger: ttr_conv, size: 3}}
