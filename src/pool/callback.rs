//! The user's callback for a lack of memory.
//!
//! It may do anything, such as wait for a thread that is beginning a capture. So it runs only between
//! two attempts of the outermost call, which holds no lock then, and makes all its checks again afterwards.

use std::cell::Cell;

use super::builder::Builder;
use crate::error::{Error, Result};

#[derive(Clone, Copy, PartialEq)]
enum Attempt {
    None,
    /// The callback, or the caller of [`provisionally`], has its turn next if it lacks memory.
    Early,
    /// The callback has given up. This one's failure is the request's.
    Last,
}

thread_local!(static ATTEMPT: Cell<Attempt> = const { Cell::new(Attempt::None) });

/// Evaluates `$attempt` for as long as it lacks memory and the callback of `$core` asks for that. A closure
/// would lose the caller's location.
macro_rules! retrying {
    ($core:expr, $attempt:expr) => {{
        let attempts = $crate::pool::Attempts::new(&$core.settings);
        loop {
            if let Some(result) = attempts.judge($attempt) {
                break result;
            }
        }
    }};
}
pub(crate) use retrying;

/// It has the pool's settings only in the outermost call, and only if they have a callback.
pub struct Attempts<'a>(Option<&'a Builder>);

impl<'a> Attempts<'a> {
    #[inline]
    pub fn new(settings: &'a Builder) -> Self {
        let applies = settings.on_out_of_memory.is_some() && ATTEMPT.get() == Attempt::None;
        Self(applies.then_some(settings).inspect(|_| ATTEMPT.set(Attempt::Early)))
    }

    /// `None` asks for another attempt.
    #[inline]
    pub fn judge<T>(&self, result: Result<T>) -> Option<Result<T>> {
        let callback = self.0.and_then(|settings| settings.on_out_of_memory.as_ref());
        match (&result, callback) {
            (Err(Error::OutOfMemory(details)), Some(callback))
                if ATTEMPT.get() == Attempt::Early =>
            {
                ATTEMPT.set(Attempt::None);
                ATTEMPT.set(if callback(details) { Attempt::Early } else { Attempt::Last });
                None
            }
            _ => Some(result),
        }
    }
}

impl Drop for Attempts<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.inspect(|_| ATTEMPT.set(Attempt::None));
    }
}

/// Runs `attempt` as one that another will follow if it lacks memory. So it gets no host pages, and that
/// failure is not counted.
pub fn provisionally<T>(attempt: impl FnOnce() -> T) -> T {
    let before = ATTEMPT.replace(Attempt::Early);
    let result = attempt();
    ATTEMPT.set(before);
    result
}

/// Whether something else is still to be tried if the present attempt lacks memory.
pub(super) fn is_provisional() -> bool {
    ATTEMPT.get() == Attempt::Early
}

/// Whether `error` ends its request, so that the statistics and the recording show it.
pub(super) fn is_final(error: &Error) -> bool {
    !matches!(error, Error::OutOfMemory(_)) || !is_provisional()
}
