//! The memory that no arena has: finished memory, the backlog of pending memory, and the space
//! behind both.

use super::graphs::Capture;
use super::guard::Guarded;
use super::idle_windows::{BlockWindow, IdleWindows, Key};
use super::observer::Observer;
use crate::driver::Driver;
use crate::error::{Error, Result};
use crate::order::{Backlog, Effort, Parked, Reach, Waits};
use crate::placement::{FirstFit, Placement, Span};
use crate::space::{PAGE, Saved, Space, Window, Zone};
use crate::sync::Arc;

/// What the backlog holds, by what becomes of it when its waits are over.
pub enum Freed {
    /// It becomes finished memory. It is the one kind that a stream can take earlier, by waiting itself.
    Span(Span),
    /// Its guards are checked first.
    Guarded(Box<Guarded>),
    /// A block of a capture, which may lie in one of that capture's windows.
    Captured(Span, #[expect(dead_code, reason = "it keeps the window")] Arc<Capture>),
    /// All scratch of a graph.
    Scratch(Arc<Capture>),
    /// A part of a growable block's window. Until it has finished, only that block can have it again.
    Tail(Span, Arc<Window>),
    /// A page that another process may have. It goes back to the driver.
    Shared(Span),
    /// It is unmapped. The pages that it shows come back by themselves.
    Window(Box<BlockWindow>),
}

impl Freed {
    /// Whether a request or a lower limit could gain anything by waiting for it.
    pub fn is_worth_a_wait(&self) -> bool {
        !matches!(self, Self::Scratch(_) | Self::Window(_))
    }

    /// The graph whose scratch it is.
    pub fn graph(&self) -> Option<&Arc<Capture>> {
        if let Self::Scratch(graph) = self { Some(graph) } else { None }
    }

    /// The homes of the memory that comes back with it.
    pub fn spans(&self, space: &Space) -> Vec<Span> {
        match self {
            Self::Span(span)
            | Self::Captured(span, _)
            | Self::Tail(span, _)
            | Self::Shared(span) => space.behind(*span),
            Self::Guarded(guarded) => vec![guarded.outer],
            Self::Scratch(graph) => {
                graph.scratch().into_iter().flat_map(|span| space.behind(span)).collect()
            }
            Self::Window(_) => Vec::new(),
        }
    }
}

/// The peaks that the pool has seen.
#[derive(Default)]
pub struct Peaks {
    /// The most live bytes that a request has found.
    pub live: u64,
    /// How often that has been reset.
    pub resets: u64,
    /// Arenas that requests may visit before the live bytes are summed again.
    pub survey_credit: usize,
    /// The most live, pending and cached bytes that statistics have shown. No decision depends on these.
    pub shown: [u64; 3],
}

pub struct Stock {
    pub driver: Arc<dyn Driver>,
    observer: Option<Arc<Observer>>,
    pub space: Space,
    finished: [FirstFit; 4],
    pub backlog: Backlog<Freed>,
    pub idle_windows: IdleWindows,
    freed_windows: Vec<(BlockWindow, Waits)>,
    /// See `Tuning::windows_over_live`.
    windows_over_live: u64,
    /// The limit as the user gave it, and the most that the pool may hold under it or with none.
    pub limit: Option<usize>,
    pub most_held: u64,
    /// The pool gives back nothing below this by itself.
    pub reserve: u64,
    /// The room when it was last measured.
    pub room: u64,
    pub peaks: Peaks,
    /// See `Tuning::growth_for_polls`.
    pub grown_for_polls: u64,
    /// Whether any block has had host pages.
    pub has_overflowed: bool,
    /// While the pool sleeps, the blocks whose bytes were not saved.
    pub discarded: Option<Vec<Span>>,
    pub saved: Saved,
}

impl Stock {
    pub fn new(
        (driver, observer): (Arc<dyn Driver>, Option<Arc<Observer>>),
        space: Space,
        windows_over_live: u64,
    ) -> Self {
        Self {
            discarded: None,
            saved: Saved::new(driver.clone()),
            driver,
            observer,
            space,
            finished: Default::default(),
            backlog: Backlog::default(),
            idle_windows: IdleWindows::default(),
            freed_windows: Vec::new(),
            windows_over_live,
            limit: None,
            most_held: 0,
            reserve: 0,
            room: 0,
            peaks: Peaks::default(),
            grown_for_polls: 0,
            has_overflowed: false,
        }
    }

    pub fn held(&self) -> u64 {
        self.space.held()
    }

    /// The host pages, with those that jobs are about to add.
    pub fn overflow(&self) -> u64 {
        self.space.zone_bytes(Zone::Overflow)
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

    pub fn finished_bytes(&self) -> u64 {
        self.finished.iter().map(FirstFit::bytes).sum()
    }

    /// The runs of finished memory that have at least `least` bytes, in order.
    pub fn finished_spans(&self, least: u64) -> Vec<Span> {
        self.finished.iter().flat_map(|finished| finished.holes(least)).collect()
    }

    pub fn add_finished(&mut self, span: Span) {
        self.finished[Zone::at(span.start) as usize].add(span);
    }

    /// Returns false, and changes nothing, unless all of `span` is finished memory.
    pub fn remove_finished(&mut self, span: Span) -> bool {
        self.finished[Zone::at(span.start) as usize].claim(span).is_some()
    }

    /// Takes back whole pages that no work can touch. A pool of slabs gives its blocks no pages, so there
    /// they go back to the driver.
    pub fn take_back_pages(&mut self, runs: &[Span]) {
        for &run in runs {
            if self.space.is_mapped() {
                self.add_finished(run);
            } else {
                let pages = Vec::from_iter(self.space.units_within(run));
                pages.into_iter().for_each(|page| self.space.retire(page));
            }
        }
    }

    /// Takes in what a free has sent. It changes nothing else, so that reading statistics does not either.
    pub fn receive(&mut self, parked: Parked<Freed>) {
        match parked.item {
            Freed::Window(window) => self.freed_windows.push((*window, parked.waits)),
            _ => self.backlog.push(parked),
        }
    }

    /// Makes the windows idle whose blocks have been freed.
    fn take_in_windows(&mut self) {
        for (mut window, mut waits) in std::mem::take(&mut self.freed_windows) {
            window
                .waits
                .tickets
                .iter()
                .filter(|it| !it.has_finished())
                .for_each(|it| waits.add(it));
            window.waits = waits;
            // A gate can keep a stream or a graph's events alive, so no idle window may have one.
            if window.waits.gates.is_empty() {
                self.keep_idle(window)
            } else {
                self.close_window(window)
            }
        }
    }

    fn keep_idle(&mut self, window: BlockWindow) {
        self.idle_windows.insert(window);
        let most = self.peaks.live.div_ceil(PAGE) * self.windows_over_live;
        while let Some(oldest) = self.idle_windows.remove_beyond(most) {
            self.close_window(oldest);
        }
    }

    /// `None` if a page has left the window for the driver. Another may have that page's home by now.
    pub fn take_idle_window(&mut self, key: Key) -> Option<BlockWindow> {
        let window = self.idle_windows.remove(key)?;
        if self.space.behind(window.window.range) == window.runs {
            return Some(window);
        }
        self.close_window(window);
        None
    }

    pub fn close_idle_windows(&mut self) {
        self.take_in_windows();
        while let Some(window) = self.idle_windows.remove_beyond(0) {
            self.close_window(window);
        }
    }

    /// Has `window` unmapped once its work has finished.
    fn close_window(&mut self, mut window: BlockWindow) {
        let waits = std::mem::take(&mut window.waits);
        self.backlog.push(Parked { item: Freed::Window(Box::new(window)), waits });
    }

    /// Polls up to `count` streams of the backlog, and takes in what has nothing left to wait for.
    pub fn poll_backlog(&mut self, count: usize, effort: Effort, reach: Reach) -> Result<()> {
        self.take_in_windows();
        let mut ready = Vec::new();
        let mut result = self.backlog.poll(count, effort, reach, &mut ready);
        for freed in ready {
            result = result.and(self.finish(freed));
        }
        result.and_then(|()| self.space.sweep())
    }

    fn finish(&mut self, freed: Freed) -> Result<()> {
        let spans = match freed {
            Freed::Span(span) => {
                self.add_finished(span);
                return Ok(());
            }
            Freed::Guarded(guarded) if !self.is_asleep() => {
                if let Err(error) = guarded.check(&*self.driver, self.observer.as_deref()) {
                    let item = Freed::Guarded(guarded);
                    self.backlog.push(Parked { item, waits: Default::default() });
                    return Err(error);
                }
                vec![guarded.outer]
            }
            Freed::Scratch(graph) => {
                graph.give_up().into_iter().flat_map(|span| self.space.behind(span)).collect()
            }
            Freed::Tail(span, window) => {
                self.take_back_pages(&self.space.behind(span));
                let has_pages = |window: &Window| !self.space.behind(window.range).is_empty();
                if let Some(window) = Arc::into_inner(window).filter(has_pages) {
                    let window = self.idle_windows.admit(&self.space, window, true);
                    self.keep_idle(window);
                }
                Vec::new()
            }
            Freed::Shared(page) => {
                self.space.retire(page);
                Vec::new()
            }
            Freed::Guarded(_) | Freed::Captured(..) | Freed::Window(_) => freed.spans(&self.space),
        };
        spans.into_iter().for_each(|span| self.add_finished(span));
        Ok(())
    }

    /// The slabs and pages inside `runs`. Those of the shortest runs come first, so that long runs
    /// stay whole, and the highest first in each.
    pub fn units_within(&self, mut runs: Vec<Span>) -> impl Iterator<Item = Span> {
        runs.sort_by_key(|run| run.len);
        runs.into_iter().flat_map(|run| self.space.units_within(run).rev())
    }

    /// The slabs and pages of `zones` that are wholly finished.
    pub fn finished_units(&self, zones: &[Zone]) -> impl Iterator<Item = Span> {
        let least = |zone| if self.space.is_mapped() { self.space.page_len(zone) } else { 1 };
        self.units_within(zones.iter().flat_map(|&it| self.finished(it).holes(least(it))).collect())
    }

    /// The bytes of all slabs and device pages that are wholly finished.
    pub fn returnable_bytes(&self) -> u64 {
        self.finished_units(&Zone::DEVICE).map(|unit| unit.len).sum()
    }

    /// Returns wholly finished slabs and pages to the driver.
    pub fn release(&mut self, units: &[Span]) -> Result<()> {
        for &unit in units {
            if self.remove_finished(unit) {
                self.space.retire(unit);
            }
        }
        self.space.sweep()
    }

    /// Returns the finished host pages. They are slow to make again, so the calls that bound the held bytes leave them.
    pub fn release_overflow(&mut self) -> Result<()> {
        self.release(&Vec::from_iter(self.finished_units(&[Zone::Overflow])))
    }

    /// Returns all finished slabs and device pages, as long as `keep` bytes stay held.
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
        let is_released = |unit: &Span| goes(held, unit.len).then(|| held -= unit.len).is_some();
        let units = Vec::from_iter(self.finished_units(&Zone::DEVICE).filter(is_released));
        self.release(&units)
    }
}
