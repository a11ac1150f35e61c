//! The reader's error, and safe quoting of a file's text.

use std::{fmt, io};

/// Why a trace could not be read, in one line.
#[derive(Debug)]
pub struct ReadError(String);

impl ReadError {
    pub(super) fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }

    /// Says where the error arose, as in "line 7".
    pub(super) fn at(self, unit: &str, number: u64) -> Self {
        Self(format!("{unit} {number}: {self}"))
    }
}

impl fmt::Display for ReadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for ReadError {}

impl From<io::Error> for ReadError {
    fn from(error: io::Error) -> Self {
        Self(error.to_string())
    }
}

/// Quotes text from a file, shortened and with control characters escaped.
pub fn quote(text: &[u8]) -> String {
    const SHOWN: usize = 40;
    let shown = String::from_utf8_lossy(&text[..text.len().min(SHOWN)]);
    let more = if text.len() > SHOWN { "..." } else { "" };
    format!("{shown:?}{more}")
}

/// Gives "1 line" or "2 lines".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
