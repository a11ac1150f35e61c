//! What the pool waits for, and what it can know to have finished.
//!
//! The model cannot tell the pool's calls from the program's, so a test names the [`Phase`]. The two
//! know different things: a pool learns nothing when the program synchronises a stream.

use super::Clock;

/// Who is calling the driver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Program,
    /// The pool, inside a free.
    Free,
    /// The pool, inside any other call.
    Pool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitKind {
    /// A stream waits for an event, which was recorded in this phase.
    Stream(Phase),
    /// The host waits for an event, which was recorded in this phase.
    Host(Phase),
    StreamSynchronize,
    ContextSynchronize,
    /// A record on the null stream makes it, and so all blocking streams, wait for each of them.
    NullRecord,
}

/// A wait for work that had not finished.
#[derive(Clone, Debug)]
pub struct Wait {
    pub kind: WaitKind,
    /// The unfinished work, less what a waiting stream already came after.
    pub work: Clock,
}

/// The streams that a [`Fence`] is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Stream(u64),
    /// The null stream and all blocking streams.
    Blocking,
    Context,
}

/// An event that the pool has recorded, or streams that it has found idle or waited for.
#[derive(Clone, Debug)]
pub struct Fence {
    pub scope: Scope,
    pub work: Clock,
}

/// The lists grow until a test empties them.
#[derive(Default)]
pub struct Watch {
    pub phase: Phase,
    /// The waits of every phase.
    pub waits: Vec<Wait>,
    pub fences: Vec<Fence>,
    /// The streams on which the pool has made a call that could race with a capture.
    pub touched: Vec<u64>,
    /// The work that the pool's own queries and waits have shown to be finished.
    pub proven: Clock,
    /// The streams that the program has let go of. No work can follow a fence on one, so the fence is
    /// as good as one from any later free.
    pub abandoned: Vec<u64>,
}
