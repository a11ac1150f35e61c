//! The frees that leave the warm path.
//!
//! A block goes back into its arena if that arena's stream comes after all work on it: no other stream
//! has used it, or `bridge` has made the stream wait for those that did and so passes no users. The free records a fence if it passes the
//! stream's allowance: see [`fence_arena`].
//!
//! Any other block leaves its arena. The free draws a ticket on each stream that the block must wait
//! for, fences every one of them that [`Stream::fence`] can use now, and sends the block through the inbox to the backlog:
//! see [`Release::free`]. A later request that misses its arena polls those fences, or waits for them if
//! there is no room.
//!
//! A block in a window goes either way as the parts behind it.

use super::arena::{Arena, ArenaState, is_in_heap};
use super::core::Core;
use super::detached::Detached;
use super::idle_windows::BlockWindow;
use super::shelf::shelf_of;
use super::stock::Freed;
use super::warm;
use crate::error::Result;
use crate::order::{Effort, Key, Name, Reach, Stream, Ticket, Timing, Users, Waits};
use crate::placement::{Block, align_up};
use crate::space::{PAGE, Zone, address};
use crate::sync::{Arc, Ordering, SpinGuard};

pub struct Release<'a> {
    pub block: Block,
    pub size: u64,
    /// The arena that allocated the block. This is not the home of a page.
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
    /// `home` is the arena's stream, if the block waits for that.
    fn fence_into(&self, waits: &mut Waits, home: Option<Arc<Stream>>) -> Result<()> {
        // The backlog works through the tickets from the last to the first. The allocating stream's
        // comes first, so that stream can take the block back as soon as the other users have finished.
        waits.tickets.extend(home.as_ref().into_iter().chain(self.freed_on).map(Ticket::now));
        let fenced = waits.fence(self.named);
        fenced.and(self.users.fence_into(waits, self.named))
    }

    /// Takes the block back whatever happens. After an error it stays out of use until a later fence
    /// succeeds.
    pub fn free(mut self, core: &Core) -> Result<()> {
        let Self { block, size, home, .. } = self;
        if let Some(observer) = &core.observer {
            observer.freed(address(block.span.start), size, self.stream);
        }
        if is_in_heap(block) && self.stays_home() {
            let mut state = home.lock();
            if warm::put(&mut state, block, size) {
                return Ok(());
            }
            return fence_arena(core, (home, state), block, |stream| Ok(self.names(stream)));
        }

        let (mut waits, mut result) = (Waits::default(), Ok(()));
        let detail = (!is_in_heap(block)).then(|| core.detached.remove(block.span)).flatten();
        let item = match detail {
            Some(Detached::Windowed(parts, window)) => return self.free_parts(core, parts, window),
            Some(Detached::Captured { capture, stream, thread }) => {
                let may_ask = !self.is_drop || thread == core.driver.thread();
                let users = self.captured_users.take().filter(|it| may_ask && it.contains(&stream));
                match users.map_or(Ok(false), |it| capture.keep(&*core.driver, block.span, it)) {
                    Ok(true) => {
                        home.lock().forget(block, size);
                        return Ok(());
                    }
                    kept => result = kept.map(drop),
                }
                waits.gates.push(capture.clone());
                Freed::Captured(block.span, capture)
            }
            Some(Detached::Guarded(guarded)) => Freed::Guarded(guarded),
            Some(Detached::Growable(it)) => Freed::Tail(it.pages_between(0, size), it.window),
            Some(Detached::Shared) => Freed::Shared(block.span),
            None => Freed::Span(block.span),
        };
        let mut state = home.lock();
        state.forget(block, size);
        let home_stream = self.waits_for_home.then(|| state.stream.clone());
        drop(state);

        result = result.and(self.fence_into(&mut waits, home_stream));
        let is_shared = matches!(item, Freed::Shared(_));
        core.stock.send(item, waits);
        if is_shared {
            core.stock.has_pages_to_return.store(true, Ordering::Release);
            result = result.and(return_shared_pages(core));
        }
        result
    }

    /// Frees the `parts` behind a block in `window`. The window becomes idle, and remembers what it must
    /// wait for before it can be unmapped.
    fn free_parts(&self, core: &Core, parts: Vec<Block>, window: BlockWindow) -> Result<()> {
        let (mut waits, mut result) = (Waits::default(), Ok(()));
        let mut state = self.home.lock();
        state.tally.live -= self.size;
        let stream = state.stream.clone();
        // The parts of a block that has overflowed are in no heap.
        if self.stays_home() && parts.iter().all(|&part| is_in_heap(part)) {
            drop(state);
            waits.tickets.push(Ticket::now(&stream));
            for part in parts {
                let mut state = self.home.lock();
                if !state.shelf(shelf_of(part)).put(part, &stream) {
                    let is_named = |stream: &Stream| Ok(self.names(stream));
                    result = result.and(fence_arena(core, (self.home, state), part, is_named));
                }
            }
        } else {
            parts.iter().for_each(|&part| state.forget(part, 0));
            drop(state);
            result = self.fence_into(&mut waits, self.waits_for_home.then_some(stream));
            parts.iter().for_each(|part| core.stock.send(Freed::Span(part.span), waits.clone()));
        }
        core.stock.send(Freed::Window(Box::new(window)), waits);
        result
    }
}

/// Records one prompt fence for all unfenced frees of a shelf, since the free of `block` has passed its
/// allowance. The arena has been locked since that free. `is_named` says whether the current call names
/// the arena's stream.
#[cold]
pub fn fence_arena(
    core: &Core,
    (arena, mut state): (&Arena, SpinGuard<ArenaState>),
    block: Block,
    is_named: impl FnOnce(&Stream) -> Result<bool>,
) -> Result<()> {
    let zone = shelf_of(block);
    let wanted = next_allowance(core, &mut state, zone);
    let (shelf, stream) = state.shelf_and_stream(zone);
    shelf.resize_allowance(&core.arenas.budget, wanted, stream);
    // Small blocks need no fence at rest. A request that wants them takes the shelf's allowance, so the stream's
    // next free is fenced. The null stream is the exception, since it often falls idle for good.
    let may_hide = zone != Zone::Small || stream.key == Key::Null;
    shelf.at_rest = match may_hide && core.arenas.has_several_streams() {
        true => core.arenas.resting_allowance.load(Ordering::Relaxed),
        false => u64::MAX,
    };
    let (ticket, stream): (u64, Arc<Stream>) = (shelf.ticket(), stream.clone());
    core.arenas.list(arena, &mut state, zone);
    drop(state);

    let named = is_named(&stream);
    let fenced = stream.fence(ticket, Timing::Prompt, matches!(named, Ok(true)));
    // A request may have taken the arena off its list while there was no fence to poll.
    core.arenas.list(arena, &mut arena.lock(), zone);
    named.and(fenced).map(drop)
}

/// The allowance that a shelf asks for when a free has passed its present one.
///
/// A stream that has earned an allowance asks for twice what it has just left unfenced, but for
/// little more than the shelf owns, so that the budget is enough for many streams. The allowance
/// halves while the stream only frees, as it does before it ends or falls idle.
fn next_allowance(core: &Core, state: &mut ArenaState, zone: Zone) -> u64 {
    let present = state.shelf(zone).allowance().limit();
    let (unfenced, has_reused) = (state.shelf(zone).unfenced(), state.tally.count_reuse());
    let owned = align_up(state.shelf(zone).owned_bytes(), PAGE);
    let stream = &state.stream;
    let has_earned = state.tally.reuses >= core.tuning().reuses_for_allowance;
    let wanted = match has_earned && has_reused {
        true => present.max((2 * unfenced).min(owned.max(unfenced + unfenced / 8))),
        false => present / 2,
    };
    let is_raw = matches!(stream.key, Key::Created(_) | Key::Unknown) && !stream.is_reachable();
    // No wait for the whole context may be needed to bring the memory of these back.
    if stream.peer.is_some() || (is_raw && core.settings.fence_every_free) { 0 } else { wanted }
}

/// No request needs the page of a shared block, so none would look for it. Instead its free polls it,
/// and so does each allocation of a buffer until the page has gone back to the driver.
pub fn return_shared_pages(core: &Core) -> Result<()> {
    let flag = &core.stock.has_pages_to_return;
    if !flag.load(Ordering::Relaxed) || !flag.swap(false, Ordering::Acquire) {
        return Ok(());
    }
    let stock = &mut *core.stock.lock();
    let polled = stock.poll_backlog(usize::MAX, Effort::Exact, Reach::EVENTS);
    // A graph or a stream that cannot be fenced may keep it for a long time.
    let ends_soon = |waits: &Waits| {
        !waits.has_graph() && waits.tickets.iter().all(|it| it.rank(Timing::Late).is_some())
    };
    if stock.backlog.iter().any(|it| matches!(it.item, Freed::Shared(_)) && ends_soon(&it.waits)) {
        flag.store(true, Ordering::Relaxed);
    }
    polled
}
