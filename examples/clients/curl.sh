#!/usr/bin/env bash
# Usage: curl.sh JOB.json WEIGHTS.safetensors. Trains a job over REST. Needs jq, and $TRAIND_TOKEN.
set -euo pipefail
jobs=${TRAIND_URL:-http://127.0.0.1:7071}/v1/jobs
# Other users can read a command's arguments, so the token goes in as a file.
call() { curl --silent --show-error --fail-with-body --header @<(echo "Authorization: Bearer $TRAIND_TOKEN") "$@"; }

reply=$(call "$jobs" --data-binary @"$1") || { echo "$reply" >&2 && exit 2; }
id=$(jq -r .id <<<"$reply")
call "$jobs/$id:watch" | tail -n 1 | jq -e 'select(.state == "JOB_STATE_SUCCEEDED") | {id, step, loss}'
call "$jobs/$id/weights" --output "$2"
