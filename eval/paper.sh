#!/usr/bin/env bash
# Usage: eval/paper.sh MODEL OUT.json [options of `vlm-merger eval`]
# The paper's ten benchmarks, beside its own figures. Needs the `eval` extra.
set -euo pipefail
PATH=$(dirname "$0")/../.venv/bin:$PATH
exec vlm-merger eval "${1:?give a model}" --tasks paper --out "${2:?give a JSON file to write}" "${@:3}"
