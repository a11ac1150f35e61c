//! Who may still touch freed bytes. This layer knows streams, fences and the budget, and nothing of
//! offsets or pages. `docs/design.md` states the rules that it serves.
//!
//! # The protocol
//!
//! A *fence* is a recorded CUDA event, and each [`Stream`] numbers its own. A [`Ticket`] is the number
//! of a stream's next fence, read after some work was queued, so every fence with that number or a
//! higher one comes after the work. The ticket has *finished* once such a fence is known to be
//! complete.
//!
//! A free draws a ticket on each stream that may have used the block: its own, and its other
//! [`Users`]. The tickets, and any [`Gate`]s, are the block's [`Waits`].
//!
//! - **Rule 1.** A block goes to another owner only when its waits have finished, or when the new
//!   owner's stream comes after each ticket: because it is the same stream, or because it was made
//!   to wait for the ticket's fence.
//! - **Rule 2.** A fence that is recorded in a free is [`Timing::Prompt`], and a request may wait for
//!   it. Any other is [`Timing::Late`]: unrelated work may lie between the free and the fence, so a
//!   request only polls it, until the last resort.
//! - **Rule 3.** A request must be served at once while it fits in 97% of the *room*, which is the most
//!   that the limit, the slack and the device let the pool hold. So a free records
//!   a prompt fence on each stream that is known to be alive and not capturing, unless the block waits for its own stream alone and
//!   fits in that stream's [`Allowance`]. The allowances add up to the [`Budget`] at most, so only that
//!   much finished memory can be hidden behind later work. That is why a request can do without
//!   touching the streams that it does not name: see [`Reach`].

mod backlog;
mod budget;
pub mod capture_lock;
mod fences;
mod identity;
mod nodes;
mod reach;
mod stream;
mod streams;
mod turnstile;
mod users;
mod waits;

pub use backlog::{Backlog, Parked};
pub use budget::{Allowance, Budget};
pub use fences::{Effort, Event, Timing};
pub use identity::{Key, Name};
pub use nodes::{Nodes, Progress, take_turns};
pub use reach::Reach;
pub use stream::{HandleLease, Stream};
pub use streams::{Streams, foreign_stream};
pub use turnstile::Turnstile;
pub use users::{Keeper, Users};
pub use waits::{Gate, Ticket, Waits, lost_fence};
