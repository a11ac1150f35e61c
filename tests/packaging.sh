#!/bin/sh
# Builds a crate outside the checkout against the package and against the last commit's git URL,
# for several of cudarc's CUDA versions and link modes. It runs the programs of tests/dependents on the stand-in
# with the oldest cudarc, the newest and none, and installs the command. Then it installs the
# Python package in both ways, and runs a program under it on the stand-in libcuda.
set -eu
cd "$(dirname "$0")/.."
root=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

cargo package --quiet --allow-dirty --no-verify --package cuslab --target-dir "$scratch"
tar -xf "$scratch"/package/cuslab-*.crate -C "$scratch"
package=$(echo "$scratch"/cuslab-*)
cargo build --quiet --package libcuda-stand-in --target-dir target
ln -s "$root/target/debug/libstand_in.so" "$scratch/libcuda.so"
ln -s "$root/target/debug/libstand_in.so" "$scratch/libcuda.so.1"
export CARGO_TARGET_DIR="$root/target/packaging"

# A repository of one commit, since cargo cannot fetch from a shallow checkout.
git init --quiet "$scratch/repo"
git archive HEAD | tar -x -C "$scratch/repo"
git -C "$scratch/repo" add --all
git -C "$scratch/repo" -c user.name=cuslab -c user.email=cuslab@localhost commit --quiet --message cuslab

mkdir -p "$scratch/user/src"
cat > "$scratch/user/src/main.rs" <<'RUST'
fn main() -> Result<(), cudarc::driver::DriverError> {
    let pool = cuslab::Pool::open(0)?;
    let stream: std::sync::Arc<cudarc::driver::CudaStream> = pool.context().default_stream();
    stream.clone_dtoh(&pool.on(&stream).alloc_zeros::<f32>(4)?).map(drop)
}
RUST
for features in '"cuda-12040", "dynamic-loading"' '"cuda-13000", "dynamic-loading"' '"cuda-13000", "dynamic-linking"'; do
    for source in "path = \"$package\"" "git = \"file://$scratch/repo\""; do
        echo "cuslab with $source, and cudarc with $features"
        cat > "$scratch/user/Cargo.toml" <<TOML
[package]
name = "user"
edition = "2024"

[dependencies]
cuslab = { $source }
cudarc = { version = "0.19", default-features = false, features = ["std", "driver", $features] }
TOML
        LIBRARY_PATH=$scratch cargo build --quiet --manifest-path "$scratch/user/Cargo.toml"
    done
done

# Builds and runs one of tests/dependents, with these options for cuslab and this line after it.
depend() {
    echo "$1 on cuslab { $2 } $3"
    cp "tests/dependents/$1.rs" "$scratch/user/src/main.rs"
    rm -f "$scratch/user/Cargo.lock"
    printf '[package]\nname = "user"\nedition = "2024"\n[dependencies]\ncuslab = { path = "%s", %s }\n%s\n' \
        "$package" "$2" "$3" > "$scratch/user/Cargo.toml"
    LIBRARY_PATH=$scratch cargo build --quiet --manifest-path "$scratch/user/Cargo.toml"
    LD_LIBRARY_PATH=$scratch "$CARGO_TARGET_DIR/debug/user"
}
depend with_cudarc "default-features = true" 'cudarc = { version = "=0.19.8", default-features = false }'
depend with_cudarc "default-features = true" 'cudarc = { version = "0.19", default-features = false }'
depend without_cudarc "default-features = true" ""
depend without_cudarc "default-features = false" ""
trees=$(cargo tree --manifest-path "$scratch/user/Cargo.toml" && cargo tree --package cuslab-preload --edges normal)
if echo "$trees" | grep cudarc; then exit 1; fi

# crates.io and docs.rs could follow no link to a file.
if grep -E '\]\([^h#]' "$package/src/README.md"; then exit 1; fi

cargo install --quiet --debug --git "file://$scratch/repo" cuslab --features cli --root "$scratch"
"$scratch/bin/cuslab" replay traces/cupy-analytics.csv.gz --simulate --passes 1

cc tests/takeover/ways_in.c -o "$scratch/program" -L "$scratch" -lcuda -ldl
cd "$scratch"
python3 -m venv venv
venv/bin/pip install --quiet build
export CARGO_PROFILE_RELEASE_OPT_LEVEL=0
# This builds the wheel from the source distribution.
venv/bin/python -m build --outdir dist repo > build.log 2>&1 || { cat build.log; exit 1; }
for source in dist/cuslab-*.whl "git+file://$scratch/repo"; do
    echo "the Python package from $source"
    venv/bin/pip install --quiet --force-reinstall "$source"
    LD_LIBRARY_PATH=$scratch venv/bin/cuslab run --summary --report page.html -- ./program 2> errors
    grep '11 allocations' errors
    test -s page.html
    rm page.html
    # `Library` loads the package's own library, or the one that the command has preloaded.
    for prefix in "" "venv/bin/cuslab run --"; do
        LD_LIBRARY_PATH=$scratch $prefix venv/bin/python "$root/tests/takeover/library.py"
    done
done
