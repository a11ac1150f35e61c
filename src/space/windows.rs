//! Windows, and the pages that they show.

use std::collections::{BTreeMap, BTreeSet};

use crate::placement::Span;
use crate::sync::{Arc, Queue};

/// A range of addresses where pages can be mapped a second time. Whatever work may use those addresses
/// must keep this value alive: once it is dropped, the next sweep unmaps the pages there.
pub struct Window {
    pub range: Span,
    closed: Arc<Queue<Span>>,
}

impl Drop for Window {
    fn drop(&mut self) {
        self.closed.push(self.range);
    }
}

pub struct Windows {
    /// The home of each page in a window, by its offset there.
    homes: BTreeMap<u64, Span>,
    /// The same as pairs of the home's offset and the window's.
    by_home: BTreeSet<(u64, u64)>,
    closed: Arc<Queue<Span>>,
}

impl Windows {
    pub fn new() -> Self {
        Self { homes: BTreeMap::new(), by_home: BTreeSet::new(), closed: Arc::new(Queue::new()) }
    }

    pub fn open(&self, range: Span) -> Window {
        Window { range, closed: self.closed.clone() }
    }

    /// The range of a window that has been dropped.
    pub fn next_closed(&self) -> Option<Span> {
        self.closed.pop()
    }

    pub fn insert(&mut self, start: u64, home: Span) {
        self.homes.insert(start, home);
        self.by_home.insert((home.start, start));
    }

    pub fn remove(&mut self, start: u64) {
        if let Some(home) = self.homes.remove(&start) {
            self.by_home.remove(&(home.start, start));
        }
    }

    /// Each page that has a byte in `span`: where the window has it, and its home.
    pub fn pages_in(&self, span: Span) -> impl Iterator<Item = (Span, Span)> {
        let before = self.homes.range(..span.start).next_back();
        let pages = before.into_iter().chain(self.homes.range(span.start..span.end()));
        let pages = pages.map(|(&start, &home)| (Span::new(start, home.len), home));
        pages.filter(move |(shown, _)| shown.overlap(span).is_some())
    }

    /// Where windows have the page whose home is `home`.
    pub fn showing(&self, home: Span) -> impl Iterator<Item = Span> {
        let pairs = self.by_home.range((home.start, 0)..=(home.start, u64::MAX));
        pairs.map(move |&(_, start)| Span::new(start, home.len))
    }

    /// The homes of the bytes in `span`, in the window's order and with neighbours joined.
    pub fn behind(&self, span: Span) -> Vec<Span> {
        let mut parts: Vec<Span> = Vec::new();
        for (shown, home) in self.pages_in(span) {
            let Some(part) = shown.overlap(span) else { continue };
            let start = home.start + (part.start - shown.start);
            match parts.last_mut() {
                Some(last) if last.end() == start => last.len += part.len,
                _ => parts.push(Span::new(start, part.len)),
            }
        }
        parts
    }
}
