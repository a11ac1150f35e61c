//! The frees that leave the warm path.
//!
//! A block goes back into its arena if that arena's stream comes after all work on it: no other stream
//! has used it, or the stream has waited for those that did. The free records a fence if it passes the
//! stream's allowance: see [`Core::fence_arena`].
//!
//! Any other block leaves its arena. The free draws a ticket on each stream that the block must wait
//! for, fences every one of them that it may use, and sends the block through the inbox to the backlog:
//! see [`Core::free`]. A later request that misses its arena polls those fences, or waits for them if
//! there is no room.
//!
//! A block in an alias goes either way as the spans behind it: see [`Core::free_aliased`].

use super::arena::{ALIASED, Arena, ArenaState, DETACHED};
use super::core::{Core, Detached};
use super::stock::Freed;
use crate::error::Result;
use crate::order::{Key, Name, Parked, Stream, Ticket, Timing, Users, Waits};
use crate::placement::{Block, Span};
use crate::space::{PAGE, Zone, address};
use crate::sync::{Arc, Ordering, SpinGuard};

pub struct Release<'a> {
    pub block: Block,
    pub size: u64,
    /// The arena that allocated the block.
    pub home: &'a Arena,
    /// Whether the block waits for that arena's stream. It need not if the caller has ordered all of
    /// that stream's work on the block before `freed_on`.
    pub waits_for_home: bool,
    /// The stream of a raw free, if that is not the arena's.
    pub freed_on: Option<&'a Arc<Stream>>,
    pub users: &'a Users,
    /// The stream that the call names, which is therefore alive.
    pub named: Option<&'a Stream>,
    /// A drop can happen on any thread, while another one is adding to the block's capture.
    pub is_drop: bool,
    /// The stream that a trace shows for this free.
    pub stream: Name,
    /// All streams that use the block, if they are alive and began to use it inside a capture.
    pub captured_users: Option<Vec<Name>>,
}

impl Release<'_> {
    /// Whether the arena's stream comes after all work on the block.
    fn stays_home(&self) -> bool {
        self.users.is_empty() && self.freed_on.is_none()
    }

    fn names(&self, stream: &Stream) -> bool {
        self.named.is_some_and(|named| named.serial == stream.serial)
    }

    /// Adds a ticket on each stream that the block must wait for, and fences those that may be used.
    /// `home` is the arena's stream.
    fn fence_into(&self, waits: &mut Waits, home: &Arc<Stream>) -> Result<()> {
        // The backlog works through the tickets from the last to the first. The allocating stream's
        // comes first, so that stream can take the block back as soon as the other users have finished.
        let streams = self.waits_for_home.then_some(home).into_iter().chain(self.freed_on);
        waits.tickets.extend(streams.map(Ticket::now));
        let fenced = waits.fence(self.named);
        fenced.and(self.users.fence_into(waits, self.named))
    }
}

impl Core {
    /// Takes the block back whatever happens. After an error it stays out of use until a later fence
    /// succeeds.
    pub(super) fn free(&self, mut release: Release) -> Result<()> {
        let Release { block, size, home, .. } = release;
        if let Some(observer) = &self.observer {
            observer.freed(address(block.span.start), size, release.stream);
        }
        if block.node == ALIASED {
            return self.free_aliased(release);
        }
        let mut state = home.lock();
        if block.node != DETACHED && release.stays_home() {
            if state.put(block, size) {
                return Ok(());
            }
            return self.fence_arena(home, state, block, |stream| Ok(release.names(stream)));
        }
        state.forget(block, size);
        let home_stream = state.stream.clone();
        drop(state);

        let mut parked = Parked { item: Freed::Span(block.span), waits: Waits::default() };
        let mut result = Ok(());
        if block.node == DETACHED {
            let users = release.captured_users.take();
            match self.free_detached((block.span, size), &mut parked, users, release.is_drop) {
                Ok(true) => return Ok(()),
                kept => result = kept.map(drop),
            }
        }
        result = result.and(release.fence_into(&mut parked.waits, &home_stream));
        let is_shared = parked.item.goes_to_driver();
        self.inbox.push(parked);
        if is_shared {
            self.returning.store(true, Ordering::Release);
            result = result.and(self.return_shared_pages());
        }
        result
    }

    /// Frees the parts behind a block in an alias. It always records a fence, which also tells when the
    /// block has stopped using the alias.
    fn free_aliased(&self, release: Release) -> Result<()> {
        let Release { block, size, home, .. } = release;
        let detail = self.detached.lock().remove(&block.span.start);
        let Some(Detached::Aliased(parts, user)) = detail else { return Ok(()) };
        let mut state = home.lock();
        state.tally.live -= size;
        let (shelf, stream) = state.shelf_and_stream(Zone::Large);
        let (stream, mut waits) = (stream.clone(), Waits::default());
        let result;
        if release.stays_home() {
            parts.iter().for_each(|&part| _ = shelf.put(part, &stream));
            waits.tickets.push(Ticket { stream, number: shelf.ticket() });
            result = self.fence_arena(home, state, block, |stream| Ok(release.names(stream)));
        } else {
            parts.iter().for_each(|&part| shelf.forget(part));
            drop(state);
            result = release.fence_into(&mut waits, &stream);
            for part in parts {
                self.inbox.push(Parked { item: Freed::Span(part.span), waits: waits.clone() });
            }
        }
        self.inbox.push(Parked { item: Freed::AliasUse(user), waits });
        result
    }

    /// Adds what a detached block has to wait for. Returns true if nothing is left for the backlog.
    fn free_detached(
        &self,
        (span, size): (Span, u64),
        parked: &mut Parked<Freed>,
        captured_users: Option<Vec<Name>>,
        is_drop: bool,
    ) -> Result<bool> {
        let detail = self.detached.lock().remove(&span.start);
        match detail {
            Some(Detached::Captured { capture, stream, thread }) => {
                parked.waits.gates.push(capture.clone());
                let may_ask = !is_drop || thread == self.driver.thread();
                let users = captured_users.filter(|users| may_ask && users.contains(&stream));
                users.map_or(Ok(false), |users| capture.keep(&*self.driver, span, users))
            }
            Some(Detached::Guarded(guarded)) => {
                parked.item = Freed::Guarded(guarded);
                Ok(false)
            }
            Some(Detached::Dedicated(dedicated)) => {
                Ok(dedicated.given_up(size, 0).map(|pages| parked.item = pages).is_none())
            }
            Some(Detached::Aliased(..)) | None => Ok(false),
        }
    }

    /// Records one prompt fence for all unfenced frees of an arena, since the free of `block` has
    /// passed the allowance. `state` has been locked since that free. `is_named` says whether the
    /// current call names the arena's stream.
    #[cold]
    pub(super) fn fence_arena(
        &self,
        arena: &Arena,
        mut state: SpinGuard<ArenaState>,
        block: Block,
        is_named: impl FnOnce(&Stream) -> Result<bool>,
    ) -> Result<()> {
        let zone = Zone::for_len(block.span.len);
        let wanted = self.next_allowance(&mut state, zone);
        let (shelf, stream) = state.shelf_and_stream(zone);
        shelf.resize_allowance(&self.budget, wanted, stream);
        // Any other stream fences its small blocks in its next call, once a request has asked for them.
        let may_hide = zone == Zone::Large || stream.key == Key::Null;
        shelf.at_rest = match may_hide && self.arenas.is_shared() {
            true => self.resting_allowance.load(Ordering::Relaxed),
            false => u64::MAX,
        };
        let (ticket, stream): (u64, Arc<Stream>) = (shelf.ticket(), stream.clone());
        self.arenas.list(arena, &mut state, zone);
        drop(state);

        let named = is_named(&stream);
        let fenced = stream.fence(ticket, Timing::Prompt, matches!(named, Ok(true)));
        // A request may have taken the arena off its list while there was no fence to poll.
        self.arenas.list(arena, &mut arena.lock(), zone);
        named.and(fenced).map(drop)
    }

    /// The allowance that a shelf asks for when a free has passed its present one, in pages.
    ///
    /// A stream that has earned an allowance asks for twice what it has just left unfenced, but for
    /// little more than the shelf owns, so that the budget is enough for many streams. The allowance
    /// halves while the stream only frees, as it does before it ends or falls idle.
    fn next_allowance(&self, state: &mut ArenaState, zone: Zone) -> u64 {
        let present = state.shelf(zone).allowance().limit();
        let (unfenced, has_reused) = (state.shelf(zone).unfenced(), state.tally.count_reuse());
        let owned = state.shelf(zone).owned_bytes().div_ceil(PAGE);
        let stream = &state.stream;
        let has_earned = state.tally.reuses >= self.tuning().reuses_for_allowance;
        let wanted = match has_earned && has_reused {
            true => present.max((2 * unfenced).min(owned.max(unfenced + unfenced / 8))),
            false => present / 2,
        };
        let is_raw = matches!(stream.key, Key::Created(_) | Key::Unknown) && !stream.is_reachable();
        // No wait for the whole context may be needed to bring the memory of these back.
        if stream.peer.is_some() || (is_raw && self.settings.fence_every_free) { 0 } else { wanted }
    }
}
