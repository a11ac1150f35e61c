//! The figures in the pool's own out-of-memory error, which a recording keeps as text.

use super::Failure;
use crate::size::{Bytes, parse_size};

/// Adds what `error` says to `failure`. Its figures are rounded to two decimals.
pub fn with_figures(failure: Failure, error: &str) -> Failure {
    let field = |name: &str| error.split_once(&format!(", {name} "))?.1.split([',', ')']).next();
    let size = |text: &str| parse_size(text).ok().map(|bytes| bytes as u64);
    // Recordings of release 0.1 have only the first of the two.
    let mut on_device = field("free on the device").into_iter().flat_map(|it| it.split(" of "));
    Failure {
        held_bytes: field("held").and_then(size),
        device_free_bytes: on_device.next().and_then(size),
        device_bytes: on_device.next().and_then(size),
        is_limit: failure.room.is_some_and(|room| field("limit") == Some(&Bytes(room).to_string())),
        overflow_limit: field("overflow")
            .and_then(|it| size(it.split_once(" of ")?.1))
            .unwrap_or(0),
        hidden_graph_bytes: field("pending in graphs").and_then(size).unwrap_or(0),
        ..failure
    }
}
