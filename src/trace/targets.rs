//! The allocators that a trace can be replayed on.

use std::fmt;

use cudarc::driver::sys::{self, CUmemPool_attribute};
use cudarc::driver::{CudaContext, CudaStream, result};

use super::Bytes;
use super::read::Trace;
use super::replay::Target;
use crate::driver::sim::Sim;
use crate::error::Result;
use crate::model::{SimPool, SimStream};
use crate::pool::{Hold, Owned};
use crate::sync::Arc;
use crate::{Buffer, Builder, Pool, Stats, StreamPool};

/// The memory of the simulated device, unless the user or the trace gives another size.
pub const SIMULATED_BYTES: u64 = 80_000_000_000;
/// The model keeps a record for each page, so this bounds its time and memory.
pub const MOST_SIMULATED_BYTES: u64 = 4 << 40;

/// The device on which a trace is simulated. It displays as its name.
#[derive(Clone, Copy)]
pub struct SimulatedDevice {
    pub bytes: u64,
    known: Known,
}

/// Where the size of a simulated device comes from.
#[derive(Clone, Copy, PartialEq)]
enum Known {
    Chosen,
    Recorded,
    Assumed,
}

impl SimulatedDevice {
    pub fn new(chosen_bytes: Option<u64>, trace: &Trace) -> Self {
        let is_possible = |bytes: &u64| (1..=MOST_SIMULATED_BYTES).contains(bytes);
        let in_error = || trace.failures.iter().find_map(|failure| failure.device_bytes);
        let recorded = trace.device_bytes.or_else(in_error).filter(is_possible);
        let (bytes, known) = match (chosen_bytes, recorded) {
            (Some(bytes), _) => (bytes, Known::Chosen),
            (None, Some(bytes)) => (bytes, Known::Recorded),
            (None, None) => (SIMULATED_BYTES, Known::Assumed),
        };
        Self { bytes, known }
    }

    pub fn is_assumed(self) -> bool {
        self.known == Known::Assumed
    }
}

impl fmt::Display for SimulatedDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const GB: u64 = 1_000_000_000;
        match self.bytes {
            bytes if bytes.is_multiple_of(GB) => write!(f, "simulated {} GB device", bytes / GB)?,
            bytes => write!(f, "simulated {} device", Bytes(bytes))?,
        }
        f.write_str(if self.known == Known::Recorded { " (as recorded)" } else { "" })
    }
}

/// Device 0's primary context, or why there is none.
pub fn gpu() -> Result<Arc<CudaContext>> {
    crate::bridge::open_context(0)
}

fn stream(context: &Arc<CudaContext>, null: bool) -> Result<Arc<CudaStream>> {
    Ok(if null { context.default_stream() } else { context.new_stream()? })
}

/// Through the safe API.
impl Target for Pool {
    type Stream = StreamPool;
    type Block = Buffer<u8>;

    fn stream(&self, null: bool) -> Result<StreamPool> {
        Ok(self.on(&stream(self.context(), null)?))
    }

    #[inline(always)]
    fn alloc(&self, size: u64, gpu: &StreamPool) -> Result<Buffer<u8>> {
        // SAFETY: a replay never reads a block.
        unsafe { gpu.alloc(size as usize) }
    }

    #[inline(always)]
    fn free(&self, slot: &mut Option<Buffer<u8>>, gpu: &StreamPool, elsewhere: bool) -> Result<()> {
        if elsewhere && let Some(buffer) = slot {
            buffer.record_stream(gpu.stream())?;
        }
        *slot = None;
        Ok(())
    }

    fn stats(&self) -> Result<Stats> {
        Ok(self.stats())
    }
}

/// The same pool and the same paths, on the host model with idle streams.
pub struct Simulated(pub SimPool);

impl Simulated {
    pub fn new(settings: Builder) -> Result<Self> {
        Self::on_device(SIMULATED_BYTES, settings)
    }

    pub fn on_device(bytes: u64, settings: Builder) -> Result<Self> {
        SimPool::new(&Sim::new(bytes), crate::driver::Memory::Device, settings).map(Self)
    }

    pub fn set_limit(&self, limit: Option<usize>) -> Result<()> {
        self.0.controls().set_limit(limit)
    }

    /// Cheaper than `stats`.
    pub fn held_bytes(&self) -> u64 {
        self.0.survey().held_bytes()
    }
}

impl Target for Simulated {
    type Stream = Hold<SimStream>;
    type Block = Owned<SimStream>;

    fn stream(&self, null: bool) -> Result<Self::Stream> {
        Ok(self.0.lease(&if null {
            SimStream::null(&self.0.sim)
        } else {
            SimStream::new(&self.0.sim)
        }))
    }

    #[inline(always)]
    fn alloc(&self, size: u64, stream: &Self::Stream) -> Result<Self::Block> {
        stream.alloc(size, 1)
    }

    #[inline(always)]
    fn free(
        &self,
        slot: &mut Option<Self::Block>,
        stream: &Self::Stream,
        elsewhere: bool,
    ) -> Result<()> {
        if elsewhere && let Some(block) = slot {
            block.free(self.0.users(&[&stream.payload])?)?;
        }
        *slot = None;
        Ok(())
    }

    fn stats(&self) -> Result<Stats> {
        Ok(self.0.survey().stats())
    }
}

/// `cuMemAlloc`, or `cuMemAllocAsync` with a pool that keeps its memory until this is dropped.
pub struct DriverAllocator {
    context: Arc<CudaContext>,
    pool: Option<usize>,
    free_at_start: usize,
}

impl DriverAllocator {
    pub fn plain(context: &Arc<CudaContext>) -> Result<Self> {
        Ok(Self { context: context.clone(), pool: None, free_at_start: context.mem_get_info()?.0 })
    }

    pub fn stream_ordered(context: &Arc<CudaContext>) -> Result<Self> {
        let (mut allocator, mut pool, mut never) =
            (Self::plain(context)?, std::ptr::null_mut(), u64::MAX);
        // SAFETY: the first call writes `pool`, and this attribute is a 64-bit number.
        unsafe {
            sys::cuDeviceGetDefaultMemPool(&mut pool, context.cu_device()).result()?;
            let threshold = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut never).cast()).result()?;
        }
        allocator.pool = Some(pool as usize);
        Ok(allocator)
    }
}

impl Target for DriverAllocator {
    type Stream = Arc<CudaStream>;
    type Block = u64;

    fn stream(&self, null: bool) -> Result<Arc<CudaStream>> {
        self.context.bind_to_thread()?;
        stream(&self.context, null)
    }

    #[inline]
    fn alloc(&self, size: u64, stream: &Arc<CudaStream>) -> Result<u64> {
        // SAFETY: the stream is alive, and a replay never reads a block.
        Ok(unsafe {
            match self.pool {
                Some(_) => result::malloc_async(stream.cu_stream(), size as usize)?,
                None => result::malloc_sync(size as usize)?,
            }
        })
    }

    #[inline]
    fn free(
        &self,
        slot: &mut Option<u64>,
        stream: &Arc<CudaStream>,
        _elsewhere: bool,
    ) -> Result<()> {
        // SAFETY: the block is from `alloc`, no work uses it, and taking it frees it once.
        Ok(slot.take().map_or(Ok(()), |address| unsafe {
            match self.pool {
                Some(_) => result::free_async(address, stream.cu_stream()),
                None => result::free_sync(address),
            }
        })?)
    }

    fn stats(&self) -> Result<Stats> {
        let held_bytes = self.free_at_start.saturating_sub(self.context.mem_get_info()?.0);
        Ok(Stats { held_bytes, peak_held_bytes: held_bytes, ..Stats::default() })
    }
}

impl Drop for DriverAllocator {
    fn drop(&mut self) {
        if let Some(pool) = self.pool {
            self.context.record_err(self.context.synchronize());
            // SAFETY: a device's default pool lives as long as the process.
            self.context.record_err(unsafe { sys::cuMemPoolTrimTo(pool as _, 0) }.result());
        }
    }
}
