//! The windows that have no block now. They stay mapped, so that a program which repeats itself finds
//! the same pages free again, and stops calling the driver.

use std::collections::BTreeMap;

use crate::order::Waits;
use crate::placement::Span;
use crate::space::{Space, Window};

/// A window that serves one block at a time.
pub struct BlockWindow {
    pub window: Window,
    /// The homes of its pages when they were mapped. Some may have gone back to the driver since.
    pub runs: Vec<Span>,
    /// Covers the work of its earlier blocks.
    pub waits: Waits,
    key: Key,
    pages: u64,
}

/// Whether it is for a growable block, its length, and its number among all windows.
pub type Key = (bool, u64, u64);

#[derive(Default)]
pub struct IdleWindows {
    /// Each with the number of its last use.
    by_size: BTreeMap<Key, (u64, BlockWindow)>,
    by_last_use: BTreeMap<u64, Key>,
    /// How many pages they show. That is what they cost, in host memory and in calls to the driver.
    pages: u64,
    count: u64,
}

impl IdleWindows {
    pub fn pages(&self) -> u64 {
        self.pages
    }

    /// Numbers a new window.
    pub fn admit(&mut self, space: &Space, window: Window, is_growable: bool) -> BlockWindow {
        let (runs, pages) = (space.behind(window.range), space.pages_in(window.range).len() as u64);
        self.count += 1;
        let key = (is_growable, window.range.len, self.count);
        BlockWindow { window, runs, waits: Waits::default(), key, pages }
    }

    pub fn insert(&mut self, window: BlockWindow) {
        self.count += 1;
        self.pages += window.pages;
        self.by_last_use.insert(self.count, window.key);
        self.by_size.insert(window.key, (self.count, window));
    }

    /// Those with at least `len` bytes. The shortest come first, and the oldest among equals.
    pub fn at_least(&self, len: u64, is_growable: bool) -> impl Iterator<Item = (Key, &[Span])> {
        let windows = self.by_size.range((is_growable, len, 0)..(is_growable, u64::MAX, 0));
        windows.map(|(&key, (_, window))| (key, &window.runs[..]))
    }

    pub fn remove(&mut self, key: Key) -> Option<BlockWindow> {
        let (last_use, window) = self.by_size.remove(&key)?;
        self.by_last_use.remove(&last_use);
        self.pages -= window.pages;
        Some(window)
    }

    /// Takes out the one that has been idle for longest, if they have more than `most` pages.
    pub fn remove_beyond(&mut self, most: u64) -> Option<BlockWindow> {
        let (_, &key) = self.by_last_use.first_key_value().filter(|_| self.pages > most)?;
        self.remove(key)
    }
}
