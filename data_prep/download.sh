#!/usr/bin/env bash
# Usage: data_prep/download.sh (stage1 | stage2 | rehearsal | weekend | lists) ROOT
# Fetches the paper's data into ROOT. It can be run again after a break. docs/data.md gives the disk needs.
set -euo pipefail
shopt -s nullglob
PATH=$(dirname "$0")/../.venv/bin:$PATH
root=${2:?give stage1, stage2, rehearsal, weekend or lists, and a folder}

fetch() { hf download --repo-type dataset --local-dir "$root/${1#*/}" "$@"; }
smallest() { python "$(dirname "$0")/smallest.py" "$@" "${REHEARSAL_GB:-1}"; }
unpack_videos() {
  for archive in "$root"/LLaVA-Video-178K/*/*.tar.gz; do
    [[ -e $archive.unpacked ]] && continue
    tar -xf "$archive" -C "$(dirname "$archive")"
    touch "$archive.unpacked"
  done
}

case $1 in
stage1) fetch liuhaotian/LLaVA-Pretrain ;;
weekend)
  fetch liuhaotian/LLaVA-Pretrain --include blip_laion_cc_sbu_558k.json --include images.zip
  fetch lmms-lab/LLaVA-NeXT-Data --include 'data/*[0257]-of-*.parquet'
  ;;
lists) fetch sihany/ttr_vl_data_jsonl ;;
stage2)
  fetch lmms-lab/LLaVA-NeXT-Data --include 'data/*'
  fetch lmms-lab/M4-Instruct-Data
  fetch lmms-lab/LLaVA-Video-178K --exclude 'llava_hound/*' # it has rows, and no videos
  # Plain zips and parquet are read in place. A split zip has to be joined, and a tar.gz unpacked.
  for first in "$root"/M4-Instruct-Data/*.z01; do
    joined=${first%.z01}-joined.zip
    [[ -e $joined ]] || { zip -s 0 "${first%.z01}.zip" --out "$root/joining.zip" && mv "$root/joining.zip" "$joined"; }
  done
  unpack_videos
  ;;
rehearsal) # one shard, and about 1 GB each of the smallest zips and video archives, with their rows
  fetch lmms-lab/LLaVA-NeXT-Data --include 'data/*-00000-of-*'
  zips=$(smallest lmms-lab/M4-Instruct-Data '*.zip')
  videos=$(smallest lmms-lab/LLaVA-Video-178K '[0-9]*/*.tar.gz')
  fetch lmms-lab/M4-Instruct-Data m4_instruct_annotations.json
  while read -r name; do fetch lmms-lab/M4-Instruct-Data "$name"; done <<<"$zips"
  while read -r name; do
    fetch lmms-lab/LLaVA-Video-178K --include "$name" --include "${name%/*}/*_processed.json"
  done <<<"$videos"
  unpack_videos
  ;;
*) echo "Give stage1, stage2, rehearsal, weekend or lists, not $1." >&2 && exit 1 ;;
esac
