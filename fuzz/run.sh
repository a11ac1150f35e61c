#!/usr/bin/env bash
# Usage: fuzz/run.sh SECONDS. Runs each target for that long. It needs cargo-fuzz, and no nightly.
set -euo pipefail
cd "$(dirname "$0")"

# The trace reader starts from the beginnings of real files.
mkdir -p corpus/trace
for trace in ../traces/*; do
  head -c 3000 "$trace" > "corpus/trace/$(basename "$trace")"
  (gzip -cdf "$trace" || true) | head -c 3000 > "corpus/trace/$(basename "$trace").plain"
done
cp ../tests/inputs/*.{csv,html,json,pickle} corpus/trace
for target in placement pool trace; do
  cargo fuzz run -s none "$target" -- -max_total_time="$1" -max_len=3000 -len_control=0 \
    -verbosity=0 -print_funcs=0 -print_final_stats=1
done
