//! The device and the settings that a program runs with.

use cuslab::model::{Memory, Tuning};
use cuslab::{Backing, Builder, Strategy};

use super::Step;
use super::ledger::Padding;

pub const PAGE: u64 = 2 << 20;
const HOST_PAGE: u64 = 4096;

/// A slack never bounds a pool to less than this above its peak.
const LEAST_SLACK: u64 = 4 << 20;
const MOST_MARGIN: u64 = 256 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub memory: Memory,
    pub mapped: bool,
    pub capacity: u64,
    pub limit: Option<u64>,
    pub overflow: u64,
    pub slack: Option<f64>,
    pub guards: bool,
    pub pass_through: bool,
    pub fence_every_free: bool,
    /// Whether the pool is to use its tiny tuning instead of the shipped one.
    pub tiny_tuning: bool,
    /// Some requests are this many times larger, so that a program fills a large room too.
    pub scale: u64,
    /// Whether the program changes the limit and the reserve, resets the peaks and labels its blocks.
    pub is_steered: bool,
    /// Whether the program has growable and shared blocks, and puts the pool to sleep.
    pub is_server: bool,
    pub exportable: bool,
    /// The bytes of the device that another process keeps alive.
    pub foreign: u64,
    pub reserve: u64,
    strategy: Strategy,
    track: bool,
}

impl Setup {
    /// Only a room of 128 MiB or more has a whole page in its budget. Filling one takes many driver
    /// calls, so there is none unless `may_be_large`.
    pub fn new(strategy: Strategy, step: Step, may_be_large: bool) -> Self {
        let [memory, backing, bound, pages, options, debug] = step;
        let memory = match memory % 8 {
            6 => Memory::Pinned,
            7 => Memory::Managed,
            _ => Memory::Device,
        };
        let (is_large, index) = (may_be_large && pages >= 128, u64::from(pages % 32));
        let room = PAGE * if is_large { 64 + index * index / 2 } else { 6 + index };
        let (scale, pass_through) = (if is_large { room >> 24 } else { 1 }, debug % 16 == 15);
        let mapped = memory == Memory::Device && backing % 4 < 3 && !pass_through;
        let is_server = mapped && (debug >> 6 == 2 || debug >> 5 == 7);
        Self {
            memory,
            mapped,
            capacity: match bound % 4 {
                3 => room,
                // This is enough for large pages with the shipped tuning.
                2 if is_large && mapped => 16 << 30,
                _ => (1 << 30).max(4 * room),
            },
            limit: (bound % 4 < 2).then_some(room),
            overflow: 0,
            slack: (options >> 4 & 3 == 3).then_some(if options < 128 { 0.05 } else { 0.25 }),
            guards: debug % 16 == 14,
            pass_through,
            fence_every_free: options >> 2 & 3 == 3,
            tiny_tuning: backing & 4 != 0,
            scale,
            is_steered: debug >> 6 == 3,
            is_server,
            exportable: is_server && backing & 8 != 0,
            foreign: 0,
            strategy,
            reserve: if options & 3 == 3 { 8 << 20 } else { 0 },
            track: options >> 4 == 0b1001,
        }
    }

    /// The same setup with an overflow of `pages`, if it can have one.
    pub fn with_overflow(self, pages: u8) -> Self {
        Self {
            overflow: if self.mapped { u64::from(pages) * self.scale * PAGE } else { 0 },
            ..self
        }
    }

    /// Changes a first step so that it chooses a small room and an overflow.
    #[cfg(test)]
    pub fn make_overflowing([memory, backing, bound, pages, ..]: &mut Step) {
        (*memory, *backing) = (*memory & 0b0011_1000 | 192, *backing & 12);
        (*bound, *pages) = (if *bound % 4 == 2 { 3 } else { *bound }, *pages & 0b1000_0111);
    }

    /// Changes a first step so that it chooses a server with exportable memory.
    #[cfg(test)]
    pub fn make_server([memory, backing, .., debug]: &mut Step) {
        (*memory, *backing, *debug) = (0, *backing & 4 | 8, *debug & 0b0100_1110 | 0b1010_0000);
    }

    /// Whether the pool maps pages and gives a block no more than its own bytes.
    pub fn is_plainly_mapped(&self) -> bool {
        self.mapped && !self.guards
    }

    /// See [`Padding`]. A guard is as long as the block's alignment.
    pub fn padding(&self, align: u64) -> Padding {
        let least = if self.memory == Memory::Managed { HOST_PAGE } else { 256 };
        let (front, back) = if self.guards { (align.max(least), least) } else { (0, 0) };
        (front, back + if self.memory == Memory::Managed { HOST_PAGE } else { 0 })
    }

    /// What the pool can never hold more than.
    pub fn hard_room(&self) -> u64 {
        self.limit.unwrap_or(u64::MAX).min(self.capacity - self.foreign)
    }

    /// The same while it leaves the device's margin.
    pub fn room_before_overflow(&self) -> u64 {
        let margin = if self.overflow > 0 { MOST_MARGIN.min(self.capacity / 64) } else { 0 };
        self.hard_room()
            .min((self.capacity - self.foreign).saturating_sub(margin.next_multiple_of(PAGE)))
    }

    /// The room, once the live bytes have reached `peak`.
    pub fn room(&self, peak: u64) -> u64 {
        let bound = |share| peak + LEAST_SLACK.max((peak as f64 * share) as u64);
        self.slack.map_or(u64::MAX, bound).max(self.reserve).min(self.room_before_overflow())
    }

    /// The room has at least this many of its large pages.
    pub fn large_pages_in_room(&self) -> u64 {
        if self.tiny_tuning { 4 } else { 1024 }
    }

    pub fn tuning(&self) -> Tuning {
        if self.tiny_tuning { Tuning::tiny() } else { Tuning::default() }
    }

    pub fn settings(&self) -> Builder {
        let mut settings = (Builder::default().strategy(self.strategy))
            .backing(if self.mapped { Backing::Mapped } else { Backing::Slabs })
            .reserve(self.reserve as usize)
            .overflow(self.overflow as usize)
            .fence_every_free(self.fence_every_free)
            .exportable(self.exportable)
            .guards(self.guards)
            .pass_through(self.pass_through)
            .track(self.track);
        if let Some(share) = self.slack {
            settings = settings.slack(share);
        }
        if let Some(limit) = self.limit {
            settings = settings.limit(limit as usize);
        }
        settings
    }
}
