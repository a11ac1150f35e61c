//! The real driver.
//!
//! "The trait's contract" in the safety comments is that of [`Driver`]: streams, events, pages and
//! ranges are alive.

use std::any::Any;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use super::fork::watch_for_forks;
use super::graphs::capture_status;
use super::library::{Access, EventName, FILE_DESCRIPTOR, Library, PageProperties, Scope, library};
use super::primary::Primary;
use super::transfers::Side;
use super::{
    CaptureInfo, Driver, Ending, Handle, Memory, Peer, Properties, Transfer, graphs, host_pages,
    pinned, refuse_if_forked,
};
use crate::codes;
use crate::error::{Error, Result};
use crate::sync::{Arc, Mutex};

const DISABLE_TIMING: u32 = 2;
const INTERPROCESS: u32 = 4;

/// The values of `CUdevice_attribute` that the pool asks for.
#[derive(Clone, Copy)]
enum Attribute {
    ConcurrentManagedAccess = 89,
    MapsPages = 102,
    ExportsFileDescriptors = 103,
    RdmaOnPages = 110,
}

pub struct Cuda {
    library: &'static Library,
    /// 0 until it is [bound](Self::bind).
    context: AtomicUsize,
    is_primary: bool,
    _keeper: Option<Box<dyn Any + Send + Sync>>,
    peers: Mutex<Vec<Primary>>,
    properties: Properties,
    has_rdma: bool,
    resets: AtomicU64,
}

impl Cuda {
    /// # Safety
    /// `context` must be a context of device `ordinal`, which `keeper` keeps alive.
    pub unsafe fn new(
        (ordinal, context): (usize, usize),
        is_primary: bool,
        keeper: impl Any + Send + Sync,
    ) -> Result<Self> {
        let (context, _keeper) = (AtomicUsize::new(context), Some(Box::new(keeper) as _));
        Ok(Self { context, is_primary, _keeper, ..Self::unbound(ordinal)? })
    }

    /// Knows a device, and neither creates a context nor keeps one alive. The calls that need a context
    /// fail until it is bound to one.
    pub fn unbound(ordinal: usize) -> Result<Self> {
        let (library, device) = (library()?, ordinal as i32);
        refuse_if_forked()?;
        let has = |attribute: Attribute| {
            let mut value = 0;
            // SAFETY: the call only writes `value`.
            unsafe { library.attribute(&mut value, attribute as u32, device) }.map(|()| value != 0)
        };
        let (mut total, mut granularity) = (0, 0);
        // SAFETY: the call only writes `total`.
        unsafe { library.total_memory(&mut total, device) }?;
        if has(Attribute::MapsPages)? {
            // SAFETY: the call only writes `granularity`.
            unsafe { library.granularity(&mut granularity, &PageProperties::device(ordinal), 0) }?;
        }
        let properties = Properties {
            ordinal,
            total_bytes: total as u64,
            granularity: granularity.is_power_of_two().then_some(granularity as u64),
            concurrent_managed_access: has(Attribute::ConcurrentManagedAccess)?,
            can_export: has(Attribute::ExportsFileDescriptors)?,
        };
        let has_rdma = has(Attribute::RdmaOnPages)?;
        watch_for_forks();
        let (context, resets, peers) = Default::default();
        Ok(Self {
            library,
            context,
            is_primary: true,
            _keeper: None,
            peers,
            properties,
            has_rdma,
            resets,
        })
    }

    /// # Safety
    /// `context` must be a context of the device, and stay a valid handle for as long as `self` is used.
    /// That of a primary context does, even while the context is not active.
    pub unsafe fn bind(&self, context: usize) {
        self.context.store(context, Ordering::Relaxed);
    }

    #[inline]
    pub fn context(&self) -> usize {
        self.context.load(Ordering::Relaxed)
    }

    #[inline]
    fn scope(&self) -> Result<Scope> {
        match self.context() {
            0 => Err(Error::driver("cuCtxPushCurrent", codes::CUDA_ERROR_INVALID_CONTEXT)),
            // SAFETY: the handle stays valid for `self`, and no scope leaves a method of `self`.
            context => unsafe { Scope::enter(self.library, context) },
        }
    }

    /// Runs `call` with the context current and the capture mode relaxed, and returns its output.
    fn call<T: Default>(&self, call: impl FnOnce(&Library, &mut T) -> Result<()>) -> Result<T> {
        let _scope = self.scope()?.relaxed()?;
        let mut output = T::default();
        call(self.library, &mut output)?;
        Ok(output)
    }

    /// The null and per-thread streams are those of the current context. Others need no scope.
    #[inline(always)]
    fn on<T>(&self, stream: Handle, call: impl FnOnce(&Library) -> Result<T>) -> Result<T> {
        if stream.0 > Handle::PER_THREAD.0 {
            return call(self.library);
        }
        let _scope = self.scope()?;
        call(self.library)
    }

    /// Out of line, so that a created stream does not pay for the scope's registers.
    #[inline(never)]
    fn is_default_outside_capture(&self, stream: Handle) -> bool {
        matches!(self.is_capturing(stream), Ok(false))
    }

    pub fn side(&self) -> Side {
        Side { cu: self.library, context: self.context() }
    }
}

/// Turns the result of a query into its answer.
fn is_ready(queried: Result<()>) -> Result<bool> {
    match queried {
        Ok(()) => Ok(true),
        Err(error) if error.is(codes::CUDA_ERROR_NOT_READY) => Ok(false),
        Err(error) => Err(error),
    }
}

impl Driver for Cuda {
    fn properties(&self) -> Properties {
        self.properties
    }

    fn resets(&self) -> u64 {
        self.resets.load(Ordering::Relaxed)
    }

    fn note_reset(&self) {
        self.resets.fetch_add(1, Ordering::Relaxed);
    }

    fn free_bytes(&self) -> Result<u64> {
        // SAFETY: the call only writes its two outputs.
        self.call(|cu, free| unsafe { cu.memory_info(free, &mut 0) }).map(|free| free as u64)
    }

    fn alloc(&self, memory: Memory, len: u64) -> Result<u64> {
        const ATTACH_GLOBAL: u32 = 1;
        // SAFETY: each call only writes its output.
        self.call(|cu, address| unsafe {
            match memory {
                Memory::Device => cu.alloc(address, len as usize),
                Memory::Managed => cu.alloc_managed(address, len as usize, ATTACH_GLOBAL),
                Memory::Pinned => pinned::alloc(cu, len as usize).map(|start| *address = start),
            }
        })
    }

    fn free(&self, memory: Memory, address: u64) -> Result<()> {
        // SAFETY: the trait's contract.
        self.call(|cu, ()| unsafe {
            match memory {
                Memory::Device | Memory::Managed => cu.free(address),
                Memory::Pinned => pinned::free(cu, address),
            }
        })
    }

    #[cfg(target_os = "linux")]
    fn address_limit(&self) -> u64 {
        unsafe extern "C" {
            safe fn getrlimit(resource: u32, limits: &mut [u64; 2]) -> i32;
        }
        const RLIMIT_AS: u32 = 9;
        let mut limits = [u64::MAX; 2];
        getrlimit(RLIMIT_AS, &mut limits);
        limits[0]
    }

    fn reserve_addresses(&self, len: u64) -> Result<u64> {
        // SAFETY: the call only writes `address`.
        self.call(|cu, address| unsafe { cu.reserve_addresses(address, len as usize, 0, 0, 0) })
    }

    fn free_addresses(&self, address: u64, len: u64) -> Result<()> {
        // SAFETY: the trait's contract.
        self.call(|cu, ()| unsafe { cu.free_addresses(address, len as usize) })
    }

    fn create_page(&self, len: u64, is_exportable: bool) -> Result<u64> {
        let plain = PageProperties::device(self.properties.ordinal);
        let properties = if is_exportable { plain.exportable(self.has_rdma) } else { plain };
        // SAFETY: the call only writes `page`.
        self.call(|cu, page| unsafe { cu.create_page(page, len as usize, &properties, 0) })
    }

    fn create_host_page(&self, len: u64) -> Result<u64> {
        let _scope = self.scope()?.relaxed()?;
        host_pages::create(self.library, self.properties.ordinal, len)
    }

    fn mappable_host_bytes(&self) -> Result<u64> {
        let Properties { ordinal, granularity, .. } = self.properties;
        // A global pool has no context of its own yet, so it uses the caller's, if there is one.
        let context = Some(self.context()).filter(|&it| it != 0).or_else(|| self.library.context());
        // SAFETY: the pool's context is alive, and so is the current one.
        let enter = |context| unsafe { Scope::enter(self.library, context) }?.relaxed();
        let _scope = context.filter(|&it| it != 0).map(enter).transpose()?;
        host_pages::mappable_bytes(self.library, ordinal, granularity.unwrap_or(1))
    }

    fn export_page(&self, page: u64) -> Result<i32> {
        // SAFETY: the trait's contract; the call only writes `descriptor`.
        self.call(|cu, descriptor| unsafe { cu.export_page(descriptor, page, FILE_DESCRIPTOR, 0) })
    }

    fn import_page(&self, descriptor: i32) -> Result<u64> {
        // SAFETY: the call only writes `page`, and refuses a descriptor that is not a page's.
        self.call(|cu, page| unsafe { cu.import_page(page, descriptor as usize, FILE_DESCRIPTOR) })
    }

    fn release_page(&self, page: u64) -> Result<()> {
        // SAFETY: the trait's contract.
        self.call(|cu, ()| unsafe { cu.release_page(page) })
    }

    fn map(&self, address: u64, len: u64, page: u64) -> Result<()> {
        // SAFETY: the trait's contract.
        self.call(|cu, ()| unsafe { cu.map(address, len as usize, 0, page, 0) })
    }

    fn unmap(&self, address: u64, len: u64) -> Result<()> {
        // SAFETY: the trait's contract.
        self.call(|cu, ()| unsafe { cu.unmap(address, len as usize) })
    }

    fn set_access(&self, address: u64, len: u64, ordinal: usize) -> Result<()> {
        // SAFETY: the trait's contract; one description is passed.
        self.call(|cu, ()| unsafe {
            cu.set_access(address, len as usize, &Access::read_write(ordinal), 1)
        })
    }

    fn retain_peer(&self, ordinal: usize) -> Result<Option<Peer>> {
        let primary = Primary::retain(ordinal)?;
        let (peer, peers) = (Peer { context: primary.context, ordinal }, &mut *self.peers.lock());
        if peers.iter().all(|known| known.ordinal != ordinal) {
            peers.push(primary);
        }
        Ok(Some(peer).filter(|peer| peer.context != self.context()))
    }

    fn enable_peer(&self, context: usize) -> Result<()> {
        // SAFETY: the trait's contract covers the other context, and `self` keeps its own alive.
        let enabled = unsafe {
            let _scope = Scope::enter(self.library, context)?.relaxed()?;
            self.library.enable_peer(self.context(), 0)
        };
        match enabled {
            Err(error) if error.is(codes::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) => Ok(()),
            other => other,
        }
    }

    #[inline(always)]
    fn is_capturing(&self, stream: Handle) -> Result<bool> {
        // SAFETY: the trait's contract.
        self.on(stream, |cu| unsafe { capture_status(cu, stream) })
    }

    #[inline(always)]
    fn stream_id(&self, stream: Handle) -> Result<u64> {
        let mut id = 0;
        // SAFETY: the trait's contract.
        self.on(stream, |cu| unsafe { cu.stream_id(stream.0, &mut id) })?;
        Ok(id)
    }

    fn is_outside_capture(&self, stream: Handle) -> bool {
        let mut status = 0;
        if stream.0 <= Handle::PER_THREAD.0 {
            return self.is_default_outside_capture(stream);
        }
        // SAFETY: the trait's contract.
        unsafe { self.library.is_capturing(stream.0, &mut status) }.is_ok() && status == 0
    }

    fn id_outside_capture(&self, stream: Handle) -> Option<u64> {
        let (mut status, mut id) = (0, 0);
        // SAFETY: the trait's contract.
        let known = unsafe {
            self.library.is_capturing(stream.0, &mut status).is_ok()
                && status == 0
                && self.library.stream_id(stream.0, &mut id).is_ok()
        };
        known.then_some(id)
    }

    fn peer_of(&self, stream: Handle) -> Result<Option<Peer>> {
        let (cu, mut context, mut green) = (self.library, 0, 0);
        // SAFETY: the trait's contract keeps the stream, and so its context, alive.
        unsafe {
            cu.stream_context(stream.0, &mut context)?;
            if context == self.context() {
                return Ok(None);
            }
            // A driver that lacks the call has no green contexts.
            let _ = cu.green_context(stream.0, &mut green);
        }
        // A green context shares the primary context's events, and a wait for that covers it.
        let ordinal = cu.device_of(context)?;
        let is_own = green != 0 && ordinal == self.properties.ordinal && self.is_primary;
        Ok((!is_own).then_some(Peer { context, ordinal }))
    }

    fn are_blocking_streams_idle(&self) -> Result<bool> {
        // SAFETY: the null stream is always alive.
        is_ready(self.call(|cu, ()| unsafe { cu.query_stream(Handle::NULL.0) }))
    }

    fn create_event(&self) -> Result<usize> {
        // SAFETY: the call only writes `event`.
        self.call(|cu, event| unsafe { cu.create_event(event, DISABLE_TIMING) })
    }

    fn create_named_event(&self) -> Result<(usize, EventName)> {
        let mut name = EventName([0; 64]);
        // SAFETY: the calls only write their outputs. An event that gets no name is given to nobody.
        let event = self.call(|cu, event| unsafe {
            cu.create_event(event, DISABLE_TIMING | INTERPROCESS)?;
            cu.name_event(&mut name, *event).inspect_err(|_| drop(cu.destroy_event(*event)))
        })?;
        Ok((event, name))
    }

    fn open_event(&self, name: EventName) -> Result<usize> {
        // SAFETY: the call only writes `event`.
        self.call(|cu, event| unsafe { cu.open_event(event, name) })
    }

    fn destroy_event(&self, event: usize) -> Result<()> {
        // SAFETY: the trait's contract.
        self.call(|cu, ()| unsafe { cu.destroy_event(event) })
    }

    fn record(&self, event: usize, stream: Handle) -> Result<()> {
        // SAFETY: the trait's contract.
        self.on(stream, |cu| unsafe { cu.record(event, stream.0) })
    }

    fn is_complete(&self, event: usize) -> Result<bool> {
        // SAFETY: the trait's contract.
        is_ready(self.call(|cu, ()| unsafe { cu.query(event) }))
    }

    fn host_wait(&self, event: usize) -> Result<()> {
        // SAFETY: the trait's contract.
        self.call(|cu, ()| unsafe { cu.host_wait(event) })
    }

    fn stream_wait(&self, stream: Handle, event: usize) -> Result<()> {
        // SAFETY: the trait's contract.
        self.on(stream, |cu| unsafe { cu.stream_wait(stream.0, event, 0) })
    }

    fn synchronize_stream(&self, stream: Handle) -> Result<()> {
        // SAFETY: the trait's contract.
        self.call(|cu, ()| unsafe { cu.synchronize_stream(stream.0) })
    }

    /// An event can only be recorded in its own context. So a new stream of this context waits for
    /// an event of the peer's, and nothing is left in a context that may end before the pool does.
    fn record_on_peer(&self, event: usize, stream: Handle, peer: Peer) -> Result<bool> {
        let (cu, mut theirs) = (self.library, 0);
        // SAFETY: the trait's contract keeps the stream, its context and `event` alive. The other
        // event is made here and not used after it is destroyed.
        unsafe {
            let _scope = Scope::enter(cu, peer.context)?;
            if capture_status(cu, stream)? {
                return Ok(false);
            }
            cu.create_event(&mut theirs, DISABLE_TIMING)?;
            let relay = || {
                cu.record(theirs, stream.0)?;
                if capture_status(cu, stream)? {
                    return Ok(false);
                }
                self.side().with_stream(|relay| {
                    cu.stream_wait(relay, theirs, 0).and_then(|()| cu.record(event, relay))
                })?;
                Ok(true)
            };
            let recorded = relay();
            cu.destroy_event(theirs).and(recorded)
        }
    }

    fn synchronize(&self, peer: Option<Peer>) -> Result<()> {
        let context = peer.map_or(self.context(), |peer| peer.context);
        // SAFETY: `self` keeps its own context alive, and the trait's contract covers a peer's.
        unsafe {
            let _scope = Scope::enter(self.library, context)?.relaxed()?;
            self.library.synchronize()
        }
    }

    fn capture(&self, stream: Handle) -> Result<Option<CaptureInfo>> {
        // SAFETY: the trait's contract.
        self.on(stream, |cu| unsafe { graphs::capture(cu, stream, true) })
    }

    fn capture_without_frontier(&self, stream: Handle) -> Result<Option<CaptureInfo>> {
        // SAFETY: the trait's contract.
        self.on(stream, |cu| unsafe { graphs::capture(cu, stream, false) })
    }

    fn abandon_capture(&self, stream: Handle) -> Result<()> {
        // SAFETY: the trait's contract.
        self.on(stream, |cu| unsafe { graphs::abandon(cu, stream) })
    }

    fn graph_nodes(&self, graph: usize) -> Result<Vec<usize>> {
        // SAFETY: the trait's contract.
        self.call(|cu, nodes| unsafe { graphs::nodes(cu, graph).map(|found| *nodes = found) })
    }

    fn node_parents(&self, node: usize) -> Result<Vec<usize>> {
        // SAFETY: the trait's contract.
        self.call(|cu, nodes| unsafe { graphs::parents(cu, node).map(|found| *nodes = found) })
    }

    fn add_wait_node(&self, graph: usize, event: usize, first: &[usize]) -> Result<()> {
        // SAFETY: the trait's contract, and both lists have as many nodes as the call is told.
        self.call(|cu, node| unsafe {
            cu.add_wait_node(node, graph, std::ptr::null(), 0, event)?;
            cu.add_edges(graph, vec![*node; first.len()].as_ptr(), first.as_ptr(), first.len())
        })
        .map(drop::<usize>)
    }

    fn add_record_node(
        &self,
        stream: Handle,
        graph: usize,
        event: usize,
        last: &[usize],
    ) -> Result<()> {
        const REPLACE: u32 = 1;
        // SAFETY: as above.
        self.call(|cu, node| unsafe {
            cu.add_record_node(node, graph, last.as_ptr(), last.len(), event)?;
            cu.set_frontier(stream.0, node, 1, REPLACE)
        })
        .map(drop::<usize>)
    }

    fn watch_graph(&self, graph: usize, ending: Arc<Ending>) -> Result<()> {
        // SAFETY: the trait's contract.
        self.call(|cu, ()| unsafe { graphs::watch(cu, graph, ending) })
    }

    fn pause(&self) {
        std::thread::sleep(std::time::Duration::from_micros(100));
    }

    fn transfer(
        &self,
        transfers: Vec<Transfer>,
        meanwhile: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        self.side().transfer(transfers, meanwhile)
    }

    fn read_into_pageable(&self, parts: Vec<(u64, &mut [u8])>) -> Result<()> {
        self.side().read_into_pageable(parts)
    }

    fn pin(&self, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the bytes are alive, and the caller unpins them before it frees them.
        self.call(|cu, ()| unsafe { cu.pin(bytes.as_mut_ptr().cast(), bytes.len(), 0) })
    }

    fn unpin(&self, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the bytes are alive.
        match self.call(|cu, ()| unsafe { cu.unpin(bytes.as_mut_ptr().cast()) }) {
            // A reset of the context has unpinned them.
            Err(error) if error.is(codes::CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED) => Ok(()),
            other => other,
        }
    }
}
