//! The GPU, kernels that fill, check and stall, and a way to report every failed case of a test.

use std::fmt::Debug;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use cudarc::driver::{
    CudaContext, CudaFunction, CudaStream, LaunchArgs, LaunchConfig, PushKernelArg, result, sys,
};
use cudarc::nvrtc::{CompileOptions, compile_ptx_with_opts};
use cuslab::{Buffer, Pool, StreamPool};

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// The most blocks that one launch fills or checks.
pub const BLOCKS_PER_LAUNCH: usize = 4;
const MOST_STALLS: usize = 1024;
const ONE_THREAD: LaunchConfig =
    LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };

/// Like `assert!`, but returns an error, so that the other cases of a test still run.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($message)+).into());
        }
    };
}
pub(crate) use ensure;

/// Runs all cases, and fails with all that failed.
pub fn each<C: Debug>(
    cases: impl IntoIterator<Item = C>,
    mut run: impl FnMut(&C) -> Result,
) -> Result {
    let failure = |case| run(&case).err().map(|error| format!("{case:?}: {error}"));
    let failures: Vec<String> = cases.into_iter().filter_map(failure).collect();
    assert!(failures.is_empty(), "{} cases failed:\n{}", failures.len(), failures.join("\n"));
    Ok(())
}

/// Every pair of an `a` and a `b`.
pub fn pairs<A: Copy, B: Copy>(a: impl IntoIterator<Item = A>, b: &[B]) -> Vec<(A, B)> {
    a.into_iter().flat_map(|a| b.iter().map(move |&b| (a, b))).collect()
}

/// Whether `condition` comes true within `time`.
pub fn within(time: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > time {
            return false;
        }
        std::thread::sleep(Duration::from_micros(200));
    }
    true
}

/// A program of the CUDA toolkit, from `PATH` or the toolkit's usual places.
pub fn tool(name: &str) -> Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let homes = std::env::var_os("CUDA_HOME").into_iter().chain(["/usr/local/cuda".into()]);
    let folders = std::env::split_paths(&path).chain(homes.map(|h| PathBuf::from(h).join("bin")));
    let found = folders.map(|folder| folder.join(name)).find(|file| file.is_file());
    Ok(found.ok_or_else(|| format!("{name} is neither on PATH nor under CUDA_HOME"))?)
}

/// What `fill` writes.
pub fn pattern(seed: u32, index: usize) -> u32 {
    seed.wrapping_mul(2654435769).wrapping_add((index as u32).wrapping_mul(40503))
}

/// A block from either of the pool's interfaces.
pub enum Block {
    Typed(Buffer<u32>),
    Raw { address: u64, len: usize },
}

impl Block {
    pub fn typed(gpu: &StreamPool, bytes: usize) -> std::result::Result<Self, cuslab::Error> {
        // SAFETY: the tests fill a block before they read it.
        unsafe { gpu.alloc(bytes / 4) }.map(Self::Typed)
    }

    pub fn raw(
        pool: &Pool,
        stream: &CudaStream,
        bytes: usize,
    ) -> std::result::Result<Self, cuslab::Error> {
        // SAFETY: the stream is alive, and no test begins a capture on another thread's stream.
        let address = unsafe { pool.alloc_raw(bytes, 1, stream.cu_stream()) }?;
        Ok(Self::Raw { address, len: bytes / 4 })
    }

    /// `stream` is the last that has used the block.
    pub fn free(self, pool: &Pool, stream: &CudaStream) -> Result {
        if let Self::Raw { address, .. } = self {
            // SAFETY: the stream is alive, and this consumes the only record of the address.
            unsafe { pool.free_raw(address, stream.cu_stream()) }?;
        }
        Ok(())
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Typed(buffer) => buffer.len(),
            Self::Raw { len, .. } => *len,
        }
    }

    pub fn address(&self) -> u64 {
        match self {
            Self::Typed(buffer) => cudarc::driver::DevicePtr::device_ptr(buffer, buffer.stream()).0,
            Self::Raw { address, .. } => *address,
        }
    }
}

#[repr(C)]
#[derive(Default)]
struct Flags {
    released: AtomicU32,
    started: AtomicU32,
    ended: AtomicU32,
}

/// A kernel that runs until this is dropped or its time is up. Watching it takes no driver call.
pub struct Stall<'a>(&'a Flags);

impl Stall<'_> {
    pub fn is_running(&self) -> bool {
        self.0.started.load(SeqCst) != 0 && !self.has_ended()
    }

    pub fn has_ended(&self) -> bool {
        self.0.ended.load(SeqCst) != 0
    }
}

impl Drop for Stall<'_> {
    fn drop(&mut self) {
        self.0.released.store(1, SeqCst);
    }
}

/// One test's turn on the GPU. The context ends with it, so a fault stays in its own test.
pub struct Rig {
    pub context: Arc<CudaContext>,
    fill: CudaFunction,
    check: CudaFunction,
    stall: CudaFunction,
    poke: CudaFunction,
    /// A bare address, since cudarc would order the streams that share a slice.
    report: u64,
    /// The address of `MOST_STALLS` pinned `Flags`. The context's end frees them and the report.
    flags: usize,
    stalls: AtomicUsize,
    _turn: MutexGuard<'static, ()>,
}

impl Rig {
    pub fn new() -> Result<Self> {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let context = Pool::open(0)?.context().clone();
        let name = context.name()?.to_lowercase();
        ensure!(!name.contains("stand-in") && !name.contains("simulated"), "{name} is no real GPU");

        let (major, minor) = context.compute_capability()?;
        let options = vec![format!("--gpu-architecture=compute_{major}{minor}")];
        let options = CompileOptions { options, ..Default::default() };
        let ptx = compile_ptx_with_opts(include_str!("kernels.cu"), options)?;
        let module = context.load_module(ptx)?;
        let flags = size_of::<[Flags; MOST_STALLS]>();
        let rig = Self {
            fill: module.load_function("fill")?,
            check: module.load_function("check")?,
            stall: module.load_function("stall")?,
            poke: module.load_function("poke")?,
            // SAFETY: it is zeroed below.
            report: unsafe { result::malloc_sync(size_of::<[u64; 7]>()) }?,
            // SAFETY: `stall` writes each before it is read.
            flags: unsafe { result::malloc_host(flags, sys::CU_MEMHOSTALLOC_DEVICEMAP) }? as usize,
            stalls: AtomicUsize::new(0),
            context,
            _turn: turn,
        };
        rig.take_report()?;
        Ok(rig)
    }

    /// Turns cudarc's own ordering of streams on or off.
    pub fn let_cudarc_order_streams(&self, on: bool) {
        // SAFETY: while it is off, the tests order their streams themselves.
        unsafe {
            if on {
                self.context.enable_event_tracking();
            } else {
                self.context.disable_event_tracking();
            }
        }
    }

    /// Queues a kernel that spins for `delay` and then gives block `i` the pattern `seed + i`.
    pub fn fill(
        &self,
        stream: &CudaStream,
        blocks: &mut [Block],
        seed: u32,
        delay: Duration,
    ) -> Result {
        let (lens, grid) = shape(blocks);
        let (mut launch, delay) = (stream.launch_builder(&self.fill), delay.as_nanos() as u64);
        let count = blocks.len();
        for (block, len) in blocks.iter_mut().zip(&lens) {
            match block {
                Block::Typed(buffer) => launch.arg(buffer).arg(len),
                Block::Raw { address, .. } => launch.arg(&*address).arg(len),
            };
        }
        // SAFETY: the arguments match the kernel's, and the lengths are the blocks'.
        unsafe { pad(&mut launch, count).arg(&seed).arg(&delay).launch(grid) }?;
        Ok(())
    }

    /// Queues a kernel that spins for `delay` and then looks for what [`Self::fill`] wrote.
    pub fn check(
        &self,
        stream: &CudaStream,
        blocks: &[Block],
        seed: u32,
        delay: Duration,
    ) -> Result {
        let (lens, grid) = shape(blocks);
        let (mut launch, delay) = (stream.launch_builder(&self.check), delay.as_nanos() as u64);
        for (block, len) in blocks.iter().zip(&lens) {
            match block {
                Block::Typed(buffer) => launch.arg(buffer).arg(len),
                Block::Raw { address, .. } => launch.arg(address).arg(len),
            };
        }
        pad(&mut launch, blocks.len()).arg(&seed).arg(&delay).arg(&self.report);
        // SAFETY: the arguments match the kernel's, and the lengths are the blocks'.
        unsafe { launch.launch(grid) }?;
        Ok(())
    }

    /// Waits for the device. Fails unless `expected` blocks were checked since the last call, and
    /// all were right.
    pub fn verify(&self, expected: usize) -> Result {
        let [blocks, wrong, address, len, index, wanted, found] = self.take_report()?;
        ensure!(
            wrong == 0,
            "{wrong} words are wrong, first word {index} of {len} at {address:#x}: \
             {found:#x}, not {wanted:#x}"
        );
        ensure!(blocks == expected as u64, "{blocks} blocks were checked, not {expected}");
        Ok(())
    }

    pub fn take_report(&self) -> Result<[u64; 7]> {
        let mut report = [0; 7];
        self.context.synchronize()?;
        // SAFETY: the report has this size, and no kernel is running.
        unsafe {
            result::memcpy_dtoh_sync(&mut report, self.report)?;
            result::memset_d8_sync(self.report, 0, size_of_val(&report))?;
        }
        self.context.synchronize()?;
        Ok(report)
    }

    pub fn stall(&self, stream: &CudaStream, at_most: Duration) -> Result<Stall<'_>> {
        let index = self.stalls.fetch_add(1, SeqCst);
        assert!(index < MOST_STALLS);
        let (flags, at_most) = ((self.flags as *mut Flags).wrapping_add(index), at_most.as_nanos());
        let (address, at_most) = (flags as u64, at_most as u64);
        // SAFETY: these flags are this call's alone, and live as long as the context. The device
        // sees pinned memory at the host's address.
        unsafe {
            flags.write(Flags::default());
            stream.launch_builder(&self.stall).arg(&address).arg(&at_most).launch(ONE_THREAD)?;
            Ok(Stall(&*flags))
        }
    }

    /// Queues a kernel that writes one byte.
    ///
    /// # Safety
    /// The byte must be the buffer's, or one that nothing else owns.
    pub unsafe fn poke(&self, buffer: &mut Buffer<u8>, index: usize) -> Result {
        let stream = buffer.stream().clone();
        // SAFETY: the arguments match the kernel's, and the caller answers for the index.
        unsafe { stream.launch_builder(&self.poke).arg(buffer).arg(&index).launch(ONE_THREAD) }?;
        Ok(())
    }
}

/// The blocks' lengths, and a grid with a row for each.
fn shape(blocks: &[Block]) -> ([usize; BLOCKS_PER_LAUNCH], LaunchConfig) {
    assert!((1..=BLOCKS_PER_LAUNCH).contains(&blocks.len()));
    let lens = std::array::from_fn(|i| blocks.get(i).map_or(0, Block::len));
    let columns = (lens.iter().sum::<usize>() / 8192).clamp(1, 128);
    let grid_dim = (columns as u32, blocks.len() as u32, 1);
    (lens, LaunchConfig { grid_dim, block_dim: (256, 1, 1), shared_mem_bytes: 0 })
}

fn pad<'l, 'a>(launch: &'l mut LaunchArgs<'a>, blocks: usize) -> &'l mut LaunchArgs<'a> {
    (blocks..BLOCKS_PER_LAUNCH).fold(launch, |launch, _| launch.arg(&0u64).arg(&0u64))
}
