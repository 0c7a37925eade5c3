#!/usr/bin/env bash
# Converts a model to Megatron and back, and checks that nothing changed. Run it with `make demo [MODEL=...]`.
set -euo pipefail
model=${1:-HuggingFaceTB/SmolLM2-135M-Instruct}
mbridge=build/bin/mbridge

show() {
  printf '\n$ mbridge%s\n' "$(printf ' %q' "$@")"
  "$mbridge" "$@"
}

if ! problem=$("$mbridge" inspect -- "$model" 2>&1); then
  echo "$problem" >&2
  # A model that the user chose is replaced only if the network is at fault.
  [[ -z ${1:-} || $problem =~ "Check the network"|OFFLINE ]] || exit 1
  model=tests/golden/llama_tied/hf
  echo "There is no network to fetch it from, so the demo uses a small model from the tests: $model" >&2
fi

show import --hf-model "$model" --megatron-path build/demo/megatron --overwrite
show inspect build/demo/megatron
show export --megatron-path build/demo/megatron --hf-path build/demo/hf --overwrite
show verify --hf-model "$model" --megatron-path build/demo/hf
