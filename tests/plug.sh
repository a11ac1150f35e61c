#!/bin/sh
# Runs the C ABI, the interposer and some examples on the stand-in libcuda. Needs Linux, cc and c++, and no GPU.
set -eu
cd "$(dirname "$0")/.."
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

cargo build --workspace --features cli
ln -s "$target/debug/libstand_in.so" "$scratch/libcuda.so"
ln -s "$target/debug/libstand_in.so" "$scratch/libcuda.so.1"

# Runs a program with the settings in $1. Only it has the stand-in on its library path.
run() {
    settings=$1
    shift
    CUSLAB=$settings LD_LIBRARY_PATH="$scratch:$target/release" "$@"
}

cargo rustc --release --lib --no-default-features --features capi --crate-type cdylib
# The C blocks of the manual.
awk '/^```/ { is_c = $0 == "```c"; next } is_c' README.md docs/*.md > "$scratch/manual.c"
for compiler in "cc -std=c99" "c++ -x c++"; do
    $compiler -Wall -Wextra -Werror -pedantic -I include tests/c_abi.c -o "$scratch/c_abi" \
        -L "$target/release" -L "$scratch" -lcuslab -lcuda
    run limit=8MiB "$scratch/c_abi"
    $compiler -Wall -Wextra -Werror -pedantic -I include -fsyntax-only "$scratch/manual.c"
done
run strategy=buddy,limit=8MiB "$scratch/c_abi"
run colour=red "$scratch/c_abi" '"colour=red": unknown key'
run strategy=best-fit "$scratch/c_abi" 'not one of first-fit, buddy, caching'
run limit=8GB! "$scratch/c_abi" '"limit=8GB!"'
run reserve=2GiB,limit=1GiB "$scratch/c_abi" 'above the limit'

cargo build --example prometheus --example server --example sleep --example overflow
run "" "$target/debug/examples/server" 200
run "" "$target/debug/examples/sleep" 64
run "" "$target/debug/examples/overflow" 64
run "" "$target/debug/examples/prometheus" > "$scratch/metrics"
grep -Fx 'cuslab_label_live_bytes{label="KV cache"} 31457280' "$scratch/metrics"
grep -x 'cuslab_failed_allocations_total 1\(.0\)*' "$scratch/metrics"

# The same versions as the other tests use.
cp Cargo.lock tests/interposed/
for features in "" linking; do
    LIBRARY_PATH=$scratch cargo build --manifest-path tests/interposed/Cargo.toml --features "$features" \
        --target-dir "$target/interposed"
    run limit=64MiB "$target/interposed/debug/interposed"
    # Under `cuslab run` the program's own copy of cuslab serves it, so there is one pool for each device.
    run limit=64MiB,reserve=2MiB "$target/debug/cuslab" run --summary --library "$target/debug/libcuslab_preload.so" \
        "$target/interposed/debug/interposed" 2> "$scratch/errors"
    test "$(grep -c 'peak held' "$scratch/errors")" = 2
done
