//! The checkers of the property tests.

#[path = "../../tests/model/check/mod.rs"]
pub mod check;
