//! What the examples that measure have in common.

use std::sync::Arc;
use std::time::Instant;

use cudarc::driver::{CudaContext, CudaModule};
use cudarc::nvrtc::{CompileOptions, compile_ptx_with_opts};

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Device 0's context. With no driver this is an error, where `CudaContext::new` would panic.
pub fn context() -> Result<Arc<CudaContext>> {
    let context = cuslab::Pool::open(0)?.context().clone();
    println!("{}", context.name()?);
    Ok(context)
}

pub fn compile(context: &Arc<CudaContext>, source: &str) -> Result<Arc<CudaModule>> {
    let (major, minor) = context.compute_capability()?;
    let options = vec![format!("--gpu-architecture=compute_{major}{minor}")];
    let ptx = compile_ptx_with_opts(source, CompileOptions { options, ..Default::default() })?;
    Ok(context.load_module(ptx)?)
}

pub fn milliseconds_since(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e3
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Measures `N` ways in turn, once to warm up and then `runs` times, and returns each one's median.
pub fn medians<const N: usize>(
    runs: usize,
    mut measure: impl FnMut(usize) -> Result<f64>,
) -> Result<[f64; N]> {
    let mut figures = [const { Vec::new() }; N];
    for _ in 0..=runs {
        for (way, figures) in figures.iter_mut().enumerate() {
            figures.push(measure(way)?);
        }
    }
    Ok(figures.map(|mut figures| median(figures.split_off(1))))
}

/// Speed depends on the machine, so a missed target is no error.
pub fn report_target(target: &str, met: bool) {
    println!("  target {}: {target}", if met { "met" } else { "MISSED" });
}

pub fn ensure(right: bool, problem: impl Into<String>) -> Result {
    if right { Ok(()) } else { Err(problem.into().into()) }
}
