#!/usr/bin/env bash
# make_bundle.sh BUILD_FOLDER: packs what a GPU machine needs into BUILD_FOLDER/mbridge-gpu.tar.gz.
set -euo pipefail

build=$(readlink -f "$1")
tests=$(dirname "$(dirname "$(readlink -f "$0")")")
bundle=$build/mbridge-gpu

rm -rf "$bundle"
mkdir -p "$bundle"/{bin,libexec,lib/system,python}
programs=("$build/bin/mbridge" "$build/test-bin/device_test")
[[ ! -e $build/test-bin/nccl_test ]] || programs+=("$build/test-bin/nccl_test")
cp "${programs[@]}" "$bundle/libexec/"
cp -r "$build/lib/mbridge" "$bundle/lib/"
cp "$tests/gpu/run.sh" "$bundle/"
cp "$tests"/gpu/{benchmark,check_training,shapes}.py "$tests"/backends/torch_{case,microscaling,ops}.py \
  "$tests"/support/{hf_files,models,training}.py "$bundle/python/"
cp "$tests"/bench/{measure,training_speed,training_peer,training_shapes}.py "$bundle/python/"
mapfile -t binaries < <(find "$bundle/libexec" "$bundle/lib/mbridge" -type f -executable)
strip --strip-unneeded "${binaries[@]}"

# Every library that these load travels too, except NVIDIA's and the C and C++ runtimes, which must match the driver.
ldd "${binaries[@]}" | awk '$2 == "=>" && $3 ~ /^\// { print $3 }' | sort -u |
  grep -Ev '/lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+|cuda|cudnn.*|cublas.*|nvrtc.*|nccl)\.so' |
  xargs --no-run-if-empty cp --dereference --target-directory "$bundle/lib/system"

cat >"$bundle/bin/mbridge" <<'END'
#!/bin/sh
bundle=$(dirname "$(readlink -f "$0")")/..
LD_LIBRARY_PATH=$bundle/lib/system${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} \
  exec "$bundle/libexec/$(basename "$(readlink -f "$0")")" "$@"
END
for program in "${programs[@]:1}"; do cp "$bundle/bin/mbridge" "$bundle/bin/$(basename "$program")"; done
chmod +x "$bundle"/bin/*

tar -C "$build" -czf "$bundle.tar.gz" mbridge-gpu
du -h "$bundle.tar.gz"
