# The paper's second stage: 780K image, 200K multi-image and 400K video rows. Paths start at --root.
# The counts come from the name of the authors' file; that the first and last are these two sets is inferred.
# The rows are our own seeded draw. authors-stage2.yaml takes theirs.
sources:
  - name: LLaVA-NeXT
    path: LLaVA-NeXT-Data/data
  - name: M4-Instruct
    path: M4-Instruct-Data/m4_instruct_annotations.json
    count: 200000
  - name: LLaVA-Video
    # Each file's folder is its media root. The digit leaves out llava_hound, whose videos are not in this set.
    path: LLaVA-Video-178K/[0-9]*/*_processed.json
    count: 400000
