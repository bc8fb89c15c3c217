# What --dry-run assumes of data that is not there yet. The counts of the public sets are their makers'. The sizes of
# pictures, the lengths of texts and the gigabytes that are marked are our guesses, and are measured on no data.
# A kind of row has `rounds` of a `question` and an `answer`, in tokens, about `media`: WxH, or WxHxSECONDS for a video.
data/stage1:
  title: LLaVA-558K
  download_gb: 27
  kinds:
    - {rows: 558128, media: [448x336], question: 12, answer: 13}
data/stage2:
  title: LLaVA-NeXT, M4-Instruct and LLaVA-Video
  download_gb: 1500 # 1,200 of video; a guess of 100 and 200 for the others
  unpacked_gb: 1200
  kinds:
    - &photos {rows: 620000, media: [640x480], rounds: 4, question: 20, answer: 50}
    - &documents {rows: 160000, media: [1400x1100], rounds: 2, question: 25, answer: 40}
    - {rows: 200000, media: [640x480, 640x480, 640x480, 640x480], question: 60, answer: 30}
    - {rows: 200000, media: [640x360x20], rounds: 3, question: 30, answer: 60}
    - {rows: 200000, media: [1280x720x90], rounds: 3, question: 30, answer: 60}
data/rehearsal:
  title: a part of each of stage 2's sources
  download_gb: 4 # a guess: a shard, 1 GB of M4-Instruct's rows, and 1 GB each of its zips and of video
  unpacked_gb: 1
  kinds:
    - {<<: *photos, rows: 780}
    - {rows: 200, media: [640x480, 640x480, 640x480, 640x480], question: 60, answer: 30}
    - {rows: 400, media: [640x360x20], rounds: 3, question: 30, answer: 60}
data/weekend:
  title: two fifths of LLaVA-NeXT
  download_gb: 40 # a guess
  kinds:
    - {<<: *photos, rows: 248000}
    - {<<: *documents, rows: 64000}
data/retrofit:
  title: pictures of your own
  kinds:
    - {rows: 20000, media: [1024x768], question: 15, answer: 100}
data/bands:
  title: bands of receipts
  kinds:
    - {rows: 900, media: [640x240], question: 8, answer: 50}
synthetic: # a study states the number of rows
  title: synthetic sets
  kinds:
    - {rows: 1, media: [192x144], rounds: 3, question: 8, answer: 4}
