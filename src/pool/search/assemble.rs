//! A block that no single free span holds, made of neighbours and new or moved memory.

use super::{Found, Search};
use crate::error::Result;
use crate::placement::{Placement, Span};
use crate::pool::central::Central;
use crate::pool::growth::Room;
use crate::pool::plan::{Piece, Source, cheapest, widened};
use crate::slab::Zone;
use crate::stream::{Key, Ticket};

impl Search<'_> {
    /// Takes new or moved memory only if there is `room`. Once `pressed`, it waits for other streams.
    pub(super) fn assemble(
        &mut self,
        central: &mut Central,
        pressed: bool,
        room: Option<Room>,
    ) -> Result<Option<Found>> {
        if self.len > self.core.limit {
            return Ok(None);
        }
        loop {
            let mut pieces = self.pieces(central, pressed, room.is_some())?;
            let unit = central.slabs.granularity.unwrap_or(1);
            let place = cheapest(&mut pieces, self.len, self.align, unit);
            // With room to spare, the lane also gets the clean holes that were too small, and so fills
            // the lowest addresses first. Without, it gets whole pages, so that their ends merge.
            let reach = |piece: &Piece, place: Span| match piece.source {
                Source::Clean if !pressed && piece.span.len < self.len => {
                    Span::between(0, place.end())
                }
                Source::Clean if pressed => widened(place, unit),
                _ => place,
            };
            let used = |piece: &Piece| {
                Some(Piece { span: piece.span.overlap(reach(piece, place?))?, ..*piece })
            };
            let used: Vec<Piece> = pieces.iter().filter_map(used).collect();

            // A wait that then proves needless does no harm, whereas new memory must not be lost.
            let mut after_work = false;
            for piece in &used {
                if let Source::Parked(at) = piece.source {
                    after_work = true;
                    self.wait_on_device(&central.parked[at].tickets)?;
                }
            }
            let grown = match room {
                Some(room) => self.grow(central, (&pieces, place), pressed, room)?,
                None => place.map(|place| (Vec::new(), place)),
            };
            let Some((mut spans, place)) = grown else {
                return Ok(None);
            };

            for &Piece { span, source } in &used {
                match source {
                    Source::Own | Source::Unmapped => continue,
                    Source::Clean => central.remove_clean(span),
                    Source::Parked(at) => {
                        let spans = &mut central.parked[at].spans;
                        *spans = spans.iter().flat_map(|parked| parked.without(place)).collect();
                    }
                }
                spans.push(span);
            }
            central.parked.retain(|parked| !parked.spans.is_empty());
            // This fails only if another thread has just taken the lane's own part of the place.
            if let Some(found) = self.hand_out(central, &spans, place, after_work) {
                return Ok(Some(found));
            }
        }
    }

    /// Returns the new memory, and the place of the block. With no place, it takes a slab.
    fn grow(
        &mut self,
        central: &mut Central,
        (pieces, place): (&[Piece], Option<Span>),
        pressed: bool,
        room: Room,
    ) -> Result<Option<(Vec<Span>, Span)>> {
        let before = central.slabs.ledger.allocations;
        let grown = match place {
            Some(place) => {
                self.growth.back(central, pieces, place, pressed, room)?.map(|new| (new, place))
            }
            None => self.growth.slab(central, self.len, self.align, pressed, room)?,
        };
        self.lane.lock().tally.driver_allocations += central.slabs.ledger.allocations - before;
        Ok(grown)
    }

    /// What a block may be made of.
    fn pieces(&self, central: &mut Central, pressed: bool, growing: bool) -> Result<Vec<Piece>> {
        let mut pieces = Vec::new();
        let mut add = |spans: &[Span], source| {
            pieces.extend(spans.iter().map(|&span| Piece { span, source }))
        };
        if growing {
            add(
                &central.slabs.gaps(self.zone, self.len + self.align, self.core.limit)?,
                Source::Unmapped,
            );
        }
        if pressed {
            add(&central.clean_spans(), Source::Clean);
            let can_wait = self.can_wait()?;
            let ordered =
                |ticket: &Ticket| ticket.is_on(Some(self.lane)) || (can_wait && ticket.is_fenced());
            for (at, parked) in central.parked.iter().enumerate() {
                if parked.gates.is_empty() && parked.tickets.iter().all(ordered) {
                    add(&parked.spans, Source::Parked(at));
                }
            }
        } else if self.zone == Zone::Large {
            // Small spans can number millions, and joining them would save less than a page.
            add(&central.clean(self.zone).spans(), Source::Clean);
            add(&self.lane.lock().shelf(self.zone).spans(), Source::Own);
        }
        Ok(pieces)
    }

    /// The host is on no stream, and the null stream may not be used beside a blocking capture.
    fn can_wait(&self) -> Result<bool> {
        let state = self.lane.lock();
        Ok(state.key != Key::Host && !self.core.driver.is_capturing(state.name.handle)?)
    }

    fn wait_on_device(&self, tickets: &[Ticket]) -> Result<()> {
        let stream = self.lane.lock().name.handle;
        for ticket in tickets.iter().filter(|ticket| !ticket.is_on(Some(self.lane))) {
            if !ticket.wait_with(|event| event.stream_wait(stream))? {
                return Err(crate::stream::lost_fence());
            }
        }
        Ok(())
    }
}
