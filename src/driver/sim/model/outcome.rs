//! What the model's driver calls return.

/// A `CUresult` other than success.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    InvalidValue = 1,
    OutOfMemory = 2,
    InvalidHandle = 400,
    CaptureInvalidated = 901,
    CaptureImplicit = 906,
    CapturedEvent = 907,
    Unknown = 999,
}

pub type Outcome<T> = Result<T, Code>;
