//! The live blocks of each label.
//!
//! Each labelled handle has a table of its own, so two streams that use one label share nothing. A raw
//! block gets its label after its allocation, and its arena keeps that.

use std::collections::BTreeMap;

use crossbeam::utils::CachePadded;

use super::arenas::Arenas;
use super::raw_blocks::RawBlocks;
use crate::placement::Span;
use crate::space::address;
use crate::sync::{Arc, Mutex, SpinLock};

pub struct Label {
    pub name: Arc<str>,
    table: CachePadded<SpinLock<Table>>,
}

#[derive(Default)]
struct Table {
    blocks: RawBlocks,
    live: u64,
}

impl Label {
    #[inline(never)]
    pub fn allocated(&self, span: Span, size: u64) {
        if size > 0 {
            let table = &mut *self.table.lock();
            table.blocks.insert(span.into(), size);
            table.live += size;
        }
    }

    #[inline(never)]
    pub fn freed(&self, span: Span) {
        let table = &mut *self.table.lock();
        let removed = table.blocks.remove_if(address(span.start), |_| true);
        table.live -= removed.map_or(0, |(_, size)| size);
    }
}

/// The tables that are in use, by their addresses.
#[derive(Default)]
pub struct Labels(Mutex<BTreeMap<usize, Arc<Label>>>);

impl Labels {
    pub fn add(&self, name: Arc<str>) -> Arc<Label> {
        let label = Arc::new(Label { name, table: SpinLock::new(Table::default()).into() });
        self.0.lock().insert(Arc::as_ptr(&label).addr(), label.clone());
        label
    }

    pub fn remove(&self, label: &Arc<Label>) {
        self.0.lock().remove(&Arc::as_ptr(label).addr());
    }

    pub fn live_bytes(&self, arenas: &Arenas) -> BTreeMap<String, usize> {
        let mut sums = BTreeMap::new();
        let mut add = |label: &str, bytes| *sums.entry(label.into()).or_default() += bytes as usize;
        self.0.lock().values().for_each(|label| add(&label.name, label.table.lock().live));
        each_raw_block(arenas, |label, block| add(label, block.len));
        sums
    }

    /// `visit` gets each label, with the offset and the requested size of each of its blocks.
    pub fn each_block(&self, arenas: &Arenas, mut visit: impl FnMut(&str, Span)) {
        for label in self.0.lock().values() {
            label.table.lock().blocks.requests().for_each(|block| visit(&label.name, block));
        }
        each_raw_block(arenas, visit);
    }
}

fn each_raw_block(arenas: &Arenas, mut visit: impl FnMut(&str, Span)) {
    for arena in arenas.all().0 {
        let labelled = arena.lock().raw_blocks.labelled();
        labelled.into_iter().for_each(|(label, block)| visit(&label, block));
    }
}
