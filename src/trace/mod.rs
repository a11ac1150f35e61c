//! Reading, replaying and reporting on recorded traces, for the `cuslab` command and the
//! benchmarks. This is not a stable interface.

pub mod read;
pub mod replay;
pub mod report;
pub mod targets;

pub use crate::size::{Bytes, parse_size};

/// The strategies, in the order in which tables show them.
pub const STRATEGIES: [crate::Strategy; 3] = crate::Strategy::ALL;
