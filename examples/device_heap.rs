//! Kernels that allocate from a `DeviceHeap`, beside the same kernels on CUDA's in-kernel `malloc`.

mod common;

use std::time::Instant;

use common::{Result, ensure, medians, milliseconds_since, report_target};
use cudarc::driver::sys::CUlimit::CU_LIMIT_MALLOC_HEAP_SIZE;
use cudarc::driver::{CudaFunction, LaunchConfig, PushKernelArg};
use cuslab::{Buffer, DeviceHeap, Pool, StreamPool};

const THREADS: usize = 262_144;
/// Stands for a size between 16 bytes and 4 KiB that differs by thread and round.
const MIXED: u32 = 0;

const KERNELS: &str = r#"
typedef unsigned long long word;
struct Slot { volatile word* block; word bytes; };

// Checks and frees the block in a slot, and then puts a new one there if it is to `allocate`.
template <bool plain>
__device__ void exchange(cuslab_heap* heap, Slot& slot, unsigned bytes, bool allocate, unsigned* wrong) {
  word mark = (word)(blockIdx.x * blockDim.x + threadIdx.x + 1) << 32;
  if (slot.block) {
    for (unsigned i = 0; i < slot.bytes / 8; i++)
      if (slot.block[i] != mark + i) atomicAdd(wrong, 1);
    plain ? free((void*)slot.block) : cuslab_heap_free(heap, (void*)slot.block);
    slot.block = nullptr;
  }
  if (allocate) {
    slot = {(word*)(plain ? malloc(bytes) : cuslab_heap_alloc(heap, bytes)), bytes};
    if (slot.block)
      for (unsigned i = 0; i < bytes / 8; i++) slot.block[i] = mark + i;
    else if (plain)
      atomicAdd(wrong, 1);
  }
}

template <bool plain>
__device__ void run(cuslab_heap* heap, Slot* slots, unsigned bytes, unsigned rounds, bool keep, unsigned* wrong) {
  unsigned thread = blockIdx.x * blockDim.x + threadIdx.x, random = thread;
  Slot slot = slots[thread];
  for (unsigned round = 0; round < rounds + !keep; round++) {
    random = (random ^ random >> 15) * 2654435769u + 1;
    unsigned mixed = 16 + (random >> 8) % (((16u << (random >> 24) % 9) - 16) / 8 + 1) * 8;
    exchange<plain>(heap, slot, bytes ? bytes : mixed, round < rounds, wrong);
  }
  slots[thread] = slot;
}

extern "C" __global__ void with_heap(cuslab_heap* heap, Slot* slots, unsigned bytes, unsigned rounds, bool keep, unsigned* wrong) {
  run<false>(heap, slots, bytes, rounds, keep, wrong);
}

extern "C" __global__ void with_malloc(cuslab_heap* heap, Slot* slots, unsigned bytes, unsigned rounds, bool keep, unsigned* wrong) {
  run<true>(heap, slots, bytes, rounds, keep, wrong);
}"#;

/// One launch. Each thread allocates, fills, checks and frees `rounds` blocks of `bytes`.
#[derive(Clone, Copy)]
struct Work {
    bytes: u32,
    rounds: u32,
    /// Leaves the last block for the next launch to check and free.
    keep: bool,
}

const FREE_ALL: Work = Work { bytes: 0, rounds: 0, keep: false };

struct Threads {
    heap: DeviceHeap,
    /// Each thread's block and its size.
    slots: Buffer<[u64; 2]>,
    wrong: Buffer<u32>,
}

impl Threads {
    fn new(gpu: &StreamPool, heap_bytes: usize) -> Result<Self> {
        let heap = DeviceHeap::new(gpu, heap_bytes)?;
        Ok(Self { heap, slots: gpu.alloc_zeros(THREADS)?, wrong: gpu.alloc_zeros(1)? })
    }

    /// Returns the milliseconds that the launches took.
    fn run(&mut self, kernel: &CudaFunction, launches: &[Work]) -> Result<f64> {
        let stream = self.slots.stream().clone();
        let (grid_dim, block_dim) = ((THREADS as u32 / 256, 1, 1), (256, 1, 1));
        let start = Instant::now();
        for Work { bytes, rounds, keep } in launches {
            let mut launch = stream.launch_builder(kernel);
            launch.arg(&self.heap).arg(&mut self.slots).arg(bytes).arg(rounds).arg(keep);
            launch.arg(&mut self.wrong);
            // SAFETY: the arguments match the kernel's, and each thread has a slot.
            unsafe { launch.launch(LaunchConfig { grid_dim, block_dim, shared_mem_bytes: 0 }) }?;
        }
        stream.synchronize()?;
        let time = milliseconds_since(start);
        let wrong = stream.clone_dtoh(&self.wrong)?[0];
        ensure(wrong == 0, format!("{wrong} words were wrong, or calls of malloc failed"))?;
        Ok(time)
    }

    /// Checks the blocks that the threads keep, frees them, and says how many there were.
    fn audit(&mut self, kernel: &CudaFunction) -> Result<usize> {
        let mut blocks = self.slots.stream().clone_dtoh(&self.slots)?;
        blocks.retain(|&[address, _]| address != 0);
        blocks.sort_unstable();
        let overlap = blocks.windows(2).find(|pair| pair[0][0] + pair[0][1] > pair[1][0]);
        ensure(overlap.is_none(), format!("two blocks overlap: {overlap:x?}"))?;
        let askew = blocks.iter().find(|[address, bytes]| address % bytes.next_power_of_two() != 0);
        ensure(askew.is_none(), format!("a block is not aligned: {askew:x?}"))?;
        let (live, kept) = (self.heap.live_blocks()?, blocks.len());
        ensure(live == kept as u64, format!("the heap counts {live} blocks, not {kept}"))?;

        self.run(kernel, &[FREE_ALL])?;
        let leaked = self.heap.live_blocks()?;
        ensure(leaked == 0, format!("{leaked} blocks have leaked"))?;
        Ok(kept)
    }
}

fn main() -> Result {
    let context = common::context()?;
    context.set_limit(CU_LIMIT_MALLOC_HEAP_SIZE, 64 << 20)?;
    let module = common::compile(&context, &[DeviceHeap::HEADER, KERNELS].concat())?;
    let [with_malloc, with_heap] = ["with_malloc", "with_heap"].map(|f| module.load_function(f));
    let (with_malloc, with_heap) = (with_malloc?, with_heap?);
    let gpu = Pool::new(&context)?.on(&context.default_stream());

    let mut threads = Threads::new(&gpu, 64 << 20)?;
    let once = |bytes, keep| Work { bytes, rounds: 1, keep };
    let (together, apart) = ([once(64, false)], [once(64, true), FREE_ALL]);
    for (how, launches) in [("in one kernel", &together[..]), ("in two kernels", &apart)] {
        let [plain, heap] =
            medians(5, |way| threads.run([&with_malloc, &with_heap][way], launches))?;
        println!("{THREADS} threads allocate, fill, check and free 64 bytes, {how}");
        println!("  malloc and free {plain:8.3} ms");
        println!("  DeviceHeap      {heap:8.3} ms ({:.0} times faster)", plain / heap);
        report_target("100 times faster", plain >= 100.0 * heap);
    }
    let (kept, failures) = (threads.audit(&with_heap)?, threads.heap.failures()?);
    ensure(kept == 0 && failures == 0, format!("{kept} blocks are left, {failures} were refused"))?;

    let churn = [Work { bytes: MIXED, rounds: 8, keep: true }];
    let mut threads = Threads::new(&gpu, 512 << 20)?;
    let time = threads.run(&with_heap, &churn)?;
    let (kept, failures) = (threads.audit(&with_heap)?, threads.heap.failures()?);
    ensure(kept == THREADS && failures == 0, format!("{failures} mixed sizes were refused"))?;
    println!("8 rounds of mixed sizes: {time:.1} ms, no overlap, no leak");

    // After a heap has been overrun with mixed sizes, each size can still have every byte of it.
    const SMALL_HEAP: usize = 2 << 20;
    let mut threads = Threads::new(&gpu, SMALL_HEAP)?;
    threads.run(&with_heap, &churn)?;
    threads.audit(&with_heap)?;
    for bytes in [16, 4096, 64, 1024] {
        let before = threads.heap.failures()?;
        threads.run(&with_heap, &[once(bytes, true)])?;
        let (kept, refused) = (threads.audit(&with_heap)?, threads.heap.failures()? - before);
        println!("A heap of 2 MiB serves {kept} blocks of {bytes} bytes and refuses {refused}");
        ensure(kept * bytes as usize == SMALL_HEAP, "the heap did not serve all its bytes")?;
        ensure(kept + refused as usize == THREADS, "the heap did not count all its failures")?;
    }
    println!("All results are right.");
    Ok(())
}
