//! A stand-in for `libcuda`: cuslab's host model behind the driver's functions.
//!
//! Work finishes only when the host waits for it or a test advances it. What the real driver leaves
//! undefined, or answers by destroying a capture, is a *violation*, which tests read through
//! [`hooks`]. There are two devices. Only in the first one's primary context is the null stream
//! ordered with the blocking streams; elsewhere it only waits for the per-thread streams.
//!
//! Every exported function has the contract that `cuda.h` gives it, and the safety comments call
//! that "the contract".

/// Exports driver functions. Each body runs under the one lock, with the driver as `$cu`.
macro_rules! export {
    ($($name:ident($($arg:ident: $type:ty),*) |$cu:pat_param| $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C" fn $name($($arg: $type),*) -> u32 {
            crate::call(stringify!($name), |$cu| {
                $body;
                Ok(())
            })
        }
    )*};
}

mod contexts;
mod exports;
mod graphs;
mod hooks;
mod kernels;
mod lookups;
mod memory;
#[allow(dead_code, unused_imports, reason = "the pool's own tests use the rest")]
#[path = "../../../src/driver/sim/model/mod.rs"]
mod model;
mod pointers;
mod pools;
mod registered;
mod streams;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard};

use model::{Code, Model};

const CAPACITY: u64 = 16 << 30;

/// A `CUresult` other than success.
#[derive(Clone, Copy)]
struct Failure(u32);

impl Failure {
    const INVALID_VALUE: Self = Self(1);
    const DEINITIALIZED: Self = Self(4);
    const INVALID_DEVICE: Self = Self(101);
    const INVALID_CONTEXT: Self = Self(201);
    const INVALID_HANDLE: Self = Self(400);
    const NOT_FOUND: Self = Self(500);
    const NOT_READY: Self = Self(600);
    const PEER_ALREADY_ENABLED: Self = Self(704);
    const CONTEXT_IS_DESTROYED: Self = Self(709);
    const CAPTURE_UNSUPPORTED: Self = Self(900);
    const CAPTURE_INVALIDATED: Self = Self(901);
    const CAPTURE_UNJOINED: Self = Self(904);
}

impl From<Code> for Failure {
    fn from(code: Code) -> Self {
        Self(code as u32)
    }
}

type Result<T = ()> = std::result::Result<T, Failure>;

#[derive(Default)]
struct Driver {
    model: Model,
    contexts: contexts::Contexts,
    streams: streams::Streams,
    allocations: memory::Allocations,
    exports: exports::Exports,
    graphs: graphs::Graphs,
    pools: pools::Pools,
    twins: registered::Twins,
    fault: Option<hooks::Fault>,
    /// Whether `cuMemFree` waits, and the end of a context frees what is in it, as in the real driver.
    /// Programs rely on both, but they would hide the pool's own races and leaks.
    is_lenient: bool,
}

impl Driver {
    fn violate<T>(&mut self, failure: Failure, what: impl Into<String>) -> Result<T> {
        self.model.violations.push(what.into());
        Err(failure)
    }
}

static EXITING: AtomicBool = AtomicBool::new(false);

fn driver() -> MutexGuard<'static, Driver> {
    static DRIVER: LazyLock<(u32, Mutex<Driver>)> = LazyLock::new(|| {
        unsafe extern "C" {
            safe fn atexit(hook: extern "C" fn()) -> std::ffi::c_int;
        }
        extern "C" fn exiting() {
            EXITING.store(true, Ordering::Relaxed);
        }
        atexit(exiting);
        (std::process::id(), Mutex::new(Driver { model: memory::model(), ..Driver::default() }))
    });
    assert_eq!(DRIVER.0, std::process::id(), "a forked child called the driver");
    DRIVER.1.lock().expect("a panic in a driver function aborts")
}

fn call(name: &'static str, body: impl FnOnce(&mut Driver) -> Result) -> u32 {
    if EXITING.load(Ordering::Relaxed) {
        eprintln!("stand-in: {name} was called at exit");
        return Failure::DEINITIALIZED.0;
    }
    let cu = &mut *driver();
    cu.note_closed_descriptors();
    *cu.model.calls.entry(name).or_default() += 1;
    let known = cu.model.violations.len();
    let result = cu.injected(name).and_then(|()| body(cu));
    let new = &mut cu.model.violations[known..];
    new.iter_mut().for_each(|violation| violation.insert_str(0, &format!("{name}: ")));
    if result.is_err() && !new.is_empty() {
        cu.graphs.invalidate_captures();
    }
    result.map_or_else(|failure| failure.0, |()| 0)
}

/// A parameter that a function writes its result to.
#[repr(transparent)]
struct Out<T>(*mut T);

impl<T> Out<T> {
    fn set(&self, value: T) {
        if !self.0.is_null() {
            // SAFETY: only an exported function's caller makes an `Out`, under the contract.
            unsafe { self.0.write(value) };
        }
    }
}
