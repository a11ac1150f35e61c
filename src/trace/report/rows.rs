//! The bound on the rows of a table.

/// How many of `count` rows a table lists, if it has space for `most` and a row that sums the rest.
pub(super) fn listed(count: usize, most: usize) -> usize {
    if count <= most + 1 { count } else { most }
}
