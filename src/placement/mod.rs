//! Which offset a block gets. Placement works on plain numbers and keeps its books on the host.
//!
//! A heap starts empty and is given spans to serve from. Adjacent free spans merge, wherever they
//! came from. Every start and length is a multiple of [`GRAIN`], lengths are not zero, alignments
//! are powers of two, and no span comes within 2^60 of overflowing.
#![forbid(unsafe_code)]

mod bitmap;
mod buddy;
mod caching;
mod first_fit;
mod heap;
mod segregated;
mod span;
mod strategy;

pub use first_fit::FirstFit;
pub use heap::Heap;
pub use span::{GRAIN, SMALL, Span, align_up, difference, intersection, merged, total};
pub use strategy::{Block, Placement, Strategy};
