//! The functions that `interpose!` puts in place of the driver's, called directly.
//! `tests/takeover` compares their answers with those of a real driver.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, result};

use crate::hooks;
use crate::rig::*;

const GIB: usize = 1 << 30;
/// What the stand-in's devices have.
const TOTAL: usize = 16 * GIB;
const RELAXED: u32 = 2;
/// `CUmemPool_attribute`.
const THRESHOLD: u32 = 4;
const RESERVED: u32 = 5;
const RESERVED_PEAK: u32 = 6;
const USED: u32 = 7;
const USED_PEAK: u32 = 8;

/// Calls a replacement, and gives its code as an error.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {{
        expect_leaks();
        // SAFETY: the tests keep the driver function's contract, or make a mistake that it reports.
        match unsafe { cuslab::__interpose::replacements::$name($($argument),*) } {
            0 => Ok(()),
            code => Err($crate::interposed::Code(code)),
        }
    }};
}

mod captures;
mod contexts;
mod counted;
mod kept;
mod ordered;
mod overflowed;
mod pending;
mod plain;
mod programs;

#[derive(Debug, PartialEq)]
pub struct Code(pub u32);

impl std::fmt::Display for Code {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "CUDA error {}", self.0)
    }
}

impl std::error::Error for Code {}

/// A stream whose waits, captures and end the interposer sees.
pub struct Seen(pub usize, Stream);

impl Seen {
    pub fn new(context: &Arc<CudaContext>) -> Outcome<Self> {
        context.bind_to_thread()?;
        let handle = result::stream::create(result::stream::StreamKind::NonBlocking)? as usize;
        // SAFETY: the wrapper is dropped with `self`, and is not used after the stream is destroyed.
        Ok(Self(handle, unsafe { context.wrap_borrowed_stream(handle as _) }))
    }

    pub fn alloc(&self, len: usize) -> Result<u64, Code> {
        alloc(self, len)
    }

    pub fn free(&self, block: u64) -> Result<(), Code> {
        free(self, block)
    }

    pub fn wait(&self) -> Result<(), Code> {
        call!(cuStreamSynchronize(self.0))
    }

    /// Returns the executable of the graph that `body` captures.
    pub fn capture(&self, body: impl FnOnce() -> Outcome) -> Outcome<usize> {
        let mut graph = 0usize;
        call!(cuStreamBeginCapture_v2(self.0, RELAXED))?;
        body()?;
        call!(cuStreamEndCapture(self.0, &raw mut graph as usize))?;
        // SAFETY: the graph is alive until it is destroyed here.
        unsafe {
            let flags = NO_FLAGS;
            let executable = result::graph::instantiate(graph as _, flags)?;
            Ok(result::graph::destroy(graph as _).map(|()| executable as usize)?)
        }
    }
}

impl std::ops::Deref for Seen {
    type Target = CudaStream;

    fn deref(&self) -> &CudaStream {
        &self.1
    }
}

impl Drop for Seen {
    fn drop(&mut self) {
        call!(cuStreamDestroy_v2(self.0)).unwrap();
    }
}

fn alloc(stream: &CudaStream, len: usize) -> Result<u64, Code> {
    let mut block = 0;
    call!(cuMemAllocAsync(&mut block, len, stream.cu_stream() as usize)).map(|()| block)
}

fn free(stream: &CudaStream, block: u64) -> Result<(), Code> {
    call!(cuMemFreeAsync(block, stream.cu_stream() as usize))
}

pub fn plain(len: usize) -> Result<u64, Code> {
    static LENIENCE: std::sync::Once = std::sync::Once::new();
    LENIENCE.call_once(|| _ = is_simulated().then(hooks::be_lenient));
    let mut block = 0;
    call!(cuMemAlloc_v2(&mut block, len)).map(|()| block)
}

pub fn destroy(executable: usize) -> Outcome {
    // SAFETY: the tests destroy each executable once.
    Ok(unsafe { result::graph::exec_destroy(executable as _) }?)
}

pub fn default_pool(device: i32) -> usize {
    // SAFETY: the device exists.
    unsafe { result::device::get_default_mem_pool(device) }.unwrap() as usize
}

pub fn figure(attribute: u32) -> usize {
    let mut value = 0;
    call!(cuMemPoolGetAttribute(default_pool(0), attribute, &mut value)).unwrap();
    value as usize
}

fn set(attribute: u32, value: u64) -> Result<(), Code> {
    call!(cuMemPoolSetAttribute(default_pool(0), attribute, &raw const value as usize))
}

fn free_bytes() -> usize {
    let (mut free, mut total) = (0u64, 0usize);
    call!(cuMemGetInfo_v2(&mut free, &raw mut total as usize)).unwrap();
    free as usize
}

fn stats() -> cuslab::Stats {
    cuslab::global(0).unwrap().stats()
}

fn settings(text: &str) {
    // SAFETY: a test is alone in its process.
    unsafe { std::env::set_var("CUSLAB", text) };
}

fn is_simulated() -> bool {
    result::device::get_name(0).is_ok_and(|name| name == STAND_IN)
}

fn give(block: u64) -> Result<(), Code> {
    call!(cuMemFree_v2(block))
}

/// A plain block whose size has been freed before, so that its own free goes to the cache.
fn repeated(len: usize) -> Result<u64, Code> {
    give(plain(len)?).and_then(|()| plain(len))
}

/// What the driver itself says is in use on the device.
fn taken() -> usize {
    let (free, total) = result::mem_get_info().unwrap();
    total - free
}

fn attribute(attribute: u32, address: u64) -> Result<u64, Code> {
    let mut value = 0;
    call!(cuPointerGetAttribute(&mut value, attribute, address)).map(|()| value)
}

/// How often `body` has called the stand-in's function `name`.
fn calls_of<T>(name: &str, body: impl FnOnce() -> T) -> (T, u64) {
    let (result, calls) = hooks::calls_in(body);
    (result, calls.get(name).copied().unwrap_or(0))
}
