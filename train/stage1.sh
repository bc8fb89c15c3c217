#!/usr/bin/env bash
# The paper's stage 1. Takes key=value overrides; launch.sh describes the variables for GPUs and nodes.
exec "$(dirname "$0")/launch.sh" stage1 "$@"
