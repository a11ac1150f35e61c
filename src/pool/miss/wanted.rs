//! What a request asks for, and which memory can serve it.

use crate::placement::{GRAIN, SMALL, align_up};
use crate::space::{Source, Space, Zone};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// A block, which may lie in a window.
    Block,
    /// A block at its home addresses.
    Span,
    /// Whole small pages, which need not be neighbours. The caller maps them into a window.
    Pages,
    /// One page for this block alone.
    Page(Source),
    /// One slab for this block alone, which ends where the request does unless it needs more alignment.
    Slab,
}

/// What a request may wait for when there is no room.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Patience {
    /// Nothing. It does not pass the slack either.
    None,
    /// Prompt fences. This is for the interposer, since later work may never end.
    Prompt,
    /// Whatever can free memory.
    LastResorts,
}

#[derive(Clone, Copy)]
pub struct Wanted {
    /// The bytes that become live.
    pub size: u64,
    pub len: u64,
    pub align: u64,
    pub kind: Kind,
    pub patience: Patience,
}

impl Wanted {
    pub fn new(size: u64, len: u64, kind: Kind, patience: Patience) -> Self {
        Self { size, len, align: GRAIN, kind, patience }
    }

    /// The zones whose free memory it can use, with its own first. It has none if only new memory will do.
    pub fn zones(&self, space: &Space) -> &'static [Zone] {
        use Zone::{Large, Medium, Small};
        match (self.kind, space.has_large_pages()) {
            (Kind::Pages, _) if !space.is_mapped() => &[],
            (Kind::Page(_) | Kind::Slab, _) => &[],
            (_, true) if self.len <= SMALL => &[Small, Medium],
            (_, false) if self.len <= SMALL => &[Small, Medium, Large],
            (Kind::Block | Kind::Span, _) if self.len >= space.least_large() => {
                &[Large, Medium, Small]
            }
            (_, true) => &[Medium, Small],
            (_, false) => &[Medium, Large, Small],
        }
    }

    /// The shelf that gets memory of `zone` for it.
    pub fn shelf(&self, space: &Space, zone: Zone) -> Zone {
        match zone {
            _ if self.len <= SMALL => Zone::Small,
            Zone::Large if space.has_large_pages() => Zone::Large,
            _ => Zone::Medium,
        }
    }

    /// Whether it can be made of pages that lie apart.
    pub fn may_be_scattered(&self, space: &Space) -> bool {
        let fits_a_window = self.len > SMALL && self.align <= space.page_len(Zone::Medium);
        space.is_mapped()
            && (self.kind == Kind::Pages || (self.kind == Kind::Block && fits_a_window))
    }

    /// Whether its new memory is pages, and not a slab.
    pub fn gets_pages(&self, space: &Space) -> bool {
        space.is_mapped() || matches!(self.kind, Kind::Pages | Kind::Page(_))
    }

    /// The new memory that is sure to hold it.
    pub fn new_len(&self, space: &Space) -> u64 {
        match self.kind {
            _ if self.gets_pages(space) => align_up(self.len, space.page_len(Zone::Medium)),
            Kind::Slab => self.size + self.align - GRAIN,
            _ => self.len + self.align - GRAIN,
        }
    }
}
