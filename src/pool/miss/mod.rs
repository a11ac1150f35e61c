//! A request that its arena could not serve.
//!
//! [`attempts`] has the order in which it is tried: first those of [`roomy`], and then those of [`tight`].
//! They work on one [`search`], and use:
//!
//! - [`handover`], to give memory to the request's arena and take the block from there;
//! - [`polls`], to find the memory that other streams have finished with;
//! - [`growth`], to learn how much the pool may hold and to take memory from the driver;
//! - [`windows`], to make one block of pages that lie apart;
//! - [`plan`], to choose among all free memory when there is no room to grow.

mod attempts;
mod growth;
mod handover;
mod plan;
mod polls;
mod roomy;
mod search;
mod tight;
mod wanted;
mod windows;

pub use attempts::{block, finished_span, pages, try_pages};
pub use growth::Growth;
pub use wanted::{Kind, Patience, Wanted};
