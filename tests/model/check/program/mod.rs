//! A correct CUDA program on the host model, which reports every race and misuse by itself.
//!
//! Each block is written as soon as it is allocated, so a block that was handed out too early races
//! with its last owner. Threads are pretended, so that a run can be repeated. Every call of the
//! pool goes through the oracle, which checks rules 2 and 3.

mod blocks;
mod controls;
mod dedicated;
mod graphs;
mod sleep;

use std::ops::Range;
use std::sync::Arc;

use cuslab::model::model::{Fault, On};
use cuslab::model::{Handle, Memory, Sim, SimStream};
use cuslab::{Error, Strategy};

use super::rules::{Oracle, Reached, Rules};
use super::setup::Setup;
use super::subject::{Lease, Subject};
use super::{Step, alignment, pick, scaled_size, size};
use blocks::{LABEL, Live};
use dedicated::Foreign;
use graphs::Graph;

struct Stream {
    stream: SimStream,
    /// A lease, and whether it was made outside a capture, where the pool can ask for the id.
    lease: Option<(Lease, bool)>,
}

/// What a run has met.
#[derive(Default)]
pub struct Summary {
    pub calls: u64,
    pub failed_calls: Vec<&'static str>,
    pub driver_errors: usize,
    pub out_of_memory: usize,
    pub page_moves: u64,
    /// Captures that have ended with pages of an earlier graph.
    pub shared_graphs: u64,
    /// New limits that made the pool give memory back.
    pub lowered_limits: u64,
    pub resizes: u64,
    pub shared_blocks: u64,
    pub sleeps: u64,
    pub failed_wakes: u64,
    pub reached: Reached,
    /// Whether it has asked for a sleep, which waits for the whole context under any settings.
    has_slept: bool,
    /// Whether it has left memory that only a wait for the whole context can bring back.
    unfenced: bool,
}

struct Program {
    setup: Setup,
    sim: Arc<Sim>,
    subject: Subject,
    oracle: Oracle,
    streams: Vec<Stream>,
    threads: Vec<u64>,
    blocks: Vec<Live>,
    allocations: u64,
    /// The capture in progress: where it began, and its graph.
    capture: Option<(On, u64)>,
    graphs: Vec<Graph>,
    foreign: Vec<Foreign>,
    /// The address and the physical bytes of each shared block so far.
    shared_pages: Vec<(u64, Range<u64>)>,
    /// Whether faults have kept the pool from waking, which ends the program.
    is_left_asleep: bool,
    summary: Summary,
}

/// Rules 2 and 3 are promises about a driver that works, so a fault leaves only rule 1.
pub fn run(strategy: Strategy, steps: &[Step], fault: Option<Fault>) -> Summary {
    run_with(if fault.is_some() { Rules::FIRST } else { Rules::ALL }, strategy, steps, fault)
}

/// The first step chooses the settings.
pub fn run_with(rules: Rules, strategy: Strategy, steps: &[Step], fault: Option<Fault>) -> Summary {
    let Some((&first, steps)) = steps.split_first() else {
        return Summary::default();
    };
    // The step's first byte has bits to spare.
    let overflow = if first[0] >= 192 { 1 + first[0] / 8 % 8 * 3 } else { 0 };
    let setup = Setup::new(strategy, first, fault.is_none()).with_overflow(overflow);
    let sim = Sim::new(setup.capacity);
    sim.model().fault = fault;
    Sim::pretend_thread(Some(1));
    let mut oracle = Oracle::new(&sim, setup, rules);
    let mut summary = match oracle.never_waits("a new pool", || Subject::new(&sim, &setup)) {
        Ok(subject) => {
            let mut program = Program::new(setup, sim.clone(), subject, oracle);
            // A snapshot of a large pool costs more than many steps.
            let period = if setup.scale > 1 { 8 } else { 1 };
            for (index, &step) in steps.iter().enumerate() {
                program.step(step);
                if program.is_left_asleep {
                    break;
                }
                program.check_rules();
                if index % period == 0 {
                    program.check_statistics();
                }
            }
            program.end()
        }
        Err(_) => Summary { driver_errors: 1, ..Summary::default() },
    };
    // The last graphs outlive the pool.
    let graphs = sim.model().graph_ids();
    for graph in graphs {
        while sim.model().graph_references(graph) > 0 {
            sim.model().destroy_graph(graph).unwrap();
        }
        sim.model().advance_all();
        sim.catch_up();
    }
    Sim::pretend_thread(None);
    summary.driver_errors += sim.reported.lock().len();
    let model = sim.model();
    assert_eq!(model.violations, [""; 0], "{setup:?}");
    summary.failed_calls = model.failed.clone();
    assert!(fault.is_some() || summary.driver_errors == 0);
    let stranded = setup.fence_every_free && (summary.unfenced || fault.is_some());
    let may_synchronize = !setup.fence_every_free || summary.has_slept;
    assert!(may_synchronize || !model.calls.contains_key("cuCtxSynchronize"));
    if fault.is_none_or(|fault| !fault.for_good)
        && !matches!(summary.failed_calls[..], ["cuEventDestroy" | "cuMemHostUnregister"])
        && !stranded
    {
        assert_eq!(model.leaks(), [""; 0], "{setup:?}");
    }
    summary
}

impl Program {
    fn new(setup: Setup, sim: Arc<Sim>, subject: Subject, oracle: Oracle) -> Self {
        let streams = [SimStream::null, SimStream::per_thread, SimStream::new, SimStream::new];
        Self {
            streams: streams.map(|new| Stream { stream: new(&sim), lease: None }).into(),
            threads: vec![1, 2],
            blocks: Vec::new(),
            allocations: 0,
            capture: None,
            graphs: Vec::new(),
            foreign: Vec::new(),
            shared_pages: Vec::new(),
            is_left_asleep: false,
            summary: Summary::default(),
            setup,
            sim,
            subject,
            oracle,
        }
    }

    fn step(&mut self, step: Step) {
        let [kind, which, on, scale, detail, align] = step;
        let block = pick(which, self.blocks.len());
        let mut on = usize::from(on) % self.streams.len();
        // Most programs free a block on the stream that allocated it.
        if matches!(kind % 64, 20..=36) && scale % 4 > 0 {
            on = block.and_then(|at| self.home_of(at)).unwrap_or(on);
        }
        if on == 0 && !self.can_use_null_stream() {
            on = 1;
        }
        let stream = self.streams[on].stream.clone();
        match (kind % 64, block) {
            _ if kind % 128 == 126 => self.churn(on, step),
            _ if kind % 128 == 125 && self.setup.memory == Memory::Device => {
                self.capture_step(on, step)
            }
            (0, _) if self.setup.is_server => self.sleep(on, which, detail),
            (8..=15, _) if self.setup.is_server => self.use_dedicated(on, step),
            (16..=19, _) if self.setup.is_steered => self.steer(which, detail),
            (0..=19, _) => {
                let size = scaled_size(scale, detail, self.setup.scale);
                self.alloc(on, size, alignment(align), which);
            }
            (20..=36, Some(at)) => self.free(at, &stream, detail % 2 == 1),
            (37..=41, Some(at)) => self.read(at, on, detail % 4 == 3),
            (42..=43, _) if !stream.is_capturing() => self.work_long(&stream, which),
            (44..=47, _) => self.sim.model().advance(which.into()),
            (48, _) => self.sim.model().advance_all(),
            (49, _) if !stream.is_capturing() => stream.synchronize(),
            (50..=52, _) if self.streams.len() < 8 => {
                self.streams.push(Stream { stream: SimStream::new(&self.sim), lease: None });
            }
            (53..=55, _) if on > 1 && !stream.is_capturing() => {
                self.drop_lease(on);
                self.oracle.abandon(self.id(&stream));
                self.streams.remove(on);
            }
            (56, _) => self.drop_lease(on),
            (57..=58, _) => self.switch_thread(which),
            (59, _) => self.trim(0),
            (60..=61, _) if self.setup.memory == Memory::Device => self.capture(on, which),
            (62..=63, _) => self.use_graph(&stream, which, detail),
            _ => {}
        }
    }

    /// Allocates and frees up to three sizes on one stream, until it has earned an allowance. A run
    /// with a fault leaves this out, since such a run is repeated for each of its driver calls.
    fn churn(&mut self, on: usize, [_, which, _, scale, detail, pace]: Step) {
        let stream = self.streams[on].stream.clone();
        if stream.is_capturing() || self.sim.model().fault.is_some() {
            return;
        }
        // Guards make each free slow.
        let is_short = self.setup.tiny_tuning || self.setup.guards;
        let (sizes, frees) = (1 + pace % 3, if is_short { 12 } else { 300 });
        // The host can reuse only what has finished, so there the device must keep up.
        let keeps_up = pace >= 192 || self.setup.memory != Memory::Device;
        let (others, is_async) = (self.blocks.len(), which & 2 != 0);
        for _ in 0..frees / u32::from(sizes) {
            let mut sizes = (0..sizes).map(|index| size(scale.wrapping_sub(index), detail));
            let served = sizes.all(|size| self.alloc(on, size, 1, which % 2));
            while self.blocks.len() > others {
                self.free(others, &stream, is_async);
            }
            if !served {
                return;
            }
            if keeps_up {
                stream.synchronize();
            }
        }
    }

    /// Queues work that touches no block, mostly after a synchronisation that the pool cannot see.
    /// A fence from now on says nothing about the stream's earlier frees for a long time.
    fn work_long(&mut self, stream: &SimStream, which: u8) {
        if which < 192 {
            stream.synchronize();
        }
        for _ in 0..4 {
            self.sim.model().launch(stream.on(), &[], None).unwrap();
        }
    }

    fn drop_lease(&mut self, on: usize) {
        let lease = self.streams[on].lease.take();
        self.oracle.never_waits("the drop of a lease", || drop(lease));
    }

    /// Lets through the errors that the program has provoked.
    fn tolerate<T>(&mut self, result: Result<T, Error>) -> Option<T> {
        match &result {
            Ok(_) => {}
            Err(Error::OutOfMemory(_)) => self.summary.out_of_memory += 1,
            // A refusal of addresses is reported as a limit of the device.
            Err(Error::Driver { .. } | Error::Unsupported(_)) if self.has_failed() => {
                self.summary.driver_errors += 1
            }
            Err(error) => panic!("{error}"),
        }
        result.ok()
    }

    fn has_failed(&self) -> bool {
        !self.sim.model().failed.is_empty()
    }

    fn can_use_null_stream(&self) -> bool {
        self.sim.model().is_capturing(self.streams[0].stream.on()).is_ok()
    }

    fn id(&self, stream: &SimStream) -> u64 {
        self.sim.model().id(stream.on()).unwrap()
    }

    fn capture_of(&self, stream: &SimStream) -> Option<u64> {
        self.capture.filter(|_| stream.is_capturing()).map(|(_, graph)| graph)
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

    fn check_rules(&mut self) {
        assert_eq!(self.sim.model().violations, [""; 0], "{:?}", self.setup);
        self.oracle.check_budget();
        self.check_foreign_reach();
    }

    fn check_statistics(&mut self) {
        if self.has_failed() {
            return;
        }
        let stats = self.oracle.read_statistics(|| self.subject.validate());
        assert_eq!(
            stats.live_bytes as u64,
            self.blocks.iter().map(|block| block.size).sum::<u64>()
        );
        assert_eq!(stats.allocations, self.allocations);
        assert!(stats.peak_live_bytes >= stats.live_bytes);
        let held = if self.setup.is_steered { stats.held_bytes } else { stats.peak_held_bytes };
        assert!(held as u64 <= self.setup.limit.unwrap_or(u64::MAX));
        assert_eq!(stats.limit.map(|limit| limit as u64), self.setup.limit);
        let labelled = self.blocks.iter().filter(|it| self.setup.is_steered && it.is_from_lease());
        assert_eq!(
            stats.live_bytes_by_label.get(LABEL).map_or(0, |&live| live as u64),
            labelled.map(|block| block.size).sum::<u64>()
        );
        let memory = &self.sim.model().memory;
        if !self.setup.pass_through {
            assert_eq!(
                (stats.held_bytes as u64, stats.peak_held_bytes as u64),
                (memory.held, memory.peak_held)
            );
            assert_eq!(stats.overflow_bytes as u64, memory.on_host);
            assert!(memory.peak_on_host <= self.setup.overflow);
        }
    }

    /// Frees everything while the device is still at work, and drops the pool.
    fn end(mut self) -> Summary {
        self.summary.calls = self.sim.model().call_count();
        self.end_capture(false);
        self.destroy_graphs_before_the_pool();
        self.sim.model().fault.take_if(|fault| !fault.for_good);
        while !self.blocks.is_empty() {
            self.free(0, &SimStream::null(&self.sim), false);
        }
        while !self.foreign.is_empty() {
            self.end_foreign(0);
        }
        self.check_rules();
        self.check_statistics();
        (0..self.streams.len()).for_each(|on| self.drop_lease(on));
        self.summary.page_moves = self.subject.stats().page_moves;
        self.summary.reached = self.oracle.reached;
        self.summary
    }
}
