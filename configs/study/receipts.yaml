# SmolVLM-256M at 36, 25 and 16 of its 64 tokens a tile, on bands of real receipts.
# See docs/results.md.
#   python data_prep/sroie.py ROOT --receipts 200 --no-fields --out data/bands
metric: word_f1
baseline: smaller
cache_gb: 20
sweep: false # the baseline is smaller pictures, and trained for them

base:
  model: {vision: HuggingFaceTB/SmolVLM-256M-Instruct, inherit: true, size: 5, max_pixels: 262144}
  stages:
    # On a CPU, eager attention is the faster one for samples this short.
    stage1: {data: data/bands, batch_size: 4, validate_every: 56, attention: eager}
  search: {lr: [3.0e-4, 1.0e-3, 3.0e-3], steps: 40}
  eval: {batch_size: 48}

arms:
  drop: {model: {merger: drop}}
  smaller: {model: {merger: mlp, size: 4, shrink: 1.25}}
  mlp: {model: {merger: mlp}}
  stock: {model: {merger: mlp, size: 4}}
  ttr_conv: {model: {merger: ttr_conv}}
  mean: {model: {merger: mean}}

  # With LoRA on the LM. All take the rate that their namesakes above chose, and one rate for the adapters.
  mlp-lora: &lora
    model: {merger: mlp}
    stages:
      stage1: {train: [mergers, llm], lora: {rank: 32, alpha: 64}, lr: 3.0e-3, part_lr: {llm: 5.0e-4}}
    search: null
  stock-lora: {<<: *lora, model: {merger: mlp, size: 4}}
  smaller-lora: {<<: *lora, model: {merger: mlp, size: 4, shrink: 1.25}}

  # Fewer tokens still. Each takes the rate that its namesake above chose.
  mlp-25: &fewer
    model: {merger: mlp, size: 6}
    stages:
      stage1: {lr: 3.0e-3, min_lr: 3.0e-5}
    search: null
    seeds: [0, 1, 2]
  smaller-25: {<<: *fewer, model: {merger: mlp, size: 4, shrink: 1.5}}
  mlp-16: {<<: *fewer, model: {merger: mlp, size: 8}, seeds: [0]}
  smaller-16: {<<: *fewer, model: {merger: mlp, size: 4, shrink: 2}, seeds: [0]}
