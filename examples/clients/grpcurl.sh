#!/usr/bin/env bash
# Usage: grpcurl.sh JOB.json. Trains a job over gRPC, with no .proto file at hand. Needs jq, and $TRAIND_TOKEN.
set -euo pipefail
call() {
  # shellcheck disable=SC2016 # grpcurl fills the token in, so that it is in no command's arguments.
  grpcurl -plaintext -expand-headers -H 'authorization: Bearer ${TRAIND_TOKEN}' -d @ \
    "${TRAIND_ADDRESS:-127.0.0.1:7070}" "traind.v1.JobService/$1"
}

job=$(jq '{spec: .}' "$1" | call SubmitJob | jq '{id}')
call WatchJob <<<"$job" | jq -se 'last | select(.state == "JOB_STATE_SUCCEEDED") | {id, step, loss}'
