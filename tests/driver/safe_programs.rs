//! Random programs of safe code on real threads. `CUSLAB_SAFE_SEEDS` sets how many.
//!
//! The threads pass buffers and graphs to each other, order nothing themselves, and check every byte that
//! they read. The stand-in also reports any two accesses that could race.

#![forbid(unsafe_code)]

use std::sync::Mutex;

use cudarc::driver::CudaContext;
use cuslab::{
    Backing, Buffer, Error, Graph, ManagedBuffer, ManagedPool, PinnedBuffer, PinnedPool, Pool,
    StreamPool,
};
use rand_mt::Mt64;

use crate::owning_graphs::assert_all;
use crate::rig::{KIB, MIB, Outcome, Rig, Stream, nap};
use crate::{STRATEGIES, hooks};

tests! {
    anywhere: [on_created_streams, on_per_thread_streams, on_the_null_stream_and_others],
    stand_in: [],
}

const THREADS: u64 = 3;
const ROUNDS: u64 = 3;
const STEPS: usize = 120;
const LENGTHS: [usize; 6] = [1, KIB, KIB, 5 * KIB, 40 * KIB, MIB + 1];
const MOST: usize = 3 * MIB;

enum Memory {
    Device(Buffer<u8>),
    Pinned(PinnedBuffer<u8>),
    Managed(ManagedBuffer<u8>),
}

/// Each byte of the memory is `byte`.
struct Item {
    memory: Memory,
    byte: u8,
}

/// Its graph copies `input` to `output` through scratch. Either may have been dropped.
struct Job {
    graph: Graph,
    input: Option<Item>,
    output: Option<Item>,
    /// What the input held last.
    byte: u8,
}

struct World<'a> {
    rig: &'a Rig,
    pools: (Pool, PinnedPool, ManagedPool),
    items: Mutex<Vec<Item>>,
    jobs: Mutex<Vec<Job>>,
}

struct Worker<'a> {
    world: &'a World<'a>,
    gpu: StreamPool,
    may_capture: bool,
    random: Mt64,
}

impl Item {
    fn len(&self) -> usize {
        match &self.memory {
            Memory::Device(buffer) => buffer.len(),
            Memory::Pinned(buffer) => buffer.len(),
            Memory::Managed(buffer) => buffer.len(),
        }
    }

    /// Queues a copy to new device memory.
    fn copy_out(&self, gpu: &StreamPool) -> cuslab::Result<Buffer<u8>> {
        match &self.memory {
            Memory::Device(buffer) => gpu.clone_dtod(buffer),
            Memory::Managed(buffer) => gpu.clone_dtod(buffer),
            Memory::Pinned(buffer) => {
                let mut copy = gpu.alloc_zeros(buffer.len())?;
                buffer.copy_to_device(gpu.stream(), &mut copy).map(|()| copy)
            }
        }
    }

    /// Queues a copy from `source`, which has the same length.
    fn copy_in(&mut self, stream: &Stream, source: &Buffer<u8>) -> cuslab::Result<()> {
        match &mut self.memory {
            Memory::Device(buffer) => {
                let (mut front, mut back) = buffer.split_at_mut(source.len() / 2);
                stream.memcpy_dtod(&source.slice(..front.len()), &mut front)?;
                Ok(stream.memcpy_dtod(&source.slice(front.len()..), &mut back)?)
            }
            Memory::Managed(buffer) => Ok(stream.memcpy_dtod(source, buffer)?),
            Memory::Pinned(buffer) => buffer.copy_from_device(stream, source),
        }
    }
}

/// Running into the limit is a part of the program.
fn unless_full(result: cuslab::Result<()>) -> cuslab::Result<()> {
    if matches!(result, Err(Error::OutOfMemory(_))) { Ok(()) } else { result }
}

/// `None` if the call has changed nothing, because another thread is capturing its stream.
fn unless_capturing<T>(result: cuslab::Result<T>) -> cuslab::Result<Option<T>> {
    match result {
        Err(Error::Unsupported(reason)) if reason.contains("its stream is capturing") => Ok(None),
        other => other.map(Some),
    }
}

impl Worker<'_> {
    fn below(&mut self, bound: usize) -> usize {
        (self.random.next_u64() % bound as u64) as usize
    }

    fn take<T>(&mut self, list: &Mutex<Vec<T>>) -> Option<T> {
        let list = &mut *list.lock().unwrap();
        (!list.is_empty()).then(|| list.swap_remove(self.below(list.len())))
    }

    /// Gives `value` to whichever thread takes it next, unless the list has `most` already.
    fn put<T>(list: &Mutex<Vec<T>>, value: T, most: usize) {
        let mut list = list.lock().unwrap();
        if list.len() < most {
            list.push(value);
        }
    }

    /// Tells the stand-in of the host's access, which it cannot see by itself.
    fn watch(&self, item: &Item, bytes: &[u8]) {
        if let Memory::Pinned(buffer) = &item.memory
            && let Ok(borrowed) = buffer.as_slice()
        {
            self.world.rig.host_check(borrowed, item.byte);
        }
        assert_all(bytes, item.byte);
    }

    fn make(&mut self, len: usize) -> cuslab::Result<Item> {
        let ((_, pinned, managed), byte) = (&self.world.pools, self.below(255) as u8 + 1);
        let (choice, gpu, bytes) = (self.below(7), &self.gpu, vec![byte; len]);
        let (memory, byte) = match choice {
            0 | 1 => (Memory::Device(gpu.clone_htod(&bytes)?), byte),
            2 => (Memory::Device(gpu.alloc_zeros(len)?), 0),
            3 => {
                let mut buffer = gpu.growable(MOST)?;
                (buffer.resize_zeros(len).map(|()| Memory::Device(buffer))?, 0)
            }
            4 | 5 => (Memory::Pinned(pinned.clone_from_slice(&bytes)?), byte),
            _ => (Memory::Managed(managed.clone_from_slice(gpu.stream(), &bytes)?), byte),
        };
        Ok(Item { memory, byte })
    }

    fn read(&mut self, item: &Item) -> cuslab::Result<()> {
        let (choice, stream) = (self.below(4), self.gpu.stream());
        let bytes = match (&item.memory, choice) {
            (_, 0) => {
                let copy = Item { memory: Memory::Device(item.copy_out(&self.gpu)?), ..*item };
                Self::put(&self.world.items, copy, 12);
                return Ok(());
            }
            (Memory::Device(buffer), 1) => Vec::try_from(buffer.try_clone()?)?,
            (Memory::Device(buffer), _) => stream.clone_dtoh(buffer)?,
            (Memory::Pinned(buffer), 1) => self.gpu.clone_htod(buffer)?.to_vec()?,
            (Memory::Pinned(buffer), _) => buffer.to_vec()?,
            (Memory::Managed(buffer), 1) => buffer.prefetch_to_host().and(buffer.to_vec())?,
            (Memory::Managed(buffer), _) => buffer.to_vec()?,
        };
        assert_eq!(bytes.len(), item.len());
        self.watch(item, &bytes);
        Ok(())
    }

    fn write(&mut self, item: &mut Item) -> cuslab::Result<()> {
        let (byte, choice) = (self.below(256) as u8, self.below(3));
        let (bytes, stream) = (vec![byte; item.len()], self.gpu.stream());
        match (&mut item.memory, choice) {
            (_, 0) => item.copy_in(stream, &self.gpu.clone_htod(&bytes)?)?,
            (Memory::Device(buffer), 1) => self.world.pools.1.upload(stream, &bytes, buffer)?,
            (Memory::Device(buffer), _) => stream.memcpy_htod(&bytes, buffer)?,
            (Memory::Pinned(buffer), _) => match buffer.as_mut_slice() {
                Ok(borrowed) => stream.memcpy_dtoh(&self.gpu.clone_htod(&bytes)?, borrowed)?,
                Err(_) => buffer.copy_from_slice(&bytes)?,
            },
            (Memory::Managed(buffer), _) => buffer.copy_from_slice(&bytes)?,
        }
        item.byte = byte;
        Ok(())
    }

    fn resize(&mut self, item: &mut Item) -> cuslab::Result<()> {
        if let Memory::Device(buffer) = &mut item.memory
            && buffer.max_len() == MOST
        {
            let len = [0, KIB, MOST - 1][self.below(3)];
            if unless_capturing(buffer.truncate(0))?.is_some() {
                item.byte = 0;
                unless_capturing(buffer.resize_zeros(len))?;
            }
        }
        Ok(())
    }

    fn capture(&mut self, input: Item) -> cuslab::Result<()> {
        let older = (self.below(2) == 0).then(|| self.make(input.len())).transpose()?;
        let (is_forked, gpu) = (self.below(3) == 0, &self.gpu);
        let side = is_forked.then(|| self.world.rig.ctx.new_stream()).transpose()?;
        let (graph, output) = gpu.capture(|| {
            let (main, sides) = (gpu.stream(), side.as_ref().map(|side| gpu.pool().on(side)));
            side.as_ref().map(|side| side.join(main)).transpose()?;
            // This leaves scratch with padding, which a later block may cover.
            let _ = gpu.alloc_zeros::<u8>(input.len().saturating_sub(100));
            let scratch =
                input.copy_out(sides.as_ref().unwrap_or(gpu)).and_then(|it| gpu.clone_dtod(&it));
            side.as_ref().map(|side| main.join(side)).transpose()?;
            match older {
                Some(mut older) => older.copy_in(main, &scratch?).map(|()| older),
                None => {
                    gpu.clone_dtod(&scratch?).map(|it| Item { memory: Memory::Device(it), byte: 0 })
                }
            }
        })?;
        let job = Job { graph, byte: input.byte, input: Some(input), output: Some(output) };
        Self::put(&self.world.jobs, job, 5);
        Ok(())
    }

    fn run_job(&mut self, job: &mut Job) -> cuslab::Result<()> {
        match (self.below(12), &mut job.input, &mut job.output) {
            (0..3, Some(input), _) => self.write(input).map(|()| job.byte = input.byte)?,
            (3..6, _, Some(output)) => self.read(output)?,
            (6, _, Some(output)) => self.write(output)?,
            (7, _, _) if self.below(3) == 0 => job.input = None,
            (8, _, _) if self.below(6) == 0 => job.output = None,
            (.., output) => {
                if unless_capturing(job.graph.launch())?.is_some() {
                    output.iter_mut().for_each(|output| output.byte = job.byte);
                }
            }
        }
        Ok(())
    }

    fn step(&mut self) -> cuslab::Result<()> {
        let (world, choice) = (self.world, self.below(40));
        match choice {
            0..7 => {
                let len = LENGTHS[self.below(LENGTHS.len())];
                Self::put(&world.items, self.make(len)?, 12);
            }
            7..24 => {
                let Some(mut item) = self.take(&world.items) else { return Ok(()) };
                match choice {
                    7..13 => self.read(&item)?,
                    13..17 => self.write(&mut item)?,
                    17..19 => self.resize(&mut item)?,
                    19..22 if self.may_capture && item.len() > 0 => return self.capture(item),
                    _ => return Ok(()),
                }
                Self::put(&world.items, item, 12);
            }
            24..37 => {
                let Some(mut job) = self.take(&world.jobs) else { return Ok(()) };
                self.run_job(&mut job)?;
                match choice {
                    24 => job.output.into_iter().for_each(|it| Self::put(&world.items, it, 12)),
                    _ => Self::put(&world.jobs, job, 5),
                }
            }
            37 => _ = [world.pools.0.trim()?, world.pools.1.trim()?, world.pools.2.trim()?],
            _ if world.rig.simulated => (0..8).for_each(|_| hooks::advance(self.below(8))),
            _ => {}
        }
        Ok(())
    }
}

/// `stream_of` gives each thread's stream, and whether the thread may capture it.
fn run_programs(rig: &Rig, stream_of: impl Fn(u64) -> Outcome<(Stream, bool)>) -> Outcome {
    // The first extra stream of a context makes cudarc wait for all others, which would end a capture.
    let streams = (0..THREADS).map(stream_of).collect::<Outcome<Vec<_>>>()?;
    let _extra = streams[0].1.then(|| rig.ctx.new_stream()).transpose()?;
    let seeds = std::env::var("CUSLAB_SAFE_SEEDS").map_or(Ok(12), |it| it.parse::<u64>())?;
    for seed in 0..seeds {
        let settings =
            Pool::builder().strategy(STRATEGIES[seed as usize % 3]).guards(seed % 5 == 4);
        let settings = settings.limit(if seed % 2 == 0 { 24 * MIB } else { 1024 * MIB });
        let device = settings.clone().backing(Backing::Mapped).build(&rig.ctx)?;
        let pools =
            (device, settings.clone().build_pinned(&rig.ctx)?, settings.build_managed(&rig.ctx)?);
        let world = &World { rig, pools, items: Mutex::default(), jobs: Mutex::default() };
        for round in 0..ROUNDS {
            std::thread::scope(|scope| {
                for (thread, (stream, may_capture)) in (0..).zip(&streams) {
                    let random = Mt64::new((seed * ROUNDS + round) * THREADS + thread);
                    scope.spawn(move || {
                        let gpu = world.pools.0.on(stream);
                        let mut worker = Worker { world, gpu, may_capture: *may_capture, random };
                        let outcome = (0..STEPS).try_for_each(|_| unless_full(worker.step()));
                        outcome.unwrap_or_else(|error| panic!("seed {seed}: {error}"));
                    });
                }
            });
            nap(&world.pools.0, || drop(world.items.lock().unwrap().pop()))?;
        }
        world.pools.0.check()?;
        if rig.simulated {
            assert_eq!(hooks::take_violations(), "", "seed {seed}");
        }
    }
    Ok(())
}

fn on_created_streams(rig: &Rig) -> Outcome {
    run_programs(rig, |_| Ok((rig.ctx.new_stream()?, true)))
}

/// Their context value has no extra stream, so cudarc does not order them.
fn on_per_thread_streams(rig: &Rig) -> Outcome {
    let context = CudaContext::new(0)?;
    run_programs(rig, |_| Ok((context.per_thread_stream(), true)))
}

/// A call of cudarc's on the null stream would destroy a capture on a per-thread stream.
fn on_the_null_stream_and_others(rig: &Rig) -> Outcome {
    run_programs(rig, |thread| match thread {
        0 => Ok((rig.ctx.new_stream()?, true)),
        1 => Ok((CudaContext::new(0)?.default_stream(), false)),
        _ => Ok((CudaContext::new(0)?.per_thread_stream(), false)),
    })
}
