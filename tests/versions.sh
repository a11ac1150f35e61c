#!/bin/sh
# Checks the versions that the README promises: the oldest Rust, Windows, and the oldest cudarc. It needs micromamba.
set -eu
cd "$(dirname "$0")/.."
root=$PWD
rust=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
cudarc=$(sed -n 's/^cudarc = { version = "\([0-9.]*\)", optional.*/\1/p' Cargo.toml)
windows=x86_64-pc-windows-msvc

toolchain=$root/target/rust-$rust
test -d "$toolchain" ||
    micromamba create --quiet --yes --prefix "$toolchain" --channel conda-forge "rust=$rust" "rust-std-$windows=$rust"
oldest() {
    RUSTFLAGS="-D warnings" RUSTC=$toolchain/bin/rustc "$toolchain/bin/cargo" "$@" --quiet --locked --target-dir target/oldest
}
oldest build --all-features --package cuslab --package cuslab-preload
oldest check --no-default-features
oldest check --target $windows --all-features
oldest check --target $windows --no-default-features --features capi

# A copy, because this changes the lock file.
copy=$root/target/cudarc-$cudarc
mkdir -p "$copy"
git ls-files -z --cached --others --exclude-standard | tar --null --files-from - --ignore-failed-read -c | tar -x -C "$copy"
cd "$copy"
cargo update --quiet cudarc --precise "$cudarc"
# The tests that are left out borrow a stream, which that cudarc cannot do, or need the pool to see a failure of its guards.
cargo test --quiet --test driver -- --skip interposed:: --skip a_borrowed_stream \
    --skip whose_event_was_not_recorded --skip faults::stand_in::any_call_may_fail
