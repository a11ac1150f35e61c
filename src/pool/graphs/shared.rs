//! The pages that the graphs of one stream share as scratch.

use crate::order::Event;
use crate::placement::Span;
use crate::sync::{Arc, Mutex};

pub struct SharedScratch {
    /// The graphs take turns through this event.
    pub turn: Arc<Event>,
    /// The home of each page, and how many graphs map it. Each graph maps the first ones, as many as it needs.
    pages: Mutex<Vec<(Span, usize)>>,
}

impl SharedScratch {
    pub fn new(turn: Arc<Event>) -> Arc<Self> {
        Arc::new(Self { turn, pages: Mutex::default() })
    }
}

/// One graph's part in a [`SharedScratch`].
pub struct Share {
    scratch: Arc<SharedScratch>,
    count: usize,
}

impl Share {
    /// For a graph whose scratch lies on the pages `own`. It also returns the shared pages that are to
    /// take the place of the first of those. The rest of `own` become shared pages.
    pub fn join(scratch: Arc<SharedScratch>, own: &[Span]) -> (Self, Vec<Span>) {
        let mut pages = scratch.pages.lock();
        let present = Vec::from_iter(pages.iter().take(own.len()).map(|&(home, _)| home));
        pages.extend(own[present.len()..].iter().map(|&home| (home, 0)));
        pages[..own.len()].iter_mut().for_each(|(_, graphs)| *graphs += 1);
        drop(pages);
        (Self { scratch, count: own.len() }, present)
    }

    pub fn pages(&self) -> Vec<Span> {
        self.scratch.pages.lock()[..self.count].iter().map(|&(home, _)| home).collect()
    }

    /// Returns the pages that no other graph maps.
    pub fn leave(self) -> Vec<Span> {
        let mut pages = self.scratch.pages.lock();
        pages[..self.count].iter_mut().for_each(|(_, graphs)| *graphs -= 1);
        let used = pages.partition_point(|&(_, graphs)| graphs > 0);
        pages.drain(used..).map(|(home, _)| home).collect()
    }
}
