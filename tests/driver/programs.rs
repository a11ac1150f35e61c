//! Random programs through the three kinds of buffer. `PROPTEST_CASES` sets how many.
//!
//! A program orders the uses of one buffer where cudarc would not order a `CudaSlice`'s, and calls
//! `record_stream` where the docs ask for it. It never orders a use against another buffer's: that
//! is left to the pool, and the stand-in reports any pair that could race.

use cudarc::driver::CudaEvent;
use cuslab::{
    Backing, Buffer, Error, ManagedBuffer, ManagedPool, PinnedBuffer, PinnedPool, Pool,
    Strategy as Placement, View, ViewMut,
};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use crate::hooks;
use crate::rig::*;

tests! {
    anywhere: [],
    stand_in: [first_fit, buddy, caching],
}

const CASES: u32 = 100;
const SLOTS: usize = 4;
/// The null stream, the per-thread stream, and three that come and go.
const STREAMS: usize = 5;

#[derive(Clone, Copy, Debug)]
enum Action {
    /// Of two halves of this length, on this stream. The step's own stream fills it.
    Allocate {
        half: usize,
        home: usize,
        managed: bool,
    },
    Fill,
    Check,
    Zero,
    CopyTo {
        slot: usize,
        by_kernel: bool,
    },
    Upload {
        pinned: usize,
    },
    Download {
        pinned: usize,
    },
    Record,
    Free,
    ThroughRaw,
    OnHost {
        write: bool,
    },
    PinnedOnHost {
        write: bool,
    },
    FreePinned,
    DropStream,
    Synchronize,
    Trim,
    Advance,
}

#[derive(Clone, Copy, Debug)]
struct Step {
    action: Action,
    slot: usize,
    half: usize,
    stream: usize,
    byte: u8,
    on_a_new_thread: bool,
}

fn step() -> impl Strategy<Value = Step> {
    use Action::*;
    let sizes = select(vec![1, 512, 512, 512, 3000, 3000, 300 * KIB, MIB + 1]);
    let action = prop_oneof![
        6 => (sizes, 0..STREAMS, prop::bool::weighted(0.3))
            .prop_map(|(half, home, managed)| Allocate { half, home, managed }),
        6 => select(vec![Fill, Check, Check, Zero]),
        3 => (0..SLOTS, any::<bool>()).prop_map(|(slot, by_kernel)| CopyTo { slot, by_kernel }),
        2 => (0..2usize).prop_map(|pinned| Upload { pinned }),
        2 => (0..2usize).prop_map(|pinned| Download { pinned }),
        1 => any::<bool>().prop_map(|write| OnHost { write }),
        1 => any::<bool>().prop_map(|write| PinnedOnHost { write }),
        4 => select(vec![Free, Free, FreePinned, DropStream, DropStream, Advance, Advance]),
        2 => select(vec![Record, ThroughRaw, Synchronize, Trim]),
    ];
    (action, 0..SLOTS, 0..2usize, 0..STREAMS, any::<u8>(), prop::bool::weighted(0.1)).prop_map(
        |(action, slot, half, stream, byte, on_a_new_thread)| Step {
            action,
            slot,
            half,
            stream,
            byte,
            on_a_new_thread,
        },
    )
}

/// A stream, with a number that no other has had.
struct Named(Stream, usize);

enum Memory {
    Device(Buffer<u8>),
    Managed(ManagedBuffer<u8>),
}

struct Use {
    event: CudaEvent,
    write: bool,
    /// Whether one of cudarc's two events stands for it.
    tracked: bool,
    /// Whether the buffer knows nothing else of it.
    only_tracked: bool,
}

struct Item {
    memory: Memory,
    home: usize,
    half: usize,
    bytes: [u8; 2],
    /// The last write, and the reads since.
    uses: Vec<Use>,
}

impl Item {
    fn view(&self, half: usize) -> View<'_, u8> {
        let range = half * self.half..(half + 1) * self.half;
        match &self.memory {
            Memory::Device(buffer) => buffer.slice(range),
            Memory::Managed(buffer) => buffer.slice(range),
        }
    }

    fn view_mut(&mut self, half: usize) -> ViewMut<'_, u8> {
        let range = half * self.half..(half + 1) * self.half;
        match &mut self.memory {
            Memory::Device(buffer) => buffer.slice_mut(range),
            Memory::Managed(buffer) => buffer.slice_mut(range),
        }
    }

    /// Runs `work`, which uses the item on the stream, with the ordering that is the program's duty.
    fn access(
        &mut self,
        Named(stream, name): &Named,
        (write, by_kernel): (bool, bool),
        work: impl FnOnce(&mut Self) -> Outcome,
    ) -> Outcome {
        let ordered = stream.context().is_managing_stream_synchronization();
        let unseen = by_kernel && *name != self.home;
        if unseen && !ordered {
            self.view(0).record_stream(stream)?;
        }
        for earlier in &mut self.uses {
            let conflicts = (write || earlier.write) && !(ordered && earlier.tracked);
            // A read takes over cudarc's one read event, so it must stand for the last reader too.
            let displaced =
                ordered && !write && !earlier.write && std::mem::take(&mut earlier.tracked);
            if conflicts || (displaced && earlier.only_tracked) {
                stream.wait(&earlier.event)?;
            }
        }
        work(self)?;
        self.uses.retain(|_| !write);
        let event = stream.record_event(None)?;
        self.uses.push(Use { event, write, tracked: ordered, only_tracked: unseen });
        Ok(())
    }
}

const KERNEL_READS: (bool, bool) = (false, true);
const KERNEL_WRITES: (bool, bool) = (true, true);
const COPY_READS: (bool, bool) = (false, false);
const COPY_WRITES: (bool, bool) = (true, false);

struct Program<'a> {
    rig: &'a Rig,
    pools: (Pool, PinnedPool, ManagedPool),
    streams: [Option<Named>; STREAMS],
    last_name: usize,
    items: [Option<Item>; SLOTS],
    pinned: [Option<(PinnedBuffer<u8>, u8)>; 2],
}

/// Running into the limit is a part of the program.
fn unless_full<T>(result: Result<T, Error>) -> Outcome<Option<T>> {
    match result {
        Err(Error::OutOfMemory(_)) => Ok(None),
        other => Ok(Some(other?)),
    }
}

impl Program<'_> {
    fn stream(&mut self, index: usize) -> Outcome<Named> {
        if self.streams[index].is_none() {
            let stream = match index {
                0 => self.rig.ctx.default_stream(),
                1 => self.rig.ctx.per_thread_stream(),
                _ => self.rig.ctx.new_stream()?,
            };
            self.last_name += 1;
            self.streams[index] = Some(Named(stream, self.last_name));
        }
        Ok(self.streams[index]
            .as_ref()
            .map(|Named(stream, name)| Named(stream.clone(), *name))
            .unwrap())
    }

    fn run(&mut self, step: Step) -> Outcome {
        if !step.on_a_new_thread {
            return self.perform(step);
        }
        let per_thread = self.streams[1].take();
        on_another_thread(|| self.perform(step))?;
        self.streams[1] = per_thread;
        Ok(())
    }

    fn perform(&mut self, step: Step) -> Outcome {
        let Step { slot, half, byte, .. } = step;
        match step.action {
            Action::Allocate { half, home, managed } => self.allocate(step, half, home, managed)?,
            Action::Free => self.items[slot] = None,
            Action::FreePinned => self.pinned[half] = None,
            Action::DropStream => self.streams[2 + step.stream % 3] = None,
            Action::Synchronize => self.stream(step.stream)?.0.synchronize()?,
            Action::Advance => {
                (0..byte % 8).for_each(|turn| hooks::advance((byte / 8 + turn).into()))
            }
            Action::Trim => _ = [self.pools.0.trim()?, self.pools.1.trim()?, self.pools.2.trim()?],
            Action::PinnedOnHost { write } => match &mut self.pinned[half] {
                Some((buffer, known)) if write => {
                    self.rig.host_fill(buffer.as_mut_slice()?, byte);
                    *known = byte;
                }
                Some((buffer, known)) => self.rig.host_check(buffer.as_slice()?, *known),
                None => {}
            },
            _ => {
                if let Some(item) = self.items[slot].take() {
                    self.items[slot] = Some(self.use_item(item, step)?);
                }
            }
        }
        Ok(())
    }

    fn allocate(&mut self, step: Step, half: usize, home: usize, managed: bool) -> Outcome {
        self.items[step.slot] = None;
        let (rig, Named(stream, home)) = (self.rig, self.stream(home)?);
        let memory = if managed {
            let mut buffer = unless_full(self.pools.2.alloc_zeros(&stream, 2 * half))?;
            buffer
                .as_mut()
                .map(|buffer| buffer.elements_mut().map(|bytes| rig.host_fill(bytes, 0)))
                .transpose()?;
            buffer.map(Memory::Managed)
        } else {
            unless_full(uninit(&self.pools.0.on(&stream), 2 * half))?.map(Memory::Device)
        };
        let Some(memory) = memory else {
            return Ok(());
        };
        let (user, mut item) = (
            self.stream(step.stream)?,
            Item { memory, home, half, bytes: [0; 2], uses: Vec::new() },
        );
        item.access(&user, (true, step.half == 0), |item| {
            Ok(match (&mut item.memory, step.half) {
                (Memory::Device(buffer), 0) => rig.fill(&user.0, buffer, 0),
                (Memory::Managed(buffer), 0) => rig.fill(&user.0, buffer, 0),
                (Memory::Device(buffer), _) => user.0.memset_zeros(buffer),
                (Memory::Managed(buffer), _) => user.0.memset_zeros(buffer),
            }?)
        })?;
        self.items[step.slot] = Some(item);
        Ok(())
    }

    fn use_item(&mut self, mut item: Item, step: Step) -> Outcome<Item> {
        let (rig, Step { half, byte, .. }, on) = (self.rig, step, &self.stream(step.stream)?);
        let (stream, known) = (&on.0, item.bytes[half]);
        match step.action {
            Action::Fill => {
                item.access(on, KERNEL_WRITES, |item| {
                    Ok(rig.fill(stream, &mut item.view_mut(half), byte)?)
                })?;
                item.bytes[half] = byte;
            }
            Action::Zero => {
                item.access(on, COPY_WRITES, |item| {
                    Ok(stream.memset_zeros(&mut item.view_mut(half))?)
                })?;
                item.bytes[half] = 0;
            }
            Action::Check => item.access(on, KERNEL_READS, |item| {
                Ok(rig.check(stream, &item.view(half), known)?)
            })?,
            Action::CopyTo { slot, by_kernel } => {
                if let Some(target) =
                    self.items[slot].as_mut().filter(|target| target.half <= item.half)
                {
                    item.access(on, (false, by_kernel), |source| {
                        target.access(on, (true, by_kernel), |target| {
                            let (from, to) = (
                                source.view(half).slice(..target.half),
                                &mut target.view_mut(half),
                            );
                            Ok(if by_kernel {
                                rig.copy(stream, &from, to)
                            } else {
                                stream.memcpy_dtod(&from, to)
                            }?)
                        })
                    })?;
                    target.bytes[half] = known;
                }
            }
            Action::Upload { pinned } => {
                if let Some((host, known)) = self.pinned_of(pinned, item.half, byte)? {
                    item.access(on, COPY_WRITES, |item| {
                        Ok(host.copy_to_device(stream, &mut item.view_mut(half))?)
                    })?;
                    item.bytes[half] = *known;
                }
            }
            Action::Download { pinned } => {
                if let Some((host, now)) = self.pinned_of(pinned, item.half, byte)? {
                    item.access(on, COPY_READS, |item| {
                        Ok(host.copy_from_device(stream, &item.view(half))?)
                    })?;
                    *now = known;
                }
            }
            Action::Record => item.view(half).record_stream(stream)?,
            Action::OnHost { write } => match &mut item.memory {
                Memory::Managed(buffer) if write => {
                    rig.host_fill(buffer.elements_mut()?, byte);
                    item.bytes = [byte; 2];
                }
                Memory::Managed(buffer) => {
                    rig.host_check(&buffer.elements()?[half * item.half..][..item.half], known)
                }
                Memory::Device(_) => item.access(on, COPY_READS, |item| {
                    assert!(stream.clone_dtoh(&item.view(half))? == vec![known; item.half]);
                    Ok(())
                })?,
            },
            // `from_raw` wants the block's own stream, and only here does the handle mean that.
            Action::ThroughRaw if on.1 == item.home => {
                if let Memory::Device(buffer) = item.memory {
                    // SAFETY: the block has just been given up, with this length.
                    let again = unsafe {
                        self.pools.0.on(stream).from_raw(buffer.into_raw()?, 2 * item.half)
                    }?;
                    item.memory = Memory::Device(again);
                    item.uses.iter_mut().for_each(|earlier| earlier.tracked = false);
                }
            }
            _ => {}
        }
        Ok(item)
    }

    /// The pinned buffer in `slot`, after replacing it with one of `byte`s unless it has `len`.
    fn pinned_of(
        &mut self,
        slot: usize,
        len: usize,
        byte: u8,
    ) -> Outcome<Option<&mut (PinnedBuffer<u8>, u8)>> {
        self.pinned[slot].take_if(|(buffer, _)| buffer.len() != len);
        if self.pinned[slot].is_none()
            && let Some(mut buffer) = unless_full(self.pools.1.alloc_zeros(len))?
        {
            self.rig.host_fill(buffer.as_mut_slice()?, byte);
            self.pinned[slot] = Some((buffer, byte));
        }
        Ok(self.pinned[slot].as_mut())
    }
}

fn run_program(rig: &Rig, settings: cuslab::Builder, ordered: bool, steps: &[Step]) -> Outcome {
    // SAFETY: no buffer is alive, and a program does the ordering that cudarc does not.
    unsafe {
        if ordered { rig.ctx.enable_event_tracking() } else { rig.ctx.disable_event_tracking() }
    };
    let pools = (
        settings.clone().build(&rig.ctx)?,
        settings.clone().build_pinned(&rig.ctx)?,
        settings.build_managed(&rig.ctx)?,
    );
    let (streams, items, pinned) = Default::default();
    let mut program = Program { rig, pools, streams, last_name: 0, items, pinned };
    steps.iter().try_for_each(|&step| program.run(step))?;
    drop(program);
    rig.verify()
}

fn run_programs(rig: &Rig, strategy: Placement) -> Outcome {
    let cases =
        if std::env::var_os("PROPTEST_CASES").is_some() { Config::default().cases } else { CASES };
    let config = Config { cases, failure_persistence: None, ..Config::default() };
    let mut runner = TestRunner::new_with_rng(
        config,
        TestRng::from_seed(RngAlgorithm::ChaCha, &[strategy as u8; 32]),
    );
    let limits = select(vec![16 * KIB, 4 * MIB, 6 * MIB, 1024 * MIB]);
    let backings = select(vec![Backing::Auto, Backing::Slabs]);
    let programs =
        (limits, backings, prop::bool::weighted(0.7), prop::collection::vec(step(), 1..150));
    let outcome = runner.run(&programs, |(limit, backing, ordered, steps)| {
        let (rig, before) = (Rig::new(rig.ctx.clone()).unwrap(), hooks::alive());
        let settings = Pool::builder().strategy(strategy).backing(backing).limit(limit);
        let outcome = run_program(&rig, settings, ordered, &steps);
        prop_assert_eq!(hooks::take_violations(), "");
        prop_assert!(outcome.is_ok(), "{:?}", outcome);
        prop_assert_eq!(hooks::alive(), before);
        Ok(())
    });
    Ok(outcome.map_err(|error| error.to_string())?)
}

fn first_fit(rig: &Rig) -> Outcome {
    run_programs(rig, Placement::FirstFit)
}

fn buddy(rig: &Rig) -> Outcome {
    run_programs(rig, Placement::Buddy)
}

fn caching(rig: &Rig) -> Outcome {
    run_programs(rig, Placement::Caching)
}
