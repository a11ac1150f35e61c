//! Curves of bytes over time, with a bounded number of points.

use serde::Serialize;

use crate::trace::read::Trace;

const MOST_POINTS: usize = 1000;

/// Bytes over time. Each point is the most in an equal share of the allocations.
#[derive(Serialize)]
#[serde(transparent)]
pub(super) struct Curve {
    points: Vec<u64>,
    #[serde(skip)]
    allocations: usize,
}

impl Curve {
    pub(super) fn new(trace: &Trace) -> Self {
        Self { points: Vec::new(), allocations: trace.allocations as usize }
    }

    /// The time after the last allocation belongs to the last point.
    pub(super) fn point(&self, time: usize) -> usize {
        let points = self.allocations.min(MOST_POINTS);
        (time * points / self.allocations.max(1)).min(points.saturating_sub(1))
    }

    /// Is called for each time in turn.
    pub(super) fn push(&mut self, time: usize, bytes: u64) {
        let point = self.point(time);
        match self.points.get_mut(point) {
            Some(most) => *most = bytes.max(*most),
            None => self.points.push(bytes),
        }
    }
}
