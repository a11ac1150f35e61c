//! Choosing what a block is made of when no single free span holds it.
//!
//! Planning moves no memory, so a request can compare plans before it makes anything wait.

use super::place::{Piece, Source, cheapest, widened};
use super::request::Search;
use super::room::Room;
use crate::error::Result;
use crate::order::{Parked, Stream, Waits};
use crate::placement::{GRAIN, Span, align_up, merged};
use crate::pool::builder::Backing;
use crate::pool::stock::{Freed, Stock};
use crate::space::{PAGE, Zone};

/// How far the pool may grow.
#[derive(Clone, Copy, PartialEq)]
pub enum Spend {
    /// Within the preferred bounds, and to little more than the peak live bytes. See `Tuning::snug_share`.
    Snug,
    /// Within the limit, the device and the slack.
    Preferred,
    /// The same, after moving the finished pages of the small zone.
    SmallZoneFirst,
    /// Beyond the slack, once all free pages have moved.
    Any,
}

impl Room {
    pub fn bound(self, spend: Spend) -> u64 {
        match spend {
            Spend::Snug => self.snug,
            Spend::Preferred | Spend::SmallZoneFirst => self.preferred,
            Spend::Any => self.hard,
        }
    }
}

/// What a block may be made of, beside finished memory and new pages.
pub struct Sources {
    /// Whether the pool is short of room, so that free pages may move or go back to the driver.
    pub is_tight: bool,
    /// Memory from the backlog, each with the rank of the wait that it needs. See [`Waits::rank_for`].
    pub pending: Vec<(Parked<Freed>, Option<u64>)>,
}

impl Sources {
    /// The arena's own free spans.
    pub fn nearby() -> Self {
        Self { is_tight: false, pending: Vec::new() }
    }

    /// Every free page, and those of `pending` that `stream` can be ordered after.
    pub fn all(pending: Vec<Parked<Freed>>, stream: &Stream) -> Self {
        let with_rank = |parked: Parked<Freed>| {
            let rank = parked.waits.rank_for(stream);
            (parked, rank)
        };
        Self { is_tight: true, pending: pending.into_iter().map(with_rank).collect() }
    }

    /// What is left of the pending memory.
    pub fn into_pending(self) -> impl Iterator<Item = Parked<Freed>> {
        self.pending.into_iter().map(|(parked, _)| parked)
    }
}

pub struct Plan {
    /// Sorted.
    pieces: Vec<Piece>,
    /// `None` if the block needs a new slab.
    pub place: Option<Span>,
    /// The addresses that need pages.
    pub targets: Vec<Span>,
    /// The pages that move there, and the finished slabs or pages that go back to the driver.
    pub moving: Vec<Span>,
    pub released: Vec<Span>,
    /// What the pool will hold at the least.
    pub held: u64,
}

impl Plan {
    /// The parts of `span` that the pieces cover.
    pub fn within(&self, span: Span) -> impl Iterator<Item = Piece> {
        let first = self.pieces.partition_point(|piece| piece.span.end() <= span.start);
        let part = move |piece: &Piece| Some(Piece { span: piece.span.overlap(span)?, ..*piece });
        self.pieces[first..].iter().map_while(part)
    }

    fn needs_waits(&self) -> bool {
        let mut parts = self.place.iter().flat_map(|&place| self.within(place));
        parts.any(|part| matches!(part.source, Source::Pending(_)))
    }

    /// All that the memory in `spans` still waits for.
    pub fn waits<'s>(&self, spans: impl IntoIterator<Item = &'s Span>, sources: &Sources) -> Waits {
        let mut waits = Waits::default();
        for piece in spans.into_iter().flat_map(|&span| self.within(span)) {
            if let Source::Pending(at) = piece.source {
                sources.pending[at].0.waits.tickets.iter().for_each(|ticket| waits.add(ticket));
            }
        }
        waits
    }
}

impl Search<'_> {
    /// The plan whose youngest wait is oldest. One that needs no wait comes first.
    pub fn plan_with_oldest_waits(
        &self,
        stock: &mut Stock,
        sources: &Sources,
        (room, spend): (Room, Spend),
        slab_len: u64,
    ) -> Result<Option<Plan>> {
        let bound = room.bound(spend);
        // The driver would refuse the addresses for a vast alignment, as if it had none at all.
        if self.len > bound.max(stock.held())
            || self.align > self.core.driver.properties().total_bytes
        {
            return Ok(None);
        }
        let pieces = self.pieces(stock, sources)?;
        let plan = |oldest: u64| {
            let usable = sources.pending.iter().enumerate().filter_map(|(at, (parked, rank))| {
                let span =
                    parked.item.span().filter(|_| rank.is_some_and(|rank| rank <= oldest))?;
                Some(Piece { span, source: Source::Pending(at) })
            });
            let pieces = pieces.iter().copied().chain(usable).collect();
            self.plan(stock, pieces, sources.is_tight, (room, spend), slab_len)
        };
        let mut ranks: Vec<u64> =
            sources.pending.iter().filter_map(|&(_, rank)| rank).filter(|&rank| rank > 0).collect();
        ranks.sort_unstable();
        ranks.dedup();
        Ok(plan(0)
            .or_else(|| plan(*ranks.get(ranks.partition_point(|&rank| plan(rank).is_none()))?)))
    }

    /// The addresses that have no page. There are none in a pool that takes slabs.
    pub fn gaps(&self, stock: &mut Stock) -> Result<Vec<Span>> {
        match stock.space.gaps(self.zone, self.len + self.align, stock.most_held) {
            Err(error) if self.core.settings.backing == Backing::Auto => {
                stock.space.fall_back_to_slabs(error.clone())?;
                // A slab would not survive a reset of the context, as a stream-ordered block must.
                if self.is_as_driver { Err(error) } else { Ok(Vec::new()) }
            }
            gaps => gaps,
        }
    }

    /// The spans that need no wait, and the addresses that have no page.
    fn pieces(&self, stock: &mut Stock, sources: &Sources) -> Result<Vec<Piece>> {
        let mut pieces = Vec::new();
        let mut add = |spans: Vec<Span>, source| {
            pieces.extend(spans.into_iter().map(|span| Piece { span, source }))
        };
        add(self.gaps(stock)?, Source::Unmapped);
        // Small spans can number millions, and those below a page would save less than a page.
        if sources.is_tight {
            let least =
                if stock.space.granularity().is_some() { PAGE } else { self.len.min(PAGE) / 2 };
            for zone in Zone::BOTH {
                add(stock.finished(zone).holes(least), Source::Finished);
            }
        } else if self.zone == Zone::Large {
            add(stock.finished(Zone::Large).holes(1), Source::Finished);
            add(self.arena.lock().shelf(Zone::Large).spans(), Source::Own);
        }
        Ok(pieces)
    }

    /// Chooses a place among `pieces`, and the free pages that pay for what it lacks.
    fn plan(
        &self,
        stock: &Stock,
        mut pieces: Vec<Piece>,
        is_tight: bool,
        (room, spend): (Room, Spend),
        slab_len: u64,
    ) -> Option<Plan> {
        let unit = stock.least_unit();
        let place = cheapest(&mut pieces, self.len, self.align, unit);
        let mut plan = Plan {
            pieces,
            place,
            targets: Vec::new(),
            moving: Vec::new(),
            released: Vec::new(),
            held: 0,
        };
        let gaps = place.iter().flat_map(|&place| plan.within(widened(place, unit)));
        plan.targets =
            gaps.filter(|gap| gap.source == Source::Unmapped).map(|gap| gap.span).collect();
        let mut lacking: u64 = plan.targets.iter().map(|target| target.len).sum();
        let need = if place.is_some() { lacking } else { slab_len };
        plan.held = stock.held() + need;
        if need == 0 {
            return Some(plan);
        }

        let (mut runs, aim) = match spend {
            Spend::SmallZoneFirst => (stock.finished(Zone::Small).holes(PAGE), stock.held()),
            _ if is_tight => (self.free_runs(stock, &plan), room.preferred),
            _ => (Vec::new(), stock.held()),
        };
        // No block can use these where they are, so they move even if there is room to grow.
        runs.extend(stock.finished_in_dedicated().holes(1));
        let is_finished =
            |unit: Span| plan.within(unit).all(|part| part.source == Source::Finished);
        let candidates = || {
            let units = stock.units_within(runs.clone());
            units.filter(|&unit| place.is_none_or(|place| unit.overlap(place).is_none()))
        };
        let (mut held, mut moving, mut released) = (plan.held, Vec::new(), Vec::new());
        // Finished pages go first, since a pending one makes the stream wait or keeps its old address.
        for finished in [true, false] {
            for unit in candidates().filter(|&unit| is_finished(unit) == finished) {
                if held <= aim {
                    break;
                } else if stock.space.is_movable(unit) && lacking > 0 {
                    lacking -= unit.len;
                    moving.push(unit);
                } else if finished && is_tight {
                    released.push(unit);
                } else {
                    continue;
                }
                held -= unit.len;
            }
        }
        let bound = room.bound(spend);
        // A plan that only moves pages is good even if the pool holds more than it should.
        (held <= bound.max(stock.held())).then_some(Plan { moving, released, held, ..plan })
    }

    /// The runs of finished and usable pending memory.
    fn free_runs(&self, stock: &Stock, plan: &Plan) -> Vec<Span> {
        if stock.space.granularity().is_none() {
            return Zone::BOTH.into_iter().flat_map(|zone| stock.finished(zone).holes(1)).collect();
        }
        let free = plan.pieces.iter().filter(|piece| piece.source != Source::Unmapped);
        merged(free.map(|piece| piece.span).collect())
    }

    /// How much to take beyond what the plan needs, so that the next requests need not grow.
    pub fn extra(&self, stock: &Stock, plan: &Plan, room: Room, slab_len: u64) -> u64 {
        let (spare, step) = (room.preferred.saturating_sub(plan.held), self.growth_step(stock));
        match (plan.place, plan.targets.last()) {
            (None, _) => (align_up(slab_len.max(step), PAGE) - slab_len).min(spare) / GRAIN * GRAIN,
            (_, Some(last)) if plan.moving.is_empty() && !plan.needs_waits() => {
                let need: u64 = plan.targets.iter().map(|target| target.len).sum();
                let page_len = stock.space.next_page_len(self.page_sizes(room));
                let after = plan.within(Span::new(last.end(), spare)).next();
                let gap =
                    after.filter(|it| it.source == Source::Unmapped && it.span.start == last.end());
                let wanted = need.max(step).max(page_len) - need;
                wanted.min(gap.map_or(0, |gap| gap.span.len)) / stock.least_unit()
                    * stock.least_unit()
            }
            _ => 0,
        }
    }
}
