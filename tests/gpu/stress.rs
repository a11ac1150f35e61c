//! Sixteen threads and streams on a pool that is too small for each to keep its own memory.
//!
//! Blocks travel in parcels, which one kernel fills and another checks: launches contend in the
//! driver, and would otherwise take nearly all the time.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cudarc::driver::{CudaEvent, CudaStream};
use cuslab::{Error, Pool, Strategy, StreamPool};

use crate::rig::{BLOCKS_PER_LAUNCH, Block, MIB, Result, Rig, ensure};

const THREADS: usize = 16;
const LIMIT: usize = 24 * MIB;
const PARCELS_HELD: usize = 6;
const PARCELS_IN_MAILBOX: usize = 2;
/// Nothing hangs, but a run that crawls ends and says how far it came.
const SECONDS_PER_MILLION: f64 = 40.0;

struct Parcel {
    blocks: Vec<Block>,
    seed: u32,
    /// Comes after the fill, if the parcel has changed streams.
    filled: Option<CudaEvent>,
}

struct Run<'a> {
    rig: &'a Rig,
    pool: Pool,
    mailboxes: [Mutex<Vec<Parcel>>; THREADS],
    allocations: AtomicUsize,
    refusals: AtomicUsize,
    hand_offs: AtomicUsize,
    failed: AtomicBool,
    deadline: Instant,
}

struct Worker<'a> {
    run: &'a Run<'a>,
    index: usize,
    stream: Arc<CudaStream>,
    /// `None` for a stream that the pool knows only as a raw handle.
    gpu: Option<StreamPool>,
    random: u64,
    addresses: HashSet<u64>,
}

impl<'a> Worker<'a> {
    fn new(run: &'a Run, index: usize) -> Result<Self> {
        let stream = run.rig.context.new_stream()?;
        let gpu = (index >= THREADS / 4).then(|| run.pool.on(&stream));
        Ok(Self { run, index, stream, gpu, random: index as u64, addresses: HashSet::new() })
    }

    fn below(&mut self, bound: usize) -> usize {
        self.random = self.random.wrapping_mul(6364136223846793005).wrapping_add(0x9e37_79b9);
        (self.random >> 33) as usize % bound
    }

    fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    fn delay(&mut self) -> Duration {
        Duration::from_micros(if self.one_in(16) { self.below(1000) as u64 } else { 0 })
    }

    fn alloc(&mut self) -> Result<Block> {
        let most = match self.below(128) {
            0 => 8 * MIB,
            1..4 => MIB,
            _ => 64 << self.below(9),
        };
        let (mut bytes, raw) = (4 + self.below(most), self.one_in(4));
        loop {
            let block = match self.gpu.as_ref().filter(|_| !raw) {
                Some(gpu) => Block::typed(gpu, bytes),
                None => Block::raw(&self.run.pool, &self.stream, bytes),
            };
            match block {
                // Now and then the live blocks leave no room for a large one.
                Err(Error::OutOfMemory(_)) if bytes > 256 => bytes /= 16,
                block => return Ok(block?),
            }
            self.run.refusals.fetch_add(1, Relaxed);
        }
    }

    fn make_parcel(&mut self, seed: u32) -> Result<Parcel> {
        let mut blocks: Vec<_> =
            (0..BLOCKS_PER_LAUNCH).map(|_| self.alloc()).collect::<Result<_>>()?;
        self.addresses.extend(blocks.iter().map(Block::address));
        let delay = self.delay();
        self.run.rig.fill(&self.stream, &mut blocks, seed, delay)?;
        Ok(Parcel { blocks, seed, filled: None })
    }

    /// Checks the blocks on this worker's stream, and frees them at once.
    fn retire(&mut self, Parcel { blocks, seed, filled }: Parcel) -> Result {
        let (delay, Run { rig, pool, .. }) = (self.delay(), self.run);
        let ordered = rig.context.is_managing_stream_synchronization();
        let left_to_cudarc = ordered && blocks.iter().all(|block| matches!(block, Block::Typed(_)));
        if let Some(filled) = filled.filter(|_| !left_to_cudarc) {
            self.stream.wait(&filled)?;
            for block in &blocks {
                if let Block::Typed(buffer) = block {
                    buffer.record_stream(&self.stream)?;
                }
            }
        }
        rig.check(&self.stream, &blocks, seed, delay)?;
        blocks.into_iter().try_for_each(|block| block.free(pool, &self.stream))
    }

    fn hand_off_or_retire(&mut self, mut parcel: Parcel) -> Result {
        let mailbox = &self.run.mailboxes[self.below(THREADS)];
        if !self.one_in(8) || mailbox.lock().unwrap().len() >= PARCELS_IN_MAILBOX {
            return self.retire(parcel);
        }
        parcel.filled = Some(self.stream.record_event(None)?);
        mailbox.lock().unwrap().push(parcel);
        self.run.hand_offs.fetch_add(1, Relaxed);
        Ok(())
    }

    fn empty_mailbox(&mut self) -> Result {
        let parcels = std::mem::take(&mut *self.run.mailboxes[self.index].lock().unwrap());
        parcels.into_iter().try_for_each(|parcel| self.retire(parcel))
    }

    fn work_until(&mut self, allocations: usize) -> Result {
        let (run, mut held) = (self.run, Vec::new());
        while run.allocations.load(Relaxed) < allocations
            && !run.failed.load(Relaxed)
            && Instant::now() < run.deadline
        {
            let seed = run.allocations.fetch_add(BLOCKS_PER_LAUNCH, Relaxed) as u32;
            held.push(self.make_parcel(seed)?);
            while held.len() > self.below(PARCELS_HELD) {
                let parcel = held.swap_remove(self.below(held.len()));
                self.hand_off_or_retire(parcel)?;
            }
            self.empty_mailbox()?;
            if self.one_in(1000) {
                run.pool.trim()?;
            }
        }
        held.into_iter().try_for_each(|parcel| self.retire(parcel))
    }
}

fn stress(strategy: Strategy) -> Result {
    let rig = Rig::new()?;
    let wanted = std::env::var("CUSLAB_STRESS").map_or(Ok(1_000_000), |count| count.parse())?;
    let (start, millions) = (Instant::now(), (wanted as f64 / 1e6).max(1.0));
    let run = Run {
        rig: &rig,
        pool: Pool::builder().strategy(strategy).limit(LIMIT).build(&rig.context)?,
        mailboxes: Default::default(),
        allocations: AtomicUsize::new(0),
        refusals: AtomicUsize::new(0),
        hand_offs: AtomicUsize::new(0),
        failed: AtomicBool::new(false),
        deadline: start + Duration::from_secs_f64(SECONDS_PER_MILLION * millions),
    };
    let mut workers: Vec<_> = (0..THREADS).map(|i| Worker::new(&run, i)).collect::<Result<_>>()?;

    for (ordered, until) in [(false, wanted / 2), (true, wanted)] {
        rig.let_cudarc_order_streams(ordered);
        std::thread::scope(|scope| {
            for worker in &mut workers {
                scope.spawn(move || {
                    if let Err(error) = worker.work_until(until) {
                        worker.run.failed.store(true, Relaxed);
                        println!("thread {}: {error}", worker.index);
                    }
                });
            }
        });
        ensure!(!run.failed.load(Relaxed), "a thread failed\n{}", run.pool.stats());
        workers.iter_mut().try_for_each(Worker::empty_mailbox)?;
        rig.context.synchronize()?;
        let (done, time) = (run.allocations.load(Relaxed), start.elapsed());
        println!("{strategy}: {done} allocations after {time:.1?}; cudarc orders: {ordered}");
    }

    let mut owners = HashMap::<u64, usize>::new();
    for &address in workers.iter().flat_map(|worker| &worker.addresses) {
        *owners.entry(address).or_default() += 1;
    }
    let shared = owners.values().filter(|&&streams| streams > 1).count();
    let [done, refusals, hand_offs] =
        [&run.allocations, &run.refusals, &run.hand_offs].map(|count| count.load(Relaxed));
    let stats = run.pool.stats();
    println!("{stats}\n{hand_offs} parcels handed off, {refusals} requests refused");
    println!("{shared} of {} addresses went to several streams", owners.len());

    rig.verify(done)?;
    assert!(done >= wanted, "time ran out after {done} allocations");
    assert!(shared > 0 && hand_offs > 0, "no block changed streams");
    assert!(stats.page_moves > 0 || wanted < 100_000, "no page moved");
    assert!(stats.peak_held_bytes <= LIMIT);
    assert_eq!((stats.allocations, stats.live_bytes), (done as u64, 0));
    // Only a request's last resort brings back the blocks that are tied to a raw stream.
    drop(run.pool.on(&rig.context.default_stream()).alloc_zeros::<u8>(LIMIT)?);
    rig.context.synchronize()?;
    run.pool.trim()?;
    assert_eq!(run.pool.stats().held_bytes, 0, "memory is lost: {}", run.pool.snapshot());
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn first_fit() -> Result {
    stress(Strategy::FirstFit)
}

#[test]
#[ignore = "needs a GPU"]
fn buddy() -> Result {
    stress(Strategy::Buddy)
}

#[test]
#[ignore = "needs a GPU"]
fn caching() -> Result {
    stress(Strategy::Caching)
}
