//! A correct CUDA program on the host model, which reports every race and misuse by itself.
//!
//! Each block is written as soon as it is allocated, so a block that was handed out too early races
//! with its last owner. Threads are pretended, so that a run can be repeated.

use std::sync::Arc;

use cuslab::model::model::{Fault, On, Touch};
use cuslab::model::{Handle, Hold, Memory, Owned, Sim, SimPool, SimStream, Users};
use cuslab::{Error, Strategy};

use super::setup::{PAGE, Setup};
use super::{Step, alignment, pick, size};

struct Stream {
    stream: SimStream,
    lease: Option<Hold<SimStream>>,
}

struct Live {
    address: u64,
    size: u64,
    /// `None` for a raw block.
    owned: Option<Owned<SimStream>>,
    /// The id of the stream that allocated it.
    home: Option<u64>,
    /// Recorded right after the first write.
    written: usize,
    readers: Vec<Hold<SimStream>>,
    capture: Option<u64>,
}

/// What a run has met.
#[derive(Default)]
pub struct Summary {
    pub calls: u64,
    pub failed_calls: Vec<&'static str>,
    pub driver_errors: usize,
    pub out_of_memory: usize,
    pub page_moves: u64,
    pub device_waits: u64,
    /// Whether it has left memory that only a wait for the whole context can bring back.
    unfenced: bool,
}

struct Program {
    setup: Setup,
    sim: Arc<Sim>,
    pool: SimPool,
    streams: Vec<Stream>,
    threads: Vec<u64>,
    blocks: Vec<Live>,
    allocations: u64,
    /// The capture in progress: where it began, and its graph.
    capture: Option<(On, u64)>,
    graphs: Vec<u64>,
    summary: Summary,
}

/// The first step chooses the settings.
pub fn run(strategy: Strategy, steps: &[Step], fault: Option<Fault>) -> Summary {
    let Some((&first, steps)) = steps.split_first() else {
        return Summary::default();
    };
    let setup = Setup::new(strategy, first);
    let sim = Sim::new(setup.capacity);
    sim.model().fault = fault;
    Sim::pretend_thread(Some(1));
    let mut summary = match setup.build(&sim) {
        Ok(pool) => {
            let mut program = Program::new(setup, pool);
            for &step in steps {
                program.step(step);
                program.check();
            }
            program.end()
        }
        Err(_) => Summary { driver_errors: 1, ..Summary::default() },
    };
    Sim::pretend_thread(None);
    summary.driver_errors += sim.reported.lock().len();
    let model = sim.model();
    assert_eq!(model.violations, [""; 0], "{setup:?}");
    summary.failed_calls = model.failed.clone();
    assert!(fault.is_some() || summary.driver_errors == 0);
    let stranded = setup.fences_every_free() && (summary.unfenced || fault.is_some());
    assert!(!(setup.fences_every_free() && model.calls.contains_key("cuCtxSynchronize")));
    if fault.is_none_or(|fault| !fault.for_good)
        && summary.failed_calls != ["cuEventDestroy"]
        && !stranded
    {
        assert_eq!(model.leaks(), [""; 0], "{setup:?}");
    }
    summary
}

impl Program {
    fn new(setup: Setup, pool: SimPool) -> Self {
        let sim = pool.sim.clone();
        let streams = [SimStream::null, SimStream::per_thread, SimStream::new, SimStream::new];
        Self {
            streams: streams.map(|new| Stream { stream: new(&sim), lease: None }).into(),
            threads: vec![1, 2],
            blocks: Vec::new(),
            allocations: 0,
            capture: None,
            graphs: Vec::new(),
            summary: Summary::default(),
            setup,
            sim,
            pool,
        }
    }

    fn step(&mut self, [kind, which, on, scale, detail, align]: Step) {
        let mut on = usize::from(on) % self.streams.len();
        if on == 0 && self.sim.model().is_capturing(self.streams[0].stream.on()).is_err() {
            on = 1;
        }
        let (stream, block) = (self.streams[on].stream.clone(), pick(which, self.blocks.len()));
        match (kind % 64, block) {
            (0..=19, _) => self.alloc(on, size(scale, detail), alignment(align), which),
            (20..=36, Some(at)) => self.free(at, &stream),
            (37..=42, Some(at)) => self.read(at, on),
            (43..=47, _) => self.sim.model().advance(which.into()),
            (48, _) => self.sim.model().advance_all(),
            (49, _) if !stream.is_capturing() => stream.synchronize(),
            (50..=52, _) if self.streams.len() < 8 => {
                self.streams.push(Stream { stream: SimStream::new(&self.sim), lease: None });
            }
            (53..=55, _) if on > 1 && !stream.is_capturing() => drop(self.streams.remove(on)),
            (56, _) => self.streams[on].lease = None,
            (57..=58, _) => self.switch_thread(which),
            (59, _) => drop(self.tolerate(self.pool.core.trim())),
            (60..=61, _) if self.setup.memory == Memory::Device => self.capture(on, which),
            (62..=63, _) => self.use_graph(&stream, which),
            _ => {}
        }
    }

    /// Lets through the errors that the program has provoked.
    fn tolerate<T>(&mut self, result: Result<T, Error>) -> Option<T> {
        match &result {
            Ok(_) => {}
            Err(Error::OutOfMemory(_)) => self.summary.out_of_memory += 1,
            Err(Error::Driver { .. }) if self.has_failed() => self.summary.driver_errors += 1,
            Err(error) => panic!("{error}"),
        }
        result.ok()
    }

    fn has_failed(&self) -> bool {
        !self.sim.model().failed.is_empty()
    }

    fn lease(&mut self, on: usize) -> Hold<SimStream> {
        let Stream { stream, lease } = &mut self.streams[on];
        lease.get_or_insert_with(|| self.pool.lease(stream)).clone()
    }

    fn alloc(&mut self, on: usize, size: u64, align: u64, which: u8) {
        let (stream, raw) = (self.streams[on].stream.clone(), which.is_multiple_of(2));
        let owned = |owned: Owned<SimStream>| (owned.address(), Some(owned));
        let result = match self.setup.memory {
            Memory::Pinned => {
                Hold::host(&self.pool.core, stream.clone()).alloc(size, align).map(owned)
            }
            Memory::Device if raw => self
                .pool
                .core
                .alloc_raw(size, align, stream.handle())
                .map(|address| (address, None)),
            _ => self.lease(on).alloc(size, align).map(owned),
        };
        if let Err(error @ Error::OutOfMemory(_)) = &result {
            assert!(!self.must_fit(size, align), "{error} with {:?}", self.setup);
        }
        let Some((address, owned)) = self.tolerate(result) else {
            return;
        };
        assert_eq!(address % align.max(256), 0);
        let apart =
            |other: &Live| other.address + other.size <= address || address + size <= other.address;
        assert!(self.blocks.iter().all(apart), "{address:#x} overlaps a live block");

        if self.setup.memory != Memory::Device {
            self.sim.model().host_access(Touch::write(address, size));
        }
        let written = self.sim.model().create_event();
        let readers = Vec::from_iter(
            owned
                .as_ref()
                .filter(|_| !stream.is_capturing())
                .and_then(|owned| self.first_writer(owned, which)),
        );
        if self.setup.memory != Memory::Pinned {
            let writer = readers.first().map_or(&stream, |lease| &lease.payload);
            writer.write(address, size);
            self.sim.model().record(written, writer.on()).unwrap();
        }
        let (capture, home) = (self.capture_of(&stream), self.id(&stream));
        self.blocks.push(Live { address, size, owned, home, written, readers, capture });
        self.allocations += 1;
    }

    /// Sometimes gives another stream, which has waited for the block's earlier owners alone.
    fn first_writer(&mut self, block: &Owned<SimStream>, which: u8) -> Option<Hold<SimStream>> {
        let on = usize::from(which / 2 % 16);
        let stream =
            &self.streams.get(on).filter(|other| on > 1 && !other.stream.is_capturing())?.stream;
        let (ticket, handle) = (block.earlier_owners()?, stream.handle());
        let waited = (ticket.fence(&self.pool.core.driver, None))
            .and_then(|_| ticket.wait_with(|event| event.stream_wait(handle)));
        self.tolerate(waited)?.then(|| self.lease(on))
    }

    /// Whether the pages that hold no live byte are enough, by a count that errs towards no.
    fn must_fit(&self, size: u64, align: u64) -> bool {
        let pages =
            |block: &Live| block.address / PAGE..=(block.address + block.size * 9 / 8 + 256) / PAGE;
        let used: std::collections::HashSet<u64> = self.blocks.iter().flat_map(pages).collect();
        let needed = (used.len() as u64 + (size + align).div_ceil(PAGE)) * PAGE;
        let plain = self.setup.mapped && !self.setup.guards && !self.has_failed();
        let stranded = self.summary.unfenced && self.setup.fences_every_free();
        let graphs = self.sim.model().graph_count() > 0
            || self.blocks.iter().any(|block| block.capture.is_some());
        plain && !graphs && !stranded && needed <= self.setup.limit.unwrap_or(self.setup.capacity)
    }

    fn id(&self, stream: &SimStream) -> Option<u64> {
        (!stream.is_capturing()).then(|| self.sim.model().stream_id(stream.on()).unwrap())
    }

    fn capture_of(&self, stream: &SimStream) -> Option<u64> {
        self.capture.filter(|_| stream.is_capturing()).map(|(_, graph)| graph)
    }

    /// Reads a block on any stream. A stream that reads a block of the open capture joins it.
    fn read(&mut self, at: usize, on: usize) {
        let (stream, block) = (self.streams[on].stream.clone(), &self.blocks[at]);
        let legal = match block.capture {
            Some(graph) => on > 1 && self.capture.is_some_and(|(_, open)| open == graph),
            None => !stream.is_capturing(),
        };
        if !legal {
            return;
        }
        let (address, size) = (block.address, block.size);
        self.summary.unfenced |= block.owned.is_none();
        self.sim.model().stream_wait(stream.on(), block.written).unwrap();
        if block.owned.is_some() {
            let lease = self.lease(on).renew(None);

            self.blocks[at].readers.push(lease);
        } else if self
            .tolerate(self.pool.core.record_stream_raw(address, stream.handle()))
            .is_none()
        {
            return;
        }
        stream.read(address, size);
    }

    fn free(&mut self, at: usize, stream: &SimStream) {
        let Live { address, owned, home, written, readers, .. } = self.blocks.swap_remove(at);
        self.summary.unfenced |= owned.is_none() && home != self.id(stream);
        self.sim.model().destroy_event(written).unwrap();
        match owned {
            Some(_) if readers.is_empty() => {}
            Some(mut owned) => {
                let lanes = readers.iter().map(|reader| &reader.lane).collect();
                let captured = readers
                    .iter()
                    .map(|reader| reader.payload.is_capturing().then_some(reader.name))
                    .collect();
                self.tolerate(owned.free(Users { lanes, captured, ..Users::default() }));
            }
            None => {
                if self.tolerate(self.pool.core.free_raw(address, stream.handle())).is_none() {
                    // The failed call may or may not have taken the block.
                    let _ = self.pool.core.free_raw(address, stream.handle());
                }
            }
        }
    }

    fn switch_thread(&mut self, which: u8) {
        let at = usize::from(which % 2);
        let ended = On { handle: Handle::PER_THREAD.0, thread: self.threads[at] };
        if which > 192 && self.capture.is_none() {
            self.sim.model().destroy_stream(ended).unwrap();
            self.threads[at] += 2;
        }
        Sim::pretend_thread(Some(self.threads[at]));
    }

    /// Begins or ends a capture. It begins with an allocation, or the pool could not know of it.
    fn capture(&mut self, on: usize, which: u8) {
        if self.capture.is_some() {
            return self.end_capture();
        }
        let origin = self.streams[on].stream.on();
        // A fault may hide the capture of a stream that the pool cannot ask.
        let is_seen =
            self.sim.model().fault.is_none() || on == 1 || self.streams[on].lease.is_some();
        if on > 0 && is_seen {
            self.summary.unfenced = true;
            self.sim.model().begin_capture(origin).unwrap();
            self.capture =
                self.sim.model().capture_info(origin).unwrap().map(|(graph, _)| (origin, graph));
            self.alloc(on, 4096, 1, which);
        }
    }

    fn end_capture(&mut self) {
        if let Some((origin, _)) = self.capture.take() {
            self.graphs.push(self.sim.model().end_capture(origin).unwrap());
        }
    }

    fn use_graph(&mut self, stream: &SimStream, which: u8) {
        match pick(which, self.graphs.len()) {
            Some(at) if which > 128 => {
                self.sim.model().destroy_graph(self.graphs.remove(at)).unwrap()
            }
            Some(at) if !stream.is_capturing() => {
                self.sim.model().launch_graph(self.graphs[at], stream.on()).unwrap()
            }
            _ => {}
        }
    }

    fn check(&self) {
        assert_eq!(self.sim.model().violations, [""; 0], "{:?}", self.setup);
        if self.has_failed() {
            return;
        }
        let stats = self.pool.core.validate();
        assert_eq!(
            stats.live_bytes as u64,
            self.blocks.iter().map(|block| block.size).sum::<u64>()
        );
        assert_eq!(stats.allocations, self.allocations);
        assert!(stats.peak_live_bytes >= stats.live_bytes);
        assert!(stats.peak_held_bytes as u64 <= self.setup.limit.unwrap_or(u64::MAX));
        let memory = &self.sim.model().memory;
        if !self.setup.pass_through {
            assert_eq!(
                (stats.held_bytes as u64, stats.peak_held_bytes as u64),
                (memory.held, memory.peak_held)
            );
        }
    }

    /// Frees everything while the device is still at work, and drops the pool.
    fn end(mut self) -> Summary {
        self.summary.calls = self.sim.model().call_count();
        self.sim.model().fault.take_if(|fault| !fault.for_good);
        self.end_capture();
        while !self.blocks.is_empty() {
            self.free(0, &SimStream::null(&self.sim));
        }
        for graph in std::mem::take(&mut self.graphs) {
            self.sim.model().destroy_graph(graph).unwrap();
            self.sim.model().advance_all();
        }
        if self.sim.model().graph_count() > 0 {
            self.sim.model().advance_all();
        }
        self.check();
        self.summary.page_moves = self.pool.core.stats().page_moves;
        self.summary.device_waits =
            self.sim.model().calls.get("cuStreamWaitEvent").copied().unwrap_or(0);
        self.summary
    }
}
