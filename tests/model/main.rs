//! The pool on the host model.
#![cfg(not(loom))]

mod check;
mod failures;
mod faults;
mod memory;
mod properties;
mod review;
mod scaling;
mod support;
