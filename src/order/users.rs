//! Which other streams than its own have used a block. Buffers and raw blocks both keep this list,
//! and a capture reads it to decide whether it may reuse the block.

use super::fences::{Effort, Timing};
use super::identity::{Key, Name};
use super::reach::Reach;
use super::stream::{Lease, Stream};
use super::waits::{Gate, Ticket, Waits};
use crate::error::Result;
use crate::sync::{Arc, Mutex};

/// Keeps a stream from being destroyed.
pub trait Keeper: Send + Sync {
    /// False if it holds only a borrowed handle, whose owner has promised that it stays alive.
    fn is_owner(&self) -> bool;

    /// Whether the program has let go of the stream, so that no more work can come to it.
    fn is_abandoned(self: Arc<Self>) -> bool;

    /// Drops it for a caller that holds the pool's locks. The end of the stream may release a context, and
    /// the interposer takes locks for that.
    fn drop_under_locks(self: Arc<Self>) {}
}

/// A stream that the pool keeps alive because live blocks were recorded on it. Once the program has
/// abandoned it, it gets a last fence and is let go, so that long-lived blocks do not collect streams.
pub struct Kept {
    stream: Arc<Stream>,
    life: Mutex<Life>,
}

enum Life {
    /// The lease comes first, so that it ends before the stream can.
    Alive { _lease: Lease, keeper: Arc<dyn Keeper> },
    /// This ticket covers all of the stream's work, and has a prompt fence.
    Ended(u64),
}

impl Kept {
    pub(super) fn new(stream: &Arc<Stream>, keeper: Arc<dyn Keeper>) -> Arc<Self> {
        let life = Mutex::new(Life::Alive { _lease: Lease::new(stream), keeper });
        Arc::new(Self { stream: stream.clone(), life })
    }

    fn is_alive(&self) -> bool {
        matches!(*self.life.lock(), Life::Alive { .. })
    }

    /// The ticket for all work that is on the stream now.
    fn ticket(&self) -> Ticket {
        match *self.life.lock() {
            Life::Alive { .. } => Ticket::now(&self.stream),
            Life::Ended(number) => Ticket { stream: self.stream.clone(), number },
        }
    }

    /// Whether the stream has ended and is known to have finished.
    pub(super) fn is_over(&self) -> bool {
        matches!(*self.life.lock(), Life::Ended(last) if self.stream.has_finished(last))
    }

    /// Ends the stream if it is abandoned, and polls it once it has ended.
    pub(super) fn tend(&self) -> Result<()> {
        let life = &mut *self.life.lock();
        if matches!(life, Life::Alive { keeper, .. } if keeper.clone().is_abandoned()) {
            let last = Ticket::now(&self.stream);
            if last.fence(Timing::Prompt, None)? {
                *life = Life::Ended(last.number);
            }
        }
        if let Life::Ended(last) = *life {
            self.stream.poll(last, Effort::Quick, Reach::EVENTS)?;
        }
        Ok(())
    }
}

/// A gate that is always open. It keeps a stream that has yet to be fenced alive beside its ticket.
struct KeptGate(Option<Arc<Kept>>);

impl Gate for KeptGate {
    fn is_open(&self) -> Result<bool> {
        Ok(true)
    }
}

impl Drop for KeptGate {
    fn drop(&mut self) {
        let Some(kept) = self.0.take().and_then(Arc::into_inner) else { return };
        let life = std::mem::replace(&mut *kept.life.lock(), Life::Ended(0));
        if let Life::Alive { _lease: lease, keeper } = life {
            drop(lease);
            keeper.drop_under_locks();
        }
    }
}

#[derive(Clone)]
enum User {
    /// A stream that the pool does not keep alive.
    Borrowed(Arc<Stream>),
    /// `captured` says that it has been capturing since before it first used the block.
    Kept { kept: Arc<Kept>, captured: bool },
    /// Work that is queued already, up to this point.
    Until(Ticket),
    /// Work that is queued already, until this gate opens.
    Gate(Arc<dyn Gate>),
    /// A node of a graph, on a stream that cannot be asked where in the capture it stands.
    Node,
}

/// Most blocks have no other user, so the list is one pointer.
#[derive(Clone, Default)]
#[expect(clippy::box_collection, reason = "it keeps a raw block's record small")]
pub struct Users(Option<Box<Vec<User>>>);

impl Users {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    fn iter(&self) -> impl Iterator<Item = &User> {
        self.0.iter().flat_map(|users| users.iter())
    }

    fn push(&mut self, user: User) {
        self.0.get_or_insert_default().push(user);
    }

    /// How many per-thread streams it lists, beside `stream`.
    pub(super) fn other_threads(&self, stream: &Stream) -> usize {
        let is_other = |it: &Stream| matches!(it.key, Key::Thread(_)) && it.key != stream.key;
        self.iter().filter(|user| matches!(user, User::Borrowed(it) if is_other(it))).count()
    }

    /// Makes the free wait for all that is on `stream` by then.
    pub fn add_stream(&mut self, stream: &Arc<Stream>) {
        // An earlier stream with this name is the same one, or has been destroyed. Then only a wait
        // for its whole context can free the block, and that covers this stream too.
        let is_covered = |user: &User| match user {
            User::Borrowed(known) => (known.name, known.peer) == (stream.name, stream.peer),
            _ => false,
        };
        if !self.iter().any(is_covered) {
            self.push(User::Borrowed(stream.clone()));
        }
    }

    /// The same for a stream that is kept alive. It forgets the streams that are over.
    pub(super) fn add_kept(&mut self, kept: &Arc<Kept>, captured: bool) {
        let users = self.0.get_or_insert_default();
        users.retain(|user| !matches!(user, User::Kept { kept, .. } if kept.is_over()));
        for user in users.iter_mut() {
            if let User::Kept { kept: known, captured: always } = user
                && Arc::ptr_eq(known, kept)
            {
                return *always &= captured;
            }
        }
        users.push(User::Kept { kept: kept.clone(), captured });
    }

    pub fn add_ticket(&mut self, ticket: Ticket) {
        self.push(User::Until(ticket));
    }

    pub fn add_gate(&mut self, gate: Arc<dyn Gate>) {
        self.push(User::Gate(gate));
    }

    /// Notes a use in a capture after which that capture must not reuse the block.
    pub fn add_node(&mut self) {
        if !self.iter().any(|user| matches!(user, User::Node)) {
            self.push(User::Node);
        }
    }

    /// The users' streams, if they are all alive and have used the block only in a capture.
    pub fn captured(&self) -> Option<Vec<Name>> {
        let name = |user: &User| match user {
            User::Kept { kept, captured: true } if kept.is_alive() => Some(kept.stream.name),
            _ => None,
        };
        self.iter().map(name).collect()
    }

    /// Adds all work that the users have queued to `waits`, even after an error, and records a
    /// prompt fence on each stream that can be used. `named` is the stream that the call names.
    pub fn fence_into(&self, waits: &mut Waits, named: Option<&Stream>) -> Result<()> {
        let mut result = Ok(true);
        for user in self.iter() {
            let (ticket, fenced) = match user {
                User::Borrowed(stream) => {
                    let ticket = Ticket::now(stream);
                    let fenced = ticket.fence(Timing::Prompt, named);
                    (ticket, fenced)
                }
                User::Kept { kept, .. } => {
                    let ticket = kept.ticket();
                    let fenced = ticket.fence(Timing::Prompt, named);
                    if !matches!(fenced, Ok(true)) {
                        waits.gates.push(Arc::new(KeptGate(Some(kept.clone()))));
                    }
                    (ticket, fenced)
                }
                User::Until(ticket) => (ticket.clone(), Ok(true)),
                User::Gate(gate) => {
                    waits.gates.push(gate.clone());
                    continue;
                }
                User::Node => continue,
            };
            waits.add(&ticket);
            result = result.and(fenced);
        }
        result.map(drop)
    }
}
