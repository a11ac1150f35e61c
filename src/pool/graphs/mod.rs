//! The memory of CUDA graphs.
//!
//! A graph can be launched at any time on any stream, so what it may touch stays out of the pool
//! until the graph is gone.
//!
//! 1. While it is captured, a graph gets finished pages in windows of its own ([`capturing`]). It reuses
//!    the blocks that it frees wherever its edges order that ([`scratch`]).
//! 2. If the pool sees the capture end, the pages that hold only scratch are replaced by those of the
//!    stream's earlier graphs, and the graphs are made to take turns ([`sharing`]). Only then is it
//!    known which blocks are scratch, and the addresses in the graph's nodes stay as they are.
//! 3. The scratch waits in the backlog for the end of the graph, as any freed memory waits for its work.

mod capture;
mod captures;
pub mod capturing;
mod scratch;
mod shared;
pub mod sharing;

pub use capture::Capture;
pub use captures::Captures;
