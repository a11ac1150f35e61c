//! The pool on the host model.
#![cfg(not(loom))]

mod check;
mod failures;
mod faults;
#[path = "../../benches/host/growth.rs"]
mod growth;
mod large_pages;
mod memory;
mod oracle;
mod other_users;
mod overflow;
mod properties;
mod raw_streams;
mod scaling;
mod support;
mod traces;
mod windows;
