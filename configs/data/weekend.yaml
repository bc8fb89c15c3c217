# The second stage of study/weekend: 100 of LLaVA-NeXT's 250 shards, from all over the set. Paths start at --root.
sources:
  - name: LLaVA-NeXT
    path: LLaVA-NeXT-Data/data/*[0257]-of-*.parquet
