//! What backs an address: a fixed slab, or a page that is mapped into a reserved range.
//!
//! A page has one *home* address for life, and the layers above keep their books by that alone. A
//! [`Window`] maps pages a second time, which is the one way to make scattered pages contiguous. A page
//! leaves all windows before it goes back to the driver, so a window never shows another page than the
//! books say.
//!
//! This layer knows nothing of streams. Its caller makes sure that no work can reach what it gives up.

mod job;
mod ledger;
mod offset;
mod ranges;
mod saved;
mod units;
mod windows;

pub use job::{Job, Source};
pub use offset::{PAGE, TOO_LARGE, Zone, address, is_on_host};
pub use ranges::refuses_addresses;
pub use saved::Saved;
pub use units::Space;
pub use windows::Window;
