//! Who has asked for a block.

use std::panic::Location;

use crate::sync::Arc;

/// Where a block was allocated, and the label of the handle that did it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Origin {
    pub site: &'static Location<'static>,
    pub label: Option<Arc<str>>,
}
