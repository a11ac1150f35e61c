//! How cudarc's events and errors map onto [`order`](crate::order).
//!
//! All reliance on how cudarc behaves is in this module, and the tests run on the oldest and the newest
//! version that `Cargo.toml` admits. [`versions`] has what differs between them. It relies on these facts:
//!
//! - A kernel argument is ordered only through the read and write events of a slice, and only while
//!   the launching stream's `CudaContext` value has an extra stream and tracks events. See [`tracker`].
//! - Any other use gets a guard, whose drop records an event or synchronises. cudarc skips that while
//!   the `CudaContext` value keeps an error, and keeps the guard's own error there. See [`shadow`].
//! - A `CudaStream` destroys its handle only if it owns it, which only its `Debug` text shows. See [`keeper`].
//! - No call but a library's uses more than four buffers at once. See [`footprint`].
//! - The `Debug` text of a launch begins with its stream, and nothing else shows that. See [`launch`].

mod call;
mod context;
mod footprint;
mod graphs;
mod history;
mod home;
mod host_memory;
mod in_flight;
mod keeper;
mod launch;
mod loan;
mod memory;
pub mod operand;
mod shadow;
mod sharing;
mod signal;
mod tracker;
mod versions;
mod witness;

pub use call::Call;
pub use context::{driver_in, open_context, quiet};
pub use footprint::{Footprint, Launcher};
pub use home::{Common, Home};
pub use host_memory::HostMemory;
pub use in_flight::InFlight;
pub use loan::Loan;
pub use memory::{Memory, Slot};
pub use tracker::Access;
pub use versions::NO_FLAGS;
