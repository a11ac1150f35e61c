//! Tells whether a trace shows a caching allocator's segments, and not the program's own blocks.

use super::blocks::Block;
use crate::trace::read::Trace;

const MIB: u64 = 1 << 20;
/// The labels of the requests with which such an allocator takes memory from the driver.
const CALLS: [&str; 2] = ["cuMemAlloc", "cuMemCreate"];
/// PyTorch's segments for small and for medium tensors. All others are multiples of the first.
const PYTORCH: [u64; 2] = [2 * MIB, 20 * MIB];
/// A program with fewer blocks than this may well allocate them all at its start.
const LEAST_BLOCKS: usize = 16;

const OF_PYTORCH: &str = "these blocks look like the segments of PyTorch's caching allocator, and \
    not like its tensors. To see the tensors, report on a PyTorch memory snapshot, or record the run \
    again with PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync";
const OF_ANY: &str = "the program frees almost nothing while it runs, so these blocks may be the \
    segments of a caching allocator. To see its arrays, turn that cache off and record the run again: \
    in CuPy, call cupy.cuda.set_allocator(cupy.cuda.malloc_async)";

pub fn warning(trace: &Trace, blocks: &[Block]) -> Option<&'static str> {
    let origin = |block: &Block| trace.origins.get(block.origin);
    let is_plain = |block: &Block| CALLS.contains(&trace.origins.text(origin(block).label));
    let bytes = |is_it: &dyn Fn(&Block) -> bool| -> u128 {
        blocks.iter().filter(|it| is_it(it)).map(|it| u128::from(it.size)).sum()
    };
    let is_most = |is_it: &dyn Fn(&Block) -> bool| 10 * bytes(is_it) > 9 * bytes(&|_| true);
    let is_segment = |block: &Block| block.size.is_multiple_of(PYTORCH[0]);
    let has = |size| blocks.iter().any(|block| block.size == size);

    // A log from elsewhere does not say who asked, so there both of PyTorch's sizes have to occur.
    let is_unlabelled = |block: &Block| block.origin == Default::default();
    let is_pytorch = match is_most(&|it| is_plain(it) && is_segment(it)) {
        true => PYTORCH.into_iter().any(has),
        false => PYTORCH.into_iter().all(has) && is_most(&|it| is_unlabelled(it) && is_segment(it)),
    };
    let only_grows = || is_most(&|it| is_plain(it) && it.end as usize == blocks.len());
    (is_pytorch.then_some(OF_PYTORCH))
        .or((blocks.len() >= LEAST_BLOCKS && only_grows()).then_some(OF_ANY))
}
