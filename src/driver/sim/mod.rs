//! The host model as a [`Driver`], so that the same pool runs with no GPU.

pub mod model;

use std::cell::Cell;

use super::ending::Task;
use super::{
    CaptureInfo, Driver, Ending, EventName, Handle, Memory, Peer, Properties, Transfer, this_thread,
};
use crate::error::{Error, Result};
use crate::sync::{Arc, AtomicBool, Mutex, MutexGuard, Ordering, per_thread};
use model::{Code, GRANULARITY, Kind, Model, On, Outcome, Touch};

per_thread! {
    static PRETENDED: Cell<Option<u64>> = Cell::new(None);
}

pub struct Sim {
    model: Mutex<Model>,
    properties: Properties,
    /// The errors that drops have reported, which cudarc would keep in its context.
    pub reported: Mutex<Vec<Error>>,
    /// What a real driver would have printed.
    pub told: Mutex<Vec<String>>,
    /// Whether the ends of the graphs that are captured from now on wait for [`Self::catch_up`].
    pub is_late: AtomicBool,
    late: Arc<Mutex<Vec<Task>>>,
}

impl Sim {
    /// A device of `capacity` bytes that can do everything.
    pub fn new(capacity: u64) -> Arc<Self> {
        Self::with(capacity, |_| {})
    }

    pub fn with(capacity: u64, change: impl FnOnce(&mut Properties)) -> Arc<Self> {
        let mut properties = Properties {
            ordinal: 0,
            total_bytes: capacity,
            granularity: Some(GRANULARITY),
            concurrent_managed_access: true,
            can_export: true,
        };
        change(&mut properties);
        Arc::new(Self {
            model: Mutex::new(Model::new(capacity)),
            properties,
            reported: Mutex::default(),
            told: Mutex::default(),
            is_late: AtomicBool::new(false),
            late: Arc::default(),
        })
    }

    pub fn model(&self) -> MutexGuard<'_, Model> {
        self.model.lock()
    }

    /// Does what the real driver and the pool do on other threads when graphs have ended.
    pub fn catch_up(&self) {
        let tasks = std::mem::take(&mut *self.late.lock());
        tasks.into_iter().for_each(|task| task());
    }

    /// Makes the calling thread count as another one, until it is told otherwise.
    pub fn pretend_thread(thread: Option<u64>) {
        PRETENDED.with(|pretended| pretended.set(thread));
    }

    pub fn on(&self, stream: Handle) -> On {
        On { handle: stream.0, thread: self.thread() }
    }

    fn call<T>(
        &self,
        call: &'static str,
        body: impl FnOnce(&mut Model) -> Outcome<T>,
    ) -> Result<T> {
        self.model().enter(call).and_then(body).map_err(|code| Error::driver(call, code as u32))
    }

    fn access(&self, touch: Touch, change: impl FnOnce(&mut model::Memory)) -> Result<()> {
        self.call("cuMemcpyAsync", |model| {
            model.host_access(touch);
            change(&mut model.memory);
            Ok(())
        })
    }
}

impl Driver for Sim {
    fn properties(&self) -> Properties {
        self.properties
    }

    fn free_bytes(&self) -> Result<u64> {
        self.call("cuMemGetInfo", |model| {
            Ok(model.memory.capacity.saturating_sub(model.memory.used))
        })
    }

    fn alloc(&self, memory: Memory, len: u64) -> Result<u64> {
        let kind = match memory {
            Memory::Device => Kind::Device,
            Memory::Pinned => Kind::Pinned,
            Memory::Managed => Kind::Managed,
        };
        self.call("cuMemAlloc", |model| model.memory.alloc(kind, len, None))
    }

    fn free(&self, _memory: Memory, address: u64) -> Result<()> {
        self.call("cuMemFree", |model| model.free(address))
    }

    fn reserve_addresses(&self, len: u64) -> Result<u64> {
        self.call("cuMemAddressReserve", |model| model.memory.reserve(len))
    }

    fn free_addresses(&self, address: u64, len: u64) -> Result<()> {
        self.call("cuMemAddressFree", |model| {
            model.with_memory(|memory| memory.unreserve(address, len))
        })
    }

    fn create_page(&self, len: u64, is_exportable: bool) -> Result<u64> {
        self.call("cuMemCreate", |model| model.memory.create(len, is_exportable))
    }

    fn create_host_page(&self, len: u64) -> Result<u64> {
        self.call("cuMemCreate", |model| model.memory.create_on_host(len))
    }

    fn mappable_host_bytes(&self) -> Result<u64> {
        let bytes = Some(self.model().memory.host_capacity).filter(|&bytes| bytes > 0);
        bytes.ok_or_else(|| Error::Unsupported("the device cannot map host pages".into()))
    }

    fn export_page(&self, page: u64) -> Result<i32> {
        self.call("cuMemExportToShareableHandle", |model| {
            model.with_memory(|memory| memory.export(page))
        })
    }

    fn import_page(&self, descriptor: i32) -> Result<u64> {
        self.call("cuMemImportFromShareableHandle", |model| model.memory.import(descriptor))
    }

    fn release_page(&self, page: u64) -> Result<()> {
        self.call("cuMemRelease", |model| model.with_memory(|memory| memory.release(page)))
    }

    fn map(&self, address: u64, len: u64, page: u64) -> Result<()> {
        self.call("cuMemMap", |model| model.with_memory(|memory| memory.map(address, len, page)))
    }

    fn unmap(&self, address: u64, len: u64) -> Result<()> {
        self.call("cuMemUnmap", |model| model.unmap(address, len))
    }

    fn set_access(&self, address: u64, len: u64, ordinal: usize) -> Result<()> {
        self.call("cuMemSetAccess", |model| {
            model.with_memory(|memory| memory.set_access(address, len, ordinal))
        })
    }

    /// A context of the model is its device's ordinal.
    fn enable_peer(&self, context: usize) -> Result<()> {
        self.call("cuCtxEnablePeerAccess", |model| {
            model.memory.peers |= 1 << context;
            Ok(())
        })
    }

    fn is_capturing(&self, stream: Handle) -> Result<bool> {
        self.call("cuStreamIsCapturing", |model| match model.is_capturing(self.on(stream)) {
            Err(Code::CaptureImplicit) => Ok(true),
            other => other,
        })
    }

    fn stream_id(&self, stream: Handle) -> Result<u64> {
        self.call("cuStreamGetId", |model| model.stream_id(self.on(stream)))
    }

    fn peer_of(&self, stream: Handle) -> Result<Option<Peer>> {
        let ordinal = self.call("cuStreamGetCtx", |model| model.stream_device(self.on(stream)))?;
        Ok((ordinal != 0).then_some(Peer { context: ordinal, ordinal }))
    }

    fn are_blocking_streams_idle(&self) -> Result<bool> {
        self.call("cuStreamQuery", |model| model.query_stream(self.on(Handle::NULL)))
    }

    fn thread(&self) -> u64 {
        PRETENDED.with(Cell::get).unwrap_or_else(this_thread)
    }

    fn tell(&self, news: &str) {
        self.told.lock().push(news.into());
    }

    fn report(&self, error: Error) {
        self.reported.lock().push(error);
    }

    fn create_event(&self) -> Result<usize> {
        self.call("cuEventCreate", |model| Ok(model.create_event()))
    }

    fn create_named_event(&self) -> Result<(usize, EventName)> {
        let event = self.create_event()?;
        Ok((event, EventName(model::event_name(event))))
    }

    fn open_event(&self, name: EventName) -> Result<usize> {
        self.call("cuIpcOpenEventHandle", |model| model.open_event(name.0))
    }

    fn destroy_event(&self, event: usize) -> Result<()> {
        self.call("cuEventDestroy", |model| model.destroy_event(event))
    }

    fn record(&self, event: usize, stream: Handle) -> Result<()> {
        self.call("cuEventRecord", |model| model.record(event, self.on(stream)))
    }

    fn is_complete(&self, event: usize) -> Result<bool> {
        self.call("cuEventQuery", |model| model.query(event))
    }

    fn host_wait(&self, event: usize) -> Result<()> {
        self.call("cuEventSynchronize", |model| model.host_wait(event))
    }

    fn stream_wait(&self, stream: Handle, event: usize) -> Result<()> {
        self.call("cuStreamWaitEvent", |model| model.stream_wait(self.on(stream), event))
    }

    fn record_on_peer(&self, event: usize, stream: Handle, _peer: Peer) -> Result<bool> {
        Ok(!self.is_capturing(stream)? && self.record(event, stream).map(|()| true)?)
    }

    fn synchronize_stream(&self, stream: Handle) -> Result<()> {
        self.call("cuStreamSynchronize", |model| model.synchronize_stream(self.on(stream)))
    }

    fn synchronize(&self, peer: Option<Peer>) -> Result<()> {
        self.call("cuCtxSynchronize", |model| model.synchronize(peer.map_or(0, |it| it.ordinal)))
    }

    fn capture(&self, stream: Handle) -> Result<Option<CaptureInfo>> {
        let info =
            self.call("cuStreamGetCaptureInfo", |model| model.capture_info(self.on(stream)))?;
        Ok(info.map(|(id, frontier)| CaptureInfo { id, graph: id as usize, frontier }))
    }

    fn node_parents(&self, node: usize) -> Result<Vec<usize>> {
        self.call("cuGraphNodeGetDependencies", |model| model.node_parents(node))
    }

    fn capture_without_frontier(&self, stream: Handle) -> Result<Option<CaptureInfo>> {
        Ok(self.capture(stream)?.map(|info| CaptureInfo { frontier: Vec::new(), ..info }))
    }

    fn abandon_capture(&self, stream: Handle) -> Result<()> {
        self.call("cuStreamEndCapture", |model| match model.is_capturing(self.on(stream))? {
            true => model.end_capture(self.on(stream)).and_then(|graph| model.destroy_graph(graph)),
            false => Ok(()),
        })
    }

    fn graph_nodes(&self, graph: usize) -> Result<Vec<usize>> {
        self.call("cuGraphGetNodes", |model| model.graph_nodes(graph as u64))
    }

    fn add_wait_node(&self, graph: usize, event: usize, first: &[usize]) -> Result<()> {
        self.call("cuGraphAddEventWaitNode", |model| model.wait_before(graph as u64, event, first))
    }

    fn add_record_node(&self, _: Handle, graph: usize, event: usize, last: &[usize]) -> Result<()> {
        self.call("cuGraphAddEventRecordNode", |model| {
            model.record_after(graph as u64, event, last)
        })
    }

    fn watch_graph(&self, graph: usize, ending: Arc<Ending>) -> Result<()> {
        let (late, is_late) = (self.late.clone(), self.is_late.load(Ordering::Relaxed));
        let destructor = Box::new(move || {
            let announce = move || ending.announce();
            let task: Option<Task> = match is_late {
                true => Some(Box::new(move || announce().into_iter().for_each(|task| task()))),
                false => announce(),
            };
            late.lock().extend(task);
        });
        self.call("cuUserObjectCreate", |model| model.on_graph_end(graph as u64, destructor))
    }

    fn pause(&self) {
        self.catch_up();
    }

    fn transfer(
        &self,
        transfers: Vec<Transfer>,
        meanwhile: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        // The transfers come last, so that `meanwhile` cannot take away their memory unnoticed.
        meanwhile()?;
        transfers.into_iter().try_for_each(|transfer| match transfer {
            Transfer::Read(at, to) => {
                self.access(Touch::read(at, to.len() as u64), |memory| memory.read(at, to))
            }
            Transfer::Write(at, from) => {
                self.access(Touch::write(at, from.len() as u64), |memory| memory.write(at, from))
            }
            Transfer::Copy(to, from, len) => {
                let mut bytes = vec![0; len as usize];
                self.transfer_one(Transfer::Read(from, &mut bytes))?;
                self.transfer_one(Transfer::Write(to, &bytes))
            }
            Transfer::Fill(at, len, byte) => {
                self.access(Touch::write(at, len), |memory| memory.fill(at, len, byte))
            }
        })
    }

    fn read_into_pageable(&self, parts: Vec<(u64, &mut [u8])>) -> Result<()> {
        parts.into_iter().try_for_each(|(at, to)| self.transfer_one(Transfer::Read(at, to)))
    }

    fn pin(&self, bytes: &mut [u8]) -> Result<()> {
        let (start, len) = (bytes.as_ptr().addr() as u64, bytes.len() as u64);
        self.call("cuMemHostRegister", |model| model.with_memory(|memory| memory.pin(start, len)))
    }

    fn unpin(&self, bytes: &mut [u8]) -> Result<()> {
        let start = bytes.as_ptr().addr() as u64;
        self.call("cuMemHostUnregister", |model| model.with_memory(|memory| memory.unpin(start)))
    }
}
