//! The safe API beside the driver's allocators, on a GPU.
//!
//! `cargo bench --bench gpu [-- SECTION...]`, with the sections `speed`, `threads`, `tail`,
//! `launch`, `streams`, `capture`, `graph` and `trim`.

mod graphs;
mod idle;
mod kernels;
mod trim;
#[path = "../workloads.rs"]
mod workloads;

use std::sync::Arc;

use cudarc::driver::CudaContext;

type Result<T = ()> = std::result::Result<T, cuslab::Error>;
type Section = fn(&Arc<CudaContext>) -> Result;

fn main() -> Result {
    let context = cuslab::trace::targets::gpu()?;
    println!("{}", context.name()?);
    let sections: [(&str, Section); 8] = [
        ("speed", idle::speed),
        ("threads", idle::threads),
        ("tail", idle::tail),
        ("launch", kernels::launch),
        ("streams", kernels::streams),
        ("capture", kernels::capture),
        ("graph", graphs::launches),
        ("trim", trim::grow_and_trim),
    ];
    sections
        .iter()
        .filter(|(name, _)| workloads::wanted(name))
        .try_for_each(|(_, run)| run(&context))
}
