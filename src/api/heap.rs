//! The host's side of the heap for kernels. The layout is that of `include/cuslab_heap.cuh`.

use cudarc::driver::{CudaStream, LaunchArgs, PushKernelArg};

use super::{Buffer, StreamPool};
use crate::error::{Error, Result};
use crate::pool::retrying;
use crate::sync::Arc;

const CHUNK: usize = 64 << 10;
const CHUNK_RECORD: usize = 640;
const LARGEST_BLOCK: usize = 4096;
const MOST_CHUNKS: usize = 1 << 24;

/// The header, in 64-bit words: one line of these fields, and then a line for each size's count.
const LINE: usize = 16;
const HEADER: usize = 10 * LINE;
const FAILURES: usize = 2;

/// A region of a pool in which kernels allocate and free blocks of up to 4 KiB.
///
/// Pass `&heap` to a kernel that takes a `cuslab_heap*`, and compile it with [`Self::HEADER`].
/// Blocks stay valid from one kernel to the next. Dropping the heap frees them all.
///
/// ```no_run
/// use cudarc::driver::{CudaFunction, LaunchConfig, PushKernelArg};
///
/// fn run(gpu: &cuslab::StreamPool, kernel: &CudaFunction) -> cuslab::Result<()> {
///     let heap = cuslab::DeviceHeap::new(gpu, 64 << 20)?;
///     let grid = LaunchConfig::for_num_elems(1024);
///     // SAFETY: the kernel's only parameter is a `cuslab_heap*`.
///     unsafe { gpu.stream().launch_builder(kernel).arg(&heap).launch(grid) }?;
///     assert_eq!(heap.failures()?, 0);
///     Ok(())
/// }
/// ```
#[derive(Debug)]
pub struct DeviceHeap(Buffer<u64>);

impl DeviceHeap {
    /// The source of `cuslab_heap.cuh`, to put in front of a kernel for NVRTC. For nvcc, the file is
    /// in the package's `include` folder, or a build script can write this string out.
    pub const HEADER: &'static str = include_str!("../../include/cuslab_heap.cuh");

    /// Allocates a heap for `bytes` of blocks, rounded up to chunks of 64 KiB. Its bookkeeping takes 1% more.
    ///
    /// # Errors
    /// It fails with [`Error::InvalidArgument`] if `bytes` is zero or above 1 TiB or the stream is capturing, and otherwise as
    /// [`StreamPool::alloc_zeros`] does.
    #[track_caller]
    pub fn new(gpu: &StreamPool, bytes: usize) -> Result<Self> {
        let chunks = bytes.div_ceil(CHUNK);
        if !(1..=MOST_CHUNKS).contains(&chunks) {
            return Err(Error::InvalidArgument(format!(
                "a device heap of {bytes} bytes is empty or above 1 TiB"
            )));
        }
        let books = (HEADER * 8 + chunks * CHUNK_RECORD).next_multiple_of(LARGEST_BLOCK);
        retrying!(gpu.0.core, Self::try_new(gpu, chunks, books))
    }

    #[track_caller]
    fn try_new(gpu: &StreamPool, chunks: usize, books: usize) -> Result<Self> {
        let _call = gpu.call_outside_capture()?;
        // SAFETY: the books are written here, and the rest is handed to kernels as uninitialised.
        let mut region = unsafe { gpu.alloc_aligned((books + chunks * CHUNK) / 8, LARGEST_BLOCK) }?;
        gpu.stream().memset_zeros(&mut region.slice_mut(..books / 8))?;
        gpu.stream().memcpy_htod(&[chunks as u64, books as u64], &mut region)?;
        Ok(Self(region))
    }

    /// How many allocations have returned null. It waits for the heap's stream.
    ///
    /// # Errors
    /// It fails with [`Error::Driver`] if the count cannot be downloaded, as after a kernel has faulted.
    pub fn failures(&self) -> Result<u64> {
        Ok(self.header()?[FAILURES])
    }

    /// How many blocks are allocated. It waits for the heap's stream.
    ///
    /// # Errors
    /// It fails with [`Error::Driver`] if the count cannot be downloaded, as after a kernel has faulted.
    pub fn live_blocks(&self) -> Result<u64> {
        Ok(self
            .header()?
            .iter()
            .step_by(LINE)
            .skip(1)
            .fold(0, |sum, &count| count.wrapping_add(sum)))
    }

    /// Tells the pool that kernels on `stream` use the heap.
    ///
    /// # Errors
    /// It fails as [`Buffer::record_stream`] does.
    pub fn record_stream(&self, stream: &Arc<CudaStream>) -> Result<()> {
        self.0.record_stream(stream)
    }

    fn header(&self) -> Result<Vec<u64>> {
        let (gpu, mut header) = (self.0.gpu(), vec![0; HEADER]);
        gpu.download(&self.0.slice(..HEADER), &mut header).map(|()| header)
    }
}

// SAFETY: it passes the region as a buffer passes itself. Kernels may share the heap, like readers.
unsafe impl<'a, 'b: 'a> PushKernelArg<&'b DeviceHeap> for LaunchArgs<'a> {
    fn arg(&mut self, heap: &'b DeviceHeap) -> &mut Self {
        self.arg(&heap.0)
    }
}
