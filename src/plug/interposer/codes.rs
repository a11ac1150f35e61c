//! The driver's result codes, and what the interposer prints beside them.

use std::fmt::Display;
use std::sync::Once;

use crate::error::{Error, Shortage, inform, warn};

/// A `CUresult`.
pub type Code = u32;
pub const SUCCESS: Code = 0;
pub const INVALID_VALUE: Code = 1;
pub const OUT_OF_MEMORY: Code = 2;
pub const NOT_FOUND: Code = 500;

/// The driver's function, with the program's arguments.
pub trait Call: Fn() -> Code {}

impl<F: Fn() -> Code> Call for F {}

/// Prints `text` the first time that `once` is given, unless the user has asked for quiet.
pub fn note(once: &Once, text: impl Display) {
    once.call_once(|| inform(text));
}

/// A `CUresult` cannot carry a reason, so one that the code does not tell is printed.
#[cold]
pub fn code_of(error: Error) -> Code {
    static SHORTAGE: Once = Once::new();
    match &error {
        Error::Driver { .. } => {}
        Error::OutOfMemory(details) if details.overflow_limit > 0 => note(&SHORTAGE, &error),
        Error::OutOfMemory(details) if details.cause == Shortage::Device => {}
        // Programs probe for the largest size that fits.
        Error::OutOfMemory(details) if details.limit.is_some() => note(&SHORTAGE, &error),
        Error::OutOfMemory(_) => {}
        _ => warn(&error),
    }
    error.number()
}
