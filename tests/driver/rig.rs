//! What each test starts with: a context, and kernels that fill, check, copy and stall.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::{
    CudaContext, CudaFunction, CudaStream, DevicePtr, DeviceSlice, DriverError, LaunchArgs,
    LaunchConfig, PushKernelArg, result,
};
pub use cuslab::model::NO_FLAGS;

use crate::child::{self, Driver};
use crate::hooks;

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;
pub type Stream = Arc<CudaStream>;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

pub const STAND_IN: &str = "cuslab stand-in";
const STALL_NANOSECONDS: u64 = 100_000_000;

static LEAKS_ARE_MEANT: AtomicBool = AtomicBool::new(false);

/// For a test whose pool is never dropped.
pub fn expect_leaks() {
    LEAKS_ARE_MEANT.store(true, Ordering::Relaxed);
}

/// Runs a test in a child. It fails on a wrong byte or an error that a drop has left, and on the
/// stand-in also on a violation or a leak.
pub fn run(path: &str, driver: Driver, test: fn(&Rig) -> Outcome) {
    child::run(path, driver, || {
        let rig = Rig::new(CudaContext::new(0).unwrap()).unwrap();
        assert_eq!(rig.simulated, driver == Driver::StandIn, "the device is {:?}", rig.ctx.name());
        let outcome = test(&rig).and_then(|()| rig.verify());
        drop(rig);
        if driver == Driver::StandIn {
            let violations = hooks::take_violations();
            assert!(violations.is_empty(), "{violations}the test gave {outcome:?}");
        }
        outcome.unwrap();
        if driver == Driver::StandIn && !LEAKS_ARE_MEANT.load(Ordering::Relaxed) {
            // A pool that has ended before its graph returns its memory on another thread.
            let start = std::time::Instant::now();
            while !hooks::alive().is_empty() && start.elapsed().as_secs() < 5 {
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
            assert_eq!(hooks::alive(), hooks::Counts::new(), "these have leaked");
        }
    });
}

pub struct Rig {
    pub ctx: Arc<CudaContext>,
    pub simulated: bool,
    fill: CudaFunction,
    check: CudaFunction,
    copy: CudaFunction,
    stall: CudaFunction,
    /// The address of the byte that `check` sets.
    flag: u64,
}

impl Rig {
    pub fn new(ctx: Arc<CudaContext>) -> Outcome<Self> {
        let module = ctx.load_module(include_str!("kernels.ptx").into())?;
        // SAFETY: the byte is written before it is read.
        let flag = unsafe {
            let flag = result::malloc_sync(1)?;
            result::memset_d8_async(flag, 0, 1, std::ptr::null_mut())?;
            flag
        };
        ctx.synchronize()?;
        Ok(Self {
            simulated: ctx.name()? == STAND_IN,
            fill: module.load_function("fill")?,
            check: module.load_function("check")?,
            copy: module.load_function("copy")?,
            stall: module.load_function("stall")?,
            flag,
            ctx,
        })
    }

    /// Waits for all work, and fails if a `check` has met a wrong byte.
    pub fn verify(&self) -> Outcome {
        self.ctx.synchronize()?;
        let mut flag = [0u8];
        // SAFETY: the flag is one byte, and a copy to pageable memory has finished on return.
        unsafe { result::memcpy_dtoh_async(&mut flag, self.flag, std::ptr::null_mut()) }?;
        if flag == [0] { Ok(()) } else { Err("a kernel has read a wrong byte".into()) }
    }

    pub fn streams<const N: usize>(&self) -> [Stream; N] {
        std::array::from_fn(|_| self.ctx.new_stream().unwrap())
    }

    /// Turns off cudarc's ordering between streams.
    pub fn order_by_hand(&self) {
        // SAFETY: the tests that call this order their streams themselves.
        unsafe { self.ctx.disable_event_tracking() };
    }

    pub fn fill<'a, B>(
        &'a self,
        stream: &'a CudaStream,
        to: &'a mut B,
        byte: u8,
    ) -> Result<(), DriverError>
    where
        B: DeviceSlice<u8>,
        LaunchArgs<'a>: PushKernelArg<&'a mut B>,
    {
        let (len, mut kernel) = (to.len() as u64, stream.launch_builder(&self.fill));
        kernel.arg(to);
        launch(kernel, &[len, byte.into()])
    }

    /// Makes the test fail unless each byte is `byte` when the stream gets there.
    pub fn check<'a, B>(
        &'a self,
        stream: &'a CudaStream,
        from: &'a B,
        byte: u8,
    ) -> Result<(), DriverError>
    where
        B: DeviceSlice<u8>,
        LaunchArgs<'a>: PushKernelArg<&'a B>,
    {
        let mut kernel = stream.launch_builder(&self.check);
        kernel.arg(from);
        launch(kernel, &[from.len() as u64, byte.into(), self.flag])
    }

    pub fn copy<'a, A, B>(
        &'a self,
        stream: &'a CudaStream,
        from: &'a A,
        to: &'a mut B,
    ) -> Result<(), DriverError>
    where
        B: DeviceSlice<u8>,
        A: DeviceSlice<u8>,
        LaunchArgs<'a>: PushKernelArg<&'a A> + PushKernelArg<&'a mut B>,
    {
        let (len, mut kernel) =
            (from.len().min(to.len()) as u64, stream.launch_builder(&self.copy));
        kernel.arg(to).arg(from);
        launch(kernel, &[len])
    }

    pub fn fill_raw(
        &self,
        stream: &CudaStream,
        to: u64,
        len: usize,
        byte: u8,
    ) -> Result<(), DriverError> {
        launch(stream.launch_builder(&self.fill), &[to, len as u64, byte.into()])
    }

    pub fn check_raw(
        &self,
        stream: &CudaStream,
        from: u64,
        len: usize,
        byte: u8,
    ) -> Result<(), DriverError> {
        launch(stream.launch_builder(&self.check), &[from, len as u64, byte.into(), self.flag])
    }

    /// Holds the stream up: on a GPU for 100 ms, and on the stand-in until somebody waits for it.
    pub fn stall(&self, stream: &CudaStream) -> Result<(), DriverError> {
        launch(stream.launch_builder(&self.stall), &[STALL_NANOSECONDS])
    }

    pub fn is_busy(&self, stream: &CudaStream) -> bool {
        stream.context().bind_to_thread().unwrap();
        if self.simulated {
            return hooks::is_busy(stream);
        }
        // SAFETY: the stream is alive.
        unsafe { cudarc::driver::sys::cuStreamQuery(stream.cu_stream()) }.result().is_err()
    }

    /// Reads pinned or managed memory on the host, and asserts that each byte is `byte`.
    #[track_caller]
    pub fn host_check(&self, bytes: &[u8], byte: u8) {
        if self.simulated {
            hooks::host_access(bytes, false);
        }
        assert!(bytes == vec![byte; bytes.len()], "the host has read other bytes than {byte}");
    }

    /// Writes pinned or managed memory on the host.
    pub fn host_fill(&self, bytes: &mut [u8], byte: u8) {
        if self.simulated {
            hooks::host_access(bytes, true);
        }
        bytes.fill(byte);
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        // SAFETY: the flag is this rig's, and no kernel is running.
        let _ = self.ctx.synchronize().and_then(|()| unsafe { result::free_sync(self.flag) });
    }
}

fn launch<'a>(mut kernel: LaunchArgs<'a>, rest: &'a [u64]) -> Result<(), DriverError> {
    for argument in rest {
        kernel.arg(argument);
    }
    let config = LaunchConfig { grid_dim: (32, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };
    // SAFETY: the callers pass each kernel's parameters, and ranges that the test owns.
    unsafe { kernel.launch(config) }.map(drop)
}

/// A buffer's address. This counts as a read on the buffer's own stream.
pub fn address<T>(buffer: &impl DevicePtr<T>) -> u64 {
    buffer.device_ptr(buffer.stream()).0
}

/// A buffer that no work has touched yet.
#[track_caller]
pub fn uninit(gpu: &cuslab::StreamPool, len: usize) -> Result<cuslab::Buffer<u8>, cuslab::Error> {
    // SAFETY: any byte is a valid `u8`, and the tests write before they read.
    unsafe { gpu.alloc(len) }
}

/// Puts the pool to sleep, runs `meanwhile`, which queues no work, and wakes it.
pub fn nap(pool: &cuslab::Pool, meanwhile: impl FnOnce()) -> Outcome {
    // SAFETY: the tests call this while no other thread runs.
    unsafe { pool.sleep(&[]) }?;
    meanwhile();
    Ok(pool.wake()?)
}

/// Waits for something that happens on another thread.
#[track_caller]
pub fn eventually(condition: impl Fn() -> bool) {
    let start = std::time::Instant::now();
    while !condition() {
        assert!(start.elapsed().as_secs() < 10, "it has not happened");
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}

/// The context that is current on this thread, or 0.
pub fn current_context() -> usize {
    result::ctx::get_current().unwrap().map_or(0, |context| context as usize)
}

/// Runs `body` on a new thread, which has no current context.
pub fn on_another_thread<T: Send>(body: impl FnOnce() -> Outcome<T> + Send) -> Outcome<T> {
    std::thread::scope(|scope| scope.spawn(body).join().expect("the thread has not panicked"))
}

/// A new context on device 0 that is not the primary one. It replaces the current context.
pub fn second_context() -> Outcome<Arc<CudaContext>> {
    use cudarc::driver::sys::{CUcontext, CUresult};
    let mut context = std::ptr::null_mut();
    // SAFETY: this is the function's signature, and cudarc takes over the context that it makes.
    unsafe {
        while current_context() != 0 {
            result::ctx::set_current(std::ptr::null_mut())?;
        }
        let create: extern "C" fn(&mut CUcontext, u32, i32) -> CUresult =
            hooks::symbol("cuCtxCreate_v2");
        create(&mut context, 0, 0).result()?;
        Ok(CudaContext::from_raw_context(0, 0, context)?)
    }
}

/// The plain slices of a managed buffer, for tests that pass them to no copy.
pub trait Elements<T> {
    fn elements(&self) -> cuslab::Result<&[T]>;
    fn elements_mut(&mut self) -> cuslab::Result<&mut [T]>;
}

impl<T: cudarc::driver::DeviceRepr + Send + Sync> Elements<T> for cuslab::ManagedBuffer<T> {
    fn elements(&self) -> cuslab::Result<&[T]> {
        // SAFETY: no copy gets the slice.
        unsafe { self.as_slice() }
    }

    fn elements_mut(&mut self) -> cuslab::Result<&mut [T]> {
        // SAFETY: as above.
        unsafe { self.as_mut_slice() }
    }
}

/// Lets the tests compile with a cudarc that cannot borrow a stream. Those that need to are left out then.
#[allow(dead_code, reason = "a newer cudarc has the method itself")]
pub trait CannotBorrow {
    unsafe fn wrap_borrowed_stream(&self, _: cudarc::driver::sys::CUstream) -> Stream {
        panic!("this test needs cudarc 0.19.10");
    }
}

impl CannotBorrow for CudaContext {}
