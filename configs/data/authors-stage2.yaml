# The authors' own list for stage 2, from the data set sihany/ttr_vl_data_jsonl. The path starts at --root.
# We have not opened it: if this pattern misses, give the file to `data prepare` by name.
# Pass the folder that its media paths start from as --media-root.
sources:
  - name: authors' stage 2
    path: ttr_vl_data_jsonl/**/*780[kK]*.jsonl
