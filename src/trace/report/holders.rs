//! Who holds the live bytes, at any moment of one walk through a trace.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::sites::{Describer, SiteKey};
use crate::trace::read::Trace;
use crate::trace::read::origins::OriginId;

pub struct Walk<'a> {
    trace: &'a Trace,
    position: usize,
    /// How many allocations it has passed.
    pub time: usize,
    /// Without the bytes that stand for the memory of graphs.
    pub live: u64,
    pub graphs: u64,
    /// The number of the allocation that each slot has.
    slots: Vec<usize>,
    by_origin: HashMap<OriginId, u64>,
    sites: HashMap<OriginId, SiteKey>,
}

impl<'a> Walk<'a> {
    pub fn new(trace: &'a Trace) -> Self {
        let (position, time, live, graphs, by_origin, sites) = Default::default();
        Self { trace, position, time, live, graphs, slots: vec![0; trace.slots], by_origin, sites }
    }

    /// Passes the requests before `position`.
    pub fn advance(&mut self, position: usize) {
        for op in &self.trace.ops[std::mem::replace(&mut self.position, position)..position] {
            if !op.free {
                self.slots[op.slot as usize] = self.time;
                self.time += 1;
            }
            let origin = self.trace.origin(self.slots[op.slot as usize]);
            let kind = if self.trace.is_graphs(origin) { &mut self.graphs } else { &mut self.live };
            for bytes in [kind, self.by_origin.entry(origin).or_default()] {
                *bytes = if op.free { *bytes - op.size } else { *bytes + op.size };
            }
        }
    }

    /// The `count` call sites that have the most live now, each with its largest call stack and its bytes.
    pub fn holders(&mut self, count: usize, describer: &mut Describer) -> Vec<(OriginId, u64)> {
        self.by_origin.retain(|_, bytes| *bytes > 0);
        let mut by_site = HashMap::<_, (u64, (u64, OriginId))>::new();
        for (&id, &bytes) in &self.by_origin {
            let site = *self.sites.entry(id).or_insert_with(|| describer.site(id));
            let (total, largest) = by_site.entry(site).or_default();
            (*total, *largest) = (*total + bytes, (bytes, id).max(*largest));
        }
        let mut holders = Vec::from_iter(by_site.into_values().map(|(total, (_, id))| (id, total)));
        holders.sort_unstable_by_key(|&(id, bytes)| (Reverse(bytes), id));
        holders.truncate(count);
        holders
    }
}
