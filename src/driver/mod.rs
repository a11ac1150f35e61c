//! All that the pool asks of CUDA, as one trait.

mod cuda;
mod ending;
mod fork;
mod graphs;
mod host_pages;
mod library;
mod pinned;
mod primary;
#[cfg(feature = "model")]
pub mod sim;
mod transfers;

pub use cuda::Cuda;
pub use ending::{Ending, Task, run_elsewhere, unless_exiting, watch_for_exit};
pub use fork::{forked, refuse_if_forked};
pub use host_pages::host_bytes;
pub use library::{
    EventName, Library, Location, Quiet, Scope, is_looking_up, keeping_context, library,
};
pub use pinned::pageable_twin;
pub use primary::{Primary, RELEASE, check_device};

use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::{Error, Result, inform, warn};
use crate::sync::{Arc, per_thread};

/// A `CUstream`. It is no identity: a new stream often gets the handle of a destroyed one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Handle(pub usize);

impl Handle {
    /// The null stream, which CUDA also calls the legacy stream.
    pub const NULL: Self = Self(0);
    pub const PER_THREAD: Self = Self(2);

    /// Whether it is the null or the per-thread stream, which belong to the current context.
    #[inline(always)]
    pub fn is_default(self) -> bool {
        self.0 <= Self::PER_THREAD.0
    }

    /// Folds the null stream's two spellings into one.
    #[inline]
    pub fn new<S>(stream: *mut S) -> Self {
        Self(if stream as usize == 1 { 0 } else { stream as usize })
    }
}

/// The kinds of memory that a pool can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    Device,
    Pinned,
    Managed,
}

/// What does not change about a device.
#[derive(Clone, Copy)]
pub struct Properties {
    pub ordinal: usize,
    pub total_bytes: u64,
    /// The unit of mapping, if the device can map pages.
    pub granularity: Option<u64>,
    pub concurrent_managed_access: bool,
    /// Whether its pages can be exported as file descriptors.
    pub can_export: bool,
}

/// A copy from or to the device address that it starts with, or a fill of that many bytes there.
pub enum Transfer<'a> {
    Read(u64, &'a mut [u8]),
    Write(u64, &'a [u8]),
    Fill(u64, u64, u8),
    /// To the first device address from the second, with the number of bytes.
    Copy(u64, u64, u64),
}

/// Another context than the pool's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    pub context: usize,
    pub ordinal: usize,
}

/// A stream's place in a graph capture.
pub struct CaptureInfo {
    pub id: u64,
    pub graph: usize,
    /// The nodes that the stream's next node will depend on.
    pub frontier: Vec<usize>,
}

/// One CUDA context.
///
/// Callers pass only streams and peers that are alive, and only events, pages and ranges that this driver
/// made and has not taken back. In return, every call works on any thread, leaves the caller's
/// current context as it was, and leaves the graph captures of other streams valid.
pub trait Driver: Send + Sync {
    fn properties(&self) -> Properties;
    fn free_bytes(&self) -> Result<u64>;

    fn alloc(&self, memory: Memory, len: u64) -> Result<u64>;
    fn free(&self, memory: Memory, address: u64) -> Result<()>;

    /// The most addresses that the process may have, on the host and on devices together.
    fn address_limit(&self) -> u64 {
        u64::MAX
    }

    fn reserve_addresses(&self, len: u64) -> Result<u64>;
    fn free_addresses(&self, address: u64, len: u64) -> Result<()>;
    /// An exportable page is also fit for RDMA, if the device can do that.
    fn create_page(&self, len: u64, is_exportable: bool) -> Result<u64>;
    /// A page of host memory that maps as the device's pages do.
    fn create_host_page(&self, len: u64) -> Result<u64>;
    /// The host's memory in bytes. It is an error if the device cannot map pages of that. It needs no context.
    fn mappable_host_bytes(&self) -> Result<u64>;
    /// Returns a file descriptor that keeps the page's memory alive. The caller must close it.
    #[cfg_attr(not(all(feature = "ipc", unix)), allow(dead_code))]
    fn export_page(&self, page: u64) -> Result<i32>;
    /// The caller keeps the descriptor.
    fn import_page(&self, descriptor: i32) -> Result<u64>;
    fn release_page(&self, page: u64) -> Result<()>;
    fn map(&self, address: u64, len: u64, page: u64) -> Result<()>;
    fn unmap(&self, address: u64, len: u64) -> Result<()>;
    /// Lets the device `ordinal` use mapped pages.
    fn set_access(&self, address: u64, len: u64, ordinal: usize) -> Result<()>;
    /// Keeps the primary context of device `ordinal` alive for as long as `self`. It is no peer if it is the
    /// pool's own.
    fn retain_peer(&self, _ordinal: usize) -> Result<Option<Peer>> {
        Err(Error::Unsupported("the driver has no primary contexts".into()))
    }

    /// Lets another context use this one's `cuMemAlloc` memory.
    fn enable_peer(&self, context: usize) -> Result<()>;

    /// For the null stream: whether a blocking stream is capturing, which forbids its use.
    fn is_capturing(&self, stream: Handle) -> Result<bool>;
    /// Destroys the capture of a stream that is capturing.
    fn stream_id(&self, stream: Handle) -> Result<u64>;
    /// The context of a created stream that is not capturing, unless it is this one or one of its
    /// green contexts.
    fn peer_of(&self, stream: Handle) -> Result<Option<Peer>>;
    /// Whether the null stream and all blocking streams, among them every thread's per-thread
    /// stream, have finished their work. None of them may be capturing. It holds up no stream.
    fn are_blocking_streams_idle(&self) -> Result<bool>;

    /// These two are for the warm paths. They leave an error for the slow path to meet, and so
    /// return in registers.
    fn is_outside_capture(&self, stream: Handle) -> bool {
        matches!(self.is_capturing(stream), Ok(false))
    }

    /// `stream` is a created one.
    fn id_outside_capture(&self, stream: Handle) -> Option<u64> {
        self.is_outside_capture(stream).then(|| self.stream_id(stream).ok())?
    }

    /// Names the calling thread, and so its per-thread stream. No two threads ever share a name.
    fn thread(&self) -> u64 {
        this_thread()
    }

    /// How often the context has been reset, as far as [`Self::note_reset`] was told.
    fn resets(&self) -> u64 {
        0
    }

    fn note_reset(&self) {}

    /// Takes an error that no call can return.
    fn report(&self, error: Error) {
        warn(format_args!("memory could not be returned: {error}"));
    }

    /// Takes news for the user that is no error.
    fn tell(&self, news: &str) {
        inform(news);
    }

    fn create_event(&self) -> Result<usize>;
    /// An event that other processes can open.
    #[cfg_attr(not(all(feature = "ipc", unix)), allow(dead_code))]
    fn create_named_event(&self) -> Result<(usize, EventName)>;
    /// The other process must keep its event until the result has been destroyed.
    #[cfg_attr(not(all(feature = "ipc", unix)), allow(dead_code))]
    fn open_event(&self, name: EventName) -> Result<usize>;
    fn destroy_event(&self, event: usize) -> Result<()>;
    fn record(&self, event: usize, stream: Handle) -> Result<()>;
    fn is_complete(&self, event: usize) -> Result<bool>;
    fn host_wait(&self, event: usize) -> Result<()>;
    fn stream_wait(&self, stream: Handle, event: usize) -> Result<()>;
    fn synchronize_stream(&self, stream: Handle) -> Result<()>;
    /// Makes `event`, which is this context's, complete after the work on a stream of `peer`.
    /// Returns false if that stream is capturing.
    fn record_on_peer(&self, event: usize, stream: Handle, peer: Peer) -> Result<bool>;
    /// Waits for every stream of this context or of `peer`, destroyed ones too. It destroys every
    /// capture that is in progress there.
    fn synchronize(&self, peer: Option<Peer>) -> Result<()>;

    /// No other thread may be adding to the capture, since the driver lends its own list of nodes.
    fn capture(&self, stream: Handle) -> Result<Option<CaptureInfo>>;
    /// The same with an empty frontier, which any thread may ask for.
    fn capture_without_frontier(&self, stream: Handle) -> Result<Option<CaptureInfo>>;

    fn capture_id(&self, stream: Handle) -> Result<Option<u64>> {
        Ok(self.capture_without_frontier(stream)?.map(|info| info.id))
    }

    /// Ends the stream's capture if it has one, and destroys the graph.
    fn abandon_capture(&self, stream: Handle) -> Result<()>;
    fn graph_nodes(&self, graph: usize) -> Result<Vec<usize>>;
    fn node_parents(&self, node: usize) -> Result<Vec<usize>>;
    /// Makes each launch of a graph that is being captured wait for `event` before the nodes `first`.
    fn add_wait_node(&self, graph: usize, event: usize, first: &[usize]) -> Result<()>;
    /// Makes each launch of the graph that `stream` is capturing record `event` after the nodes `last`.
    fn add_record_node(
        &self,
        stream: Handle,
        graph: usize,
        event: usize,
        last: &[usize],
    ) -> Result<()>;
    /// Announces `ending` once the graph and its executables are destroyed and their launches have ended.
    fn watch_graph(&self, graph: usize, ending: Arc<Ending>) -> Result<()>;
    /// Gives the driver a moment to announce that.
    fn pause(&self);

    /// Makes `transfers`, on memory that no stream is using. `meanwhile` runs while they are under way,
    /// and they have finished when this returns.
    fn transfer(
        &self,
        transfers: Vec<Transfer>,
        meanwhile: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()>;

    fn transfer_one(&self, transfer: Transfer) -> Result<()> {
        self.transfer(vec![transfer], &mut || Ok(()))
    }

    /// A quicker way to read many bytes into host memory that is not pinned.
    fn read_into_pageable(&self, parts: Vec<(u64, &mut [u8])>) -> Result<()>;
    /// Pins whole host pages. They must be unpinned before they are freed.
    fn pin(&self, bytes: &mut [u8]) -> Result<()>;
    fn unpin(&self, bytes: &mut [u8]) -> Result<()>;
}

#[inline]
pub fn this_thread() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    per_thread! {
        static NAME: std::cell::Cell<u64> = std::cell::Cell::new(0);
    }
    NAME.with(|name| {
        if name.get() == 0 {
            name.set(NEXT.fetch_add(1, Ordering::Relaxed));
        }
        name.get()
    })
}
