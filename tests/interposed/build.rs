//! Links the stand-in for its hooks, and the C code that finds the driver as the CUDA runtime does.

fn main() {
    println!("cargo::rerun-if-changed=../takeover/ways_in.c");
    cc::Build::new().file("../takeover/ways_in.c").define("AS_LIBRARY", None).compile("ways_in");
    println!("cargo::rustc-link-lib=cuda");
}
