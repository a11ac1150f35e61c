//! The live bytes of each label.
//!
//! Each labelled handle has a counter of its own, so two streams that use one label share nothing.
//! Reading the statistics sums the counters by name.

use std::collections::BTreeMap;

use crossbeam::utils::CachePadded;

use crate::sync::{Arc, AtomicU64, Mutex, Ordering};

pub struct Label {
    pub name: Arc<str>,
    live: CachePadded<AtomicU64>,
}

impl Label {
    #[inline(always)]
    pub fn allocated(&self, size: u64) {
        self.live.fetch_add(size, Ordering::Relaxed);
    }

    #[inline(always)]
    pub fn freed(&self, size: u64) {
        self.live.fetch_sub(size, Ordering::Relaxed);
    }
}

/// The counters that are in use, by their addresses.
#[derive(Default)]
pub struct Labels(Mutex<BTreeMap<usize, Arc<Label>>>);

impl Labels {
    pub fn add(&self, name: Arc<str>) -> Arc<Label> {
        let label = Arc::new(Label { name, live: AtomicU64::new(0).into() });
        self.0.lock().insert(Arc::as_ptr(&label).addr(), label.clone());
        label
    }

    pub fn remove(&self, label: &Arc<Label>) {
        self.0.lock().remove(&Arc::as_ptr(label).addr());
    }

    pub fn live_bytes(&self) -> BTreeMap<String, usize> {
        let mut sums = BTreeMap::new();
        for label in self.0.lock().values() {
            let live = label.live.load(Ordering::Relaxed) as usize;
            *sums.entry(label.name.to_string()).or_default() += live;
        }
        sums
    }
}
