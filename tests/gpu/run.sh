#!/usr/bin/env bash
# Runs the bundle's checks on this machine's GPU. It goes on past failures, and writes one report.
set -uo pipefail

usage() {
  cat <<'END'
Usage: run.sh [--report FILE] [STAGE ...]     Default: all stages, into report.txt
  selftest    every op against its reference
  device      streams, running out of memory, and that ops neither wait nor allocate, and repeat exactly
  experts     the expert products again, by the Ampere kernel and by a loop over cuBLASLt
  memcheck    selftest under compute-sanitizer, for bad accesses
  racecheck   the same for races in shared memory, without cuDNN's cases
  nccl        NCCL's transport, with one rank
  training    a few steps of each family against PyTorch, in each precision and with adapters
  ranks       several ranks that share the GPU, against one
  benchmark   single ops of real models' shapes, checked against PyTorch and timed beside it
  qwen3_30b_a3b_4layer, nemotron3_nano_5layer, qwen3_0.6b, llama3_8b_lora, llama3_8b_lora_fp8
              whole training steps, timed beside transformers
END
}

bundle=$(dirname "$(readlink -f "$0")")
mbridge=$bundle/bin/mbridge
python=${PYTHON:-python3}
report=report.txt
stages=()
all=(selftest device experts memcheck racecheck nccl training ranks benchmark
  qwen3_30b_a3b_4layer nemotron3_nano_5layer qwen3_0.6b llama3_8b_lora llama3_8b_lora_fp8)
while (($#)); do
  case $1 in
    --report) report=${2:?--report needs a file} && shift ;;
    -h | --help) usage && exit 0 ;;
    *)
      [[ " ${all[*]} " == *" $1 "* ]] || { usage >&2 && exit 2; }
      stages+=("$1")
      ;;
  esac
  shift
done
((${#stages[@]})) || stages=("${all[@]}")

# NVIDIA's libraries may be installed only as Python packages, beside PyTorch.
libraries=$("$python" -c 'import glob, nvidia
print(":".join(path for root in nvidia.__path__ for path in glob.glob(root + "/*/lib")))' 2>/dev/null)
export LD_LIBRARY_PATH=${libraries:+$libraries:}${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/cuda/lib64

readonly skipped=77
limited() { timeout 590 "$@"; }

sanitize() {
  command -v compute-sanitizer >/dev/null || { echo "compute-sanitizer is not on the PATH" && return $skipped; }
  # The libraries probe the driver with calls that may fail. Ours are all checked.
  limited compute-sanitizer --tool "$1" --report-api-errors no --error-exitcode 1 --print-limit 10 \
    "$mbridge" selftest --device cuda "${@:2}" | grep -v '^ok'
}

run_stage() {
  local way status=0
  case $1 in
    selftest) limited "$mbridge" selftest --device cuda ;;
    device)
      nvidia-smi >/dev/null || return $skipped
      limited "$bundle/bin/device_test"
      ;;
    experts)
      for way in ampere loop; do
        MBRIDGE_CUDA_EXPERTS=$way limited "$mbridge" selftest --device cuda --only loads= || status=1
      done
      return $status
      ;;
    memcheck) sanitize memcheck ;;
    # It reports hazards inside cuDNN's backward kernel, and its own filter by kernel name crashes it.
    racecheck) sanitize racecheck --except 'attention bf16' ;;
    benchmark)
      "$python" -c 'import torch' || return $skipped
      PYTHONPATH=$bundle/python limited "$python" -u "$bundle/python/benchmark.py" "$mbridge"
      ;;
    nccl)
      [[ -e $bundle/bin/nccl_test ]] && nvidia-smi >/dev/null || return $skipped
      limited "$bundle/bin/nccl_test"
      ;;
    training | ranks)
      "$python" -c 'import torch, transformers' || return $skipped
      limited "$python" -u "$bundle/python/check_training.py" "$mbridge" "$1" --device "${DEVICE:-cuda}"
      ;;
    *)
      "$python" -c 'import torch, transformers' || return $skipped
      MBRIDGE=$mbridge limited "$python" -u "$bundle/python/training_speed.py" "$1"
      ;;
  esac
}

run_stages() {
  local stage started summary=() status=0
  nvidia-smi --query-gpu=name,driver_version,power.limit --format=csv
  for stage in "${stages[@]}"; do
    printf '\n== %s\n' "$stage"
    started=$SECONDS
    run_stage "$stage"
    case $? in
      0) summary+=("$stage: passed in $((SECONDS - started)) s") ;;
      "$skipped") summary+=("$stage: skipped") ;;
      *) summary+=("$stage: FAILED after $((SECONDS - started)) s") && status=1 ;;
    esac
  done
  printf '\n== summary\n'
  printf '%s\n' "${summary[@]}"
  return $status
}

run_stages 2>&1 | tee "$report"
