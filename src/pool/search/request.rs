//! One request that has missed its arena, and how it hands memory to that arena.

use super::dedicated::Target;
use crate::order::{Key, Reach, Stream};
use crate::placement::{Block, Span};
use crate::pool::arena::{Pin, Tally};
use crate::pool::core::Core;
use crate::pool::stock::Stock;
use crate::space::{PAGE, Zone};

/// A block, and the ticket on its stream that covers its earlier owners.
pub type Found = (Block, u64);

pub struct Search<'a> {
    pub core: &'a Core,
    pub arena: &'a Pin,
    /// The arena's counts when the search began.
    pub tally: Tally,
    pub size: u64,
    pub len: u64,
    pub align: u64,
    pub zone: Zone,
    /// The addresses that need pages, if the request is not free to choose them.
    pub target: Option<Target>,
    /// Whether the block may lie in an alias.
    pub may_alias: bool,
    /// See `Needs::AsDriver`.
    pub is_as_driver: bool,
    /// The most live bytes that the pool is known to have had, with this request.
    pub peak_live: u64,
    /// What the driver has shown during this search: it has room for the pool to hold at least the
    /// first, and at most the second.
    pub driver_room: (u64, u64),
    /// By how much the second shrinks at the next refusal.
    pub retreat: u64,
    /// Whether its polls have met no other stream in the middle of its work.
    pub is_alone: bool,
    /// The freed bytes that its polls have left in other arenas, behind work that is still running.
    pub unfinished: u64,
}

impl<'a> Search<'a> {
    pub fn new(
        core: &'a Core,
        arena: &'a Pin,
        stock: &mut Stock,
        (size, len, align): (u64, u64, u64),
    ) -> Self {
        let tally = arena.lock().tally;
        let mut search = Self {
            core,
            arena,
            tally,
            size,
            len,
            align,
            zone: Zone::for_len(len),
            target: None,
            may_alias: false,
            is_as_driver: false,
            peak_live: stock.peak_live.max(tally.peak_live).max(tally.live + size),
            driver_room: (0, u64::MAX),
            retreat: PAGE,
            is_alone: true,
            unfinished: 0,
        };
        stock.survey_credit += core.tuning().surveyed_arenas;
        if stock.survey_credit >= core.arenas.len() {
            stock.survey_credit = 0;
            search.survey();
        }
        search
    }

    /// Visits every arena to bring `peak_live` up to date, and returns the live bytes.
    pub fn survey(&mut self) -> u64 {
        let (live, peak) = self.core.live_bytes();
        self.peak_live = self.peak_live.max(peak).max(live + self.size);
        live
    }

    pub fn stream(&self) -> &'a Stream {
        &self.arena.stream
    }

    /// The request names its own stream.
    pub fn named(&self) -> Option<&'a Stream> {
        Some(self.stream()).filter(|stream| stream.key != Key::Host)
    }

    pub fn reach(&self) -> Reach {
        Reach::only(self.named().map(|stream| stream.serial))
    }

    /// Gives `spans`, each with its ticket, to the arena. Then it takes a block wherever the strategy
    /// finds one, or else at `place`. That fails only if another thread has just taken a part of it.
    pub fn hand_out(
        &self,
        stock: &Stock,
        spans: &[(Span, u64)],
        place: Option<Span>,
    ) -> Option<Found> {
        spans.iter().for_each(|&(span, _)| self.core.arenas.set_owner(span, &self.arena.arena));
        let mut state = self.arena.lock();
        let shelf = state.shelf(self.zone);
        spans.iter().for_each(|&(span, ticket)| shelf.receive(span, ticket));
        if self.zone == Zone::Small {
            let (owned, most) = (shelf.owned_bytes(), self.core.tuning().loose_heap);
            let spare = self.small_spare(stock, owned);
            shelf.set_spare(spare, spare > 0 && owned <= most);
        }
        let block = shelf.alloc(self.len, self.align).or_else(|| shelf.claim(place?));
        let found = block.map(|block| (block, shelf.ticket()));
        if shelf.free_bytes() > 0 {
            self.core.arenas.list(self.arena, &mut state, self.zone);
        }
        found
    }

    /// Gives the arena exactly `place`, and takes it again as the block.
    pub fn hand_out_exactly(&self, place: Span) -> Option<Block> {
        self.core.arenas.set_owner(place, &self.arena.arena);
        let mut state = self.arena.lock();
        state.shelf(self.zone).receive(place, 0);
        state.shelf(self.zone).claim(place)
    }

    /// How much of the `owned` bytes of a heap of small blocks is to stay free. None is if the heap
    /// has less than a page, or the pool is short of room.
    fn small_spare(&self, stock: &Stock, owned: u64) -> u64 {
        let tuning = self.core.tuning();
        let (sixteenths, most) = tuning.small_spare;
        if owned < PAGE || stock.room / 2 < stock.held() {
            0
        } else {
            most.min(owned / 16 * sixteenths)
        }
    }
}
