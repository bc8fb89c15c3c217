# The paper's first stage. Paths start at --root; data_prep/download.sh lays the files out so.
sources:
  - name: LLaVA-558K
    path: LLaVA-Pretrain/blip_laion_cc_sbu_558k.json
    media_root: LLaVA-Pretrain  # images.zip, or its unpacked folders
