#!/usr/bin/env bash
# The whole story on this machine's CPU, from a fresh clone. After the demo, a transformer trains
# on 2 processes, its mixture is edited while it runs, it is killed, a shard arrives and another
# is lost, the mixture is edited again, and it resumes on 3. Its sources are Megatron, OLMo and
# ArrayRecord files. An audit then checks every token that the model was given against the text
# that those files were made from.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/env.sh"
root="$PWD" config="$PWD/configs/tpu_job.yml" work="$(mktemp -d)" job=""
export GRAINMIX_CACHE="$work/cache" JAX_PLATFORMS=cpu

heading() { printf '\n== %s\n' "$*"; }
fail() { echo "FAILED: $*" >&2; exit 1; }

# Each job is a process group of its own, so that one signal reaches all of its processes.
start_job() {
  set -m
  python "$root/scripts/train.py" "$config" checkpoint_period=10 "$@" </dev/null 2>&1 &
  job=$!
  set +m
}

kill_job() {
  [ -n "$job" ] || return 0
  { kill -9 -- "-$job"; wait "$job"; } 2>/dev/null || true
  job=""
}

# Waits for the job to get somewhere, however slow the machine is.
wait_until() {
  local deadline=$((SECONDS + 600))
  until "$@"; do
    kill -0 "$job" 2>/dev/null || fail "training ended before: $*"
    [ "$SECONDS" -lt "$deadline" ] || fail "ten minutes passed before: $*"
    sleep 0.1
  done
}

# The keys of each source, all but its weight.
prose='"path": "megatron"' code='"path": "data/code"' tests='"path": "olmo/*.npy"'

# Sets the mixture from names and weights, writing in place as an editor may.
edit_mixture() {
  local pair name entries=""
  for pair in "$@"; do
    name="${pair%=*}"
    entries+="${entries:+,}"$'\n'"  \"$name\": {${!name}, \"weight\": ${pair#*=}}"
  done
  printf '{%s\n}\n' "$entries" | tee grain_mixture.json
}

last_saved() { ls runs/example/checkpoints 2>/dev/null | grep -Ex '[0-9]+' | sort -n | tail -1; }
steps_done() { cat first/process-0.jsonl 2>/dev/null | wc -l; }
has_saved() { [ "$(last_saved)" -ge "$1" ] 2>/dev/null; }
has_done() { [ "$(steps_done)" -ge "$1" ]; }
has_read() { grep -q "\[\"$1\"" first/process-0.jsonl; }

trap 'kill_job; rm -rf "$work"' EXIT
trap 'exit 130' INT TERM
cd "$work"

heading "The demo"
grainmix demo --dir "$work" --mixture "$root/configs/grain_mixture.json"

heading "Prose as Megatron files, tests as OLMo files, and code as ArrayRecord"
python "$root/scripts/store_as_tokens.py" megatron megatron data/prose/*.array_record
python "$root/scripts/store_as_tokens.py" olmo olmo data/tests/*.array_record
edit_mixture prose=0.7 code=0.3

heading "Training on 2 processes"
start_job steps=1000000 eval_interval=-1 --processes 2 --trace first
wait_until has_done 15

heading "An edit while it runs: code out, tests in"
edit_mixture prose=0.6 tests=0.4
wait_until has_read tests
wait_until has_saved $(($(steps_done) + 10))
wait_until has_done $(($(last_saved) + 3))

heading "kill -9"
kill_job
saved="$(last_saved)"
echo "Killed after $(($(steps_done))) steps. The last checkpoint is of step $saved."

heading "A shard of prose arrives, and another is lost"
cp data/tests/part-0.array_record data/prose/part-2.array_record
python "$root/scripts/store_as_tokens.py" megatron megatron data/prose/part-2.array_record
rm megatron/part-0.*
if grainmix diff runs/example/checkpoints grain_mixture.json; then fail "no refusal"; fi
prose+=', "new_files": "adopt", "exclude": {"files": ["part-0.bin"]}'

heading "A further edit, and a resume on 3 processes with 3 lanes and a larger batch"
edit_mixture prose=0.2 code=0.5 tests=0.3
last=$((saved + 30 > 100 ? saved + 30 : 100))
start_job "steps=$last" "eval_interval=$last" lanes=3 --processes 3 --trace second
wait "$job" || fail "the resumed run did not finish"
job=""
head -1 second/process-0.jsonl | grep -q "^{\"step\": $saved," || fail "no resume at step $saved"

heading "The audit"
python "$root/scripts/audit.py" "$config" "runs/example/checkpoints/$last/data" first second \
  --edits 2 --originals data
echo "PASSED"
