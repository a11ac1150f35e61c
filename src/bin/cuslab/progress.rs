//! A line on the terminal that says what long work is doing.

use std::fmt::Display;
use std::io::{IsTerminal, Write, stderr};
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_millis(200);

/// Shows nothing for short work or where standard error is no terminal, and leaves nothing behind.
pub struct Progress {
    last: Option<Instant>,
    shown: bool,
}

impl Progress {
    pub fn new() -> Self {
        Self { last: stderr().is_terminal().then(Instant::now), shown: false }
    }

    pub fn show(&mut self, text: impl Display) {
        if self.last.is_some_and(|last| last.elapsed() >= INTERVAL) {
            let _ = write!(stderr(), "\r\x1b[K{text}");
            (self.last, self.shown) = (Some(Instant::now()), true);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.shown {
            let _ = write!(stderr(), "\r\x1b[K");
        }
    }
}
