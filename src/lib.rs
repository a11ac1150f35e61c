//! A stream-ordered CUDA memory pool for cudarc.

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod trace;
