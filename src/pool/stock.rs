//! The memory that no arena has: finished memory, the backlog of pending memory, and the space
//! behind both. One lock guards all of it.

use super::arena::Arena;
use super::arenas::Arenas;
use super::guard::Guarded;
use super::observer::Observer;
use crate::driver::Driver;
use crate::error::{Error, Result};
use crate::order::{Backlog, Budget, Effort, Parked, Reach, Ticket};
use crate::placement::{FirstFit, Placement, Span};
use crate::space::{AliasUser, DedicatedRange, Saved, Space, Zone, is_dedicated};
use crate::sync::Arc;

/// What the backlog holds, by what becomes of it when its waits are over.
pub enum Freed {
    /// It becomes finished memory.
    Span(Span),
    /// Its guards are checked first.
    Guarded(Box<Guarded>),
    /// The old address of a page that has moved. It is unmapped.
    Vacated(Span),
    /// A block's use of an alias ends. The spans behind the block come back by themselves.
    AliasUse(AliasUser),
    /// Pages of a dedicated range, which gets no other block meanwhile. They become finished memory,
    /// unless another process may have them. Then they go back to the driver.
    Dedicated { pages: Span, is_reusable: bool, _range: DedicatedRange },
}

impl Freed {
    /// Whether a request or a lower limit could gain anything by waiting for it.
    pub fn is_worth_a_wait(&self) -> bool {
        !matches!(self, Self::AliasUse(_))
    }

    /// Whether another process may have it, so that the pool cannot reuse it.
    pub fn goes_to_driver(&self) -> bool {
        matches!(self, Self::Dedicated { is_reusable: false, .. })
    }

    /// The memory that comes back with it.
    pub fn span(&self) -> Option<Span> {
        match self {
            Self::Span(span) | Self::Dedicated { pages: span, .. } => Some(*span),
            Self::Guarded(guarded) => Some(guarded.outer),
            Self::Vacated(_) | Self::AliasUse(_) => None,
        }
    }
}

/// What to take from an arena.
#[derive(Clone, Copy, PartialEq)]
pub enum Take {
    Finished,
    /// Its pending memory too, which goes to the backlog.
    All,
}

/// The most that statistics have shown. No decision depends on these.
#[derive(Default)]
pub struct Shown {
    pub live: u64,
    pub pending: u64,
    pub cached: u64,
}

pub struct Stock {
    pub driver: Arc<dyn Driver>,
    observer: Option<Arc<Observer>>,
    pub space: Space,
    /// That of each zone, and then that of the dedicated ranges.
    finished: [FirstFit; 3],
    pub backlog: Backlog<Freed>,
    /// The limit as the user gave it, and the most that the pool may hold under it or with none.
    pub limit: Option<usize>,
    pub most_held: u64,
    /// The pool gives back nothing below this by itself.
    pub reserve: u64,
    /// The room when it was last measured.
    pub room: u64,
    /// The most live bytes that a request has found.
    pub peak_live: u64,
    /// How often that has been reset.
    pub peak_resets: u64,
    /// Arenas that requests may visit before the live bytes are summed again.
    pub survey_credit: usize,
    /// See `Tuning::growth_for_polls`.
    pub grown_for_polls: u64,
    /// See `Tuning::wary_misses`: the count of waits at the last such miss, and how many are still to come.
    pub stream_waits_seen: u64,
    pub wary_misses: u32,
    pub shown: Shown,
    /// While the pool sleeps, the blocks whose bytes were not saved.
    pub discarded: Option<Vec<Span>>,
    pub saved: Saved,
}

impl Stock {
    pub fn new(driver: Arc<dyn Driver>, observer: Option<Arc<Observer>>, space: Space) -> Self {
        Self {
            discarded: None,
            saved: Saved::new(driver.clone()),
            driver,
            observer,
            space,
            finished: Default::default(),
            backlog: Backlog::default(),
            limit: None,
            most_held: 0,
            reserve: 0,
            room: 0,
            peak_live: 0,
            peak_resets: 0,
            survey_credit: 0,
            grown_for_polls: 0,
            stream_waits_seen: 0,
            wary_misses: 0,
            shown: Shown::default(),
        }
    }

    /// For a sleeping pool, what it will hold when it wakes.
    pub fn held(&self) -> u64 {
        self.space.ledger().held + self.space.dormant_bytes()
    }

    pub fn is_asleep(&self) -> bool {
        self.discarded.is_some()
    }

    pub fn check_awake(&self) -> Result<()> {
        if self.is_asleep() { Err(Error::Asleep) } else { Ok(()) }
    }

    pub fn finished(&self, zone: Zone) -> &FirstFit {
        &self.finished[zone as usize]
    }

    /// Whole pages, which another block can use only by moving them.
    pub fn finished_in_dedicated(&self) -> &FirstFit {
        &self.finished[2]
    }

    fn finished_at(&mut self, offset: u64) -> &mut FirstFit {
        &mut self.finished[if is_dedicated(offset) { 2 } else { Zone::at(offset) as usize }]
    }

    pub fn finished_bytes(&self) -> u64 {
        self.finished.iter().map(FirstFit::bytes).sum()
    }

    /// The runs of finished memory that have at least `least` bytes.
    pub fn finished_spans(&self, least: u64) -> Vec<Span> {
        self.finished.iter().flat_map(|finished| finished.holes(least)).collect()
    }

    pub fn add_finished(&mut self, span: Span) {
        self.finished_at(span.start).add(span);
    }

    pub fn remove_finished(&mut self, span: Span) {
        let claimed = self.finished_at(span.start).claim(span);
        debug_assert!(claimed.is_some());
    }

    /// Polls up to `count` streams of the backlog, and takes in what has nothing left to wait for.
    pub fn poll_backlog(&mut self, count: usize, effort: Effort, reach: Reach) -> Result<()> {
        let mut ready = Vec::new();
        let mut result = self.backlog.poll(count, effort, reach, &mut ready);
        for freed in ready {
            match freed {
                Freed::Span(span) => self.add_finished(span),
                Freed::Vacated(span) => self.space.retire(span),
                Freed::AliasUse(user) => drop(user),
                Freed::Dedicated { pages, is_reusable: true, .. } => self.add_finished(pages),
                Freed::Dedicated { pages, .. } => self.space.retire(pages),
                Freed::Guarded(guarded) if self.is_asleep() => self.add_finished(guarded.outer),
                Freed::Guarded(guarded) => {
                    result = result
                        .and_then(|()| guarded.check(&*self.driver, self.observer.as_deref()));
                    match result {
                        Ok(()) => self.add_finished(guarded.outer),
                        Err(_) => self.backlog.push(Parked {
                            item: Freed::Guarded(guarded),
                            waits: Default::default(),
                        }),
                    }
                }
            }
        }
        result.and_then(|()| self.space.sweep())
    }

    /// Polls the stream of `arena`, and takes memory from its shelf for `zone`. It also takes that
    /// shelf's allowance, so that the stream's next free is fenced and can be taken too.
    pub fn collect(
        &mut self,
        (arenas, budget): (&Arenas, &Budget),
        (arena, zone): (&Arena, Zone),
        take: Take,
        reach: Reach,
    ) -> Result<()> {
        let last_free = {
            let state = &mut *arena.lock();
            let (shelf, stream) = state.shelf_and_stream(zone);
            if shelf.free_bytes() == 0 && shelf.allowance().claim() == 0 {
                return Ok(());
            }
            Ticket { stream: stream.clone(), number: shelf.ticket() }
        };
        let polled = last_free.poll(Effort::Exact, reach);
        let is_worth_polling = last_free.stream.is_worth_polling();

        let mut state = arena.lock();
        let (shelf, stream) = state.shelf_and_stream(zone);
        let (parts, stream) = (shelf.surrender(stream, take == Take::All), stream.clone());
        shelf.resize_allowance(budget, 0, &stream);
        if is_worth_polling && (shelf.free_bytes() > 0 || shelf.allowance().claim() > 0) {
            arenas.list(arena, &mut state, zone);
        }
        drop(state);
        for (span, number) in parts {
            match number {
                0 => self.add_finished(span),
                _ => {
                    let waits = Ticket { stream: stream.clone(), number }.into();
                    self.backlog.push(Parked { item: Freed::Span(span), waits });
                }
            }
        }
        polled.map(drop)
    }

    /// The slabs or pages inside `runs`. Those of the shortest runs come first, so that long runs
    /// stay whole, and the highest first in each.
    pub fn units_within(&self, mut runs: Vec<Span>) -> impl Iterator<Item = Span> {
        runs.sort_by_key(|run| run.len);
        runs.into_iter().flat_map(|run| self.space.units_within(run).rev())
    }

    pub fn bytes_of_units_within(&self, runs: Vec<Span>) -> u64 {
        self.units_within(runs).map(|unit| unit.len).sum()
    }

    /// The bytes of the slabs or pages that are wholly finished.
    pub fn returnable_bytes(&self) -> u64 {
        self.bytes_of_units_within(self.finished_spans(self.least_unit()))
    }

    /// The shortest run that can hold a whole slab or page.
    pub fn least_unit(&self) -> u64 {
        self.space.granularity().unwrap_or(1)
    }

    #[cfg(feature = "model")]
    pub fn validate(&self) {
        self.space.validate();
        self.backlog.validate();
    }

    /// Takes a finished slab or page out of use. The space's next sweep returns it.
    pub fn retire(&mut self, unit: Span) {
        self.remove_finished(unit);
        self.space.retire(unit);
    }

    /// Returns wholly finished slabs or pages to the driver, as long as `keep` bytes stay held.
    pub fn release_finished(&mut self, keep: u64) -> Result<()> {
        self.release_where(|held, len| held >= keep.saturating_add(len))
    }

    /// The same, until at most `most` bytes are held.
    pub fn release_down_to(&mut self, most: u64) -> Result<()> {
        self.release_where(|held, _| held > most)
    }

    /// `goes` gets the bytes that are still held, and the length of a finished slab or page.
    fn release_where(&mut self, goes: impl Fn(u64, u64) -> bool) -> Result<()> {
        let mut held = self.held();
        let units: Vec<Span> = self.units_within(self.finished_spans(self.least_unit())).collect();
        for unit in units {
            if goes(held, unit.len) {
                held -= unit.len;
                self.retire(unit);
            }
        }
        self.space.sweep()
    }
}
