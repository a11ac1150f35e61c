//! What the free of a block has to know, if that block is not simply a span of its arena's heap.

use std::collections::HashMap;

use super::graphs::Capture;
use super::guard::Guarded;
use super::idle_windows::BlockWindow;
use crate::order::Name;
use crate::placement::{Block, Span, align_up};
use crate::space::Window;
use crate::sync::{Arc, Mutex};

pub enum Detached {
    /// With the stream and the thread that allocated it.
    Captured {
        capture: Arc<Capture>,
        stream: Name,
        thread: u64,
    },
    Guarded(Box<Guarded>),
    Growable(Growable),
    /// It has one page, which another process may map.
    Shared,
    /// It lies in a window, and these blocks are behind it. They are its arena's, unless one has host pages.
    Windowed(Vec<Block>, BlockWindow),
}

/// A growable block's span is its whole window. Its pages are the first ones there.
#[derive(Clone)]
pub struct Growable {
    pub window: Arc<Window>,
    /// The most bytes that the block may have.
    pub most: u64,
    pub page: u64,
}

impl Growable {
    /// The addresses that a block of `large` bytes has pages at, and one of `small` bytes has not.
    pub fn pages_between(&self, small: u64, large: u64) -> Span {
        let end = |size| self.window.range.start + align_up(size, self.page);
        Span::between(end(small), end(large))
    }
}

/// By the offset of the block.
#[derive(Default)]
pub struct DetachedBlocks(Mutex<HashMap<u64, Detached>>);

impl DetachedBlocks {
    pub fn insert(&self, span: Span, detail: Detached) {
        self.0.lock().insert(span.start, detail);
    }

    /// For the end of a pool. The blocks that were never freed keep their windows for good.
    pub fn leak(&self) {
        self.0.lock().drain().for_each(std::mem::forget);
    }

    pub fn remove(&self, span: Span) -> Option<Detached> {
        self.0.lock().remove(&span.start)
    }

    pub fn read<T>(&self, span: Span, read: impl FnOnce(&Detached) -> Option<T>) -> Option<T> {
        read(self.0.lock().get(&span.start)?)
    }
}
