//! The choice of PyTorch's allocator for a run with an overflow.
//!
//! PyTorch's own cache never frees a segment that it can still use, so it would keep host pages for good.
//! Its expandable segments cannot overflow at all.

use std::env;
use std::process::Command;

/// Every version reads the first, and newer ones read both.
const VARIABLES: [&str; 2] = ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"];
const BACK_END: &str = "backend:cudaMallocAsync";

pub const NOTE: &str = "cuslab: PyTorch, if the program uses it, gets backend:cudaMallocAsync, because its \
    own cache would keep host pages. PYTORCH_CUDA_ALLOC_CONF=backend:native keeps that cache";

/// Adds the back end to the user's options, unless those choose one. Returns whether it has.
pub fn choose_stream_ordered(command: &mut Command) -> bool {
    let given =
        VARIABLES.map(|name| env::var(name).ok().filter(|options| !options.trim().is_empty()));
    if given.iter().flatten().any(|options| options.contains("backend")) {
        return false;
    }
    let options =
        given.iter().flatten().next().map_or(BACK_END.into(), |it| format!("{it},{BACK_END}"));
    command.env(VARIABLES[0], &options);
    if given[1].is_some() {
        command.env(VARIABLES[1], &options);
    }
    true
}
