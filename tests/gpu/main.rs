//! Tests that need a real GPU. Run them from the repository's root:
//!
//! ```text
//! cargo test --release --test gpu -- --ignored --nocapture
//! ```
//!
//! They load NVRTC, cuBLASLt and cuRAND, and run `nvcc` and `compute-sanitizer`. `CUSLAB_STRESS` sets
//! the number of allocations in each stress test.

mod capture;
mod children;
mod dependent;
mod graphs;
mod libraries;
mod model;
mod overruns;
mod pages;
mod rig;
mod streams;
mod stress;
