# A few rows of each source of instructions-1.4m, from whatever part of it is downloaded. Paths start at --root.
sources:
  - name: LLaVA-NeXT
    path: LLaVA-NeXT-Data/data
    count: 780
    exact: false
  - name: M4-Instruct
    path: M4-Instruct-Data/m4_instruct_annotations.json
    count: 200
    exact: false
  - name: LLaVA-Video
    path: LLaVA-Video-178K/[0-9]*/*_processed.json
    count: 400
    exact: false
