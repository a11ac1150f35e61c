//! Sees every request while a debug setting is on: records it, and remembers who holds each block.

use std::collections::HashMap;

use super::builder::Builder;
use super::origin::Origin;
use super::recording::{Action, Recording};
use crate::error::{Error, Holder, Holders, Result, warn};
use crate::order::Name;
use crate::sync::{Arc, Mutex};

pub struct Observer {
    log: Mutex<Log>,
    /// The first problem that nobody has asked for yet.
    problem: Mutex<Option<Error>>,
}

struct Log {
    recording: Option<Recording>,
    /// By address, if blocks are tracked.
    blocks: Option<HashMap<u64, (u64, Origin)>>,
    live: u64,
    peak_live: u64,
}

impl Observer {
    pub fn new(settings: &Builder) -> Result<Option<Arc<Self>>> {
        if settings.record.is_none() && !settings.track && !settings.isolates_blocks() {
            return Ok(None);
        }
        let recording = settings.record.as_deref().map(Recording::create).transpose()?;
        let blocks = settings.track.then(HashMap::new);
        let log = Log { recording, blocks, live: 0, peak_live: 0 };
        Ok(Some(Arc::new(Self { log: Mutex::new(log), problem: Mutex::default() })))
    }

    pub fn failed(&self, error: &Error, size: u64, stream: Name, origin: &Origin) {
        self.record(&mut self.log.lock(), Action::Fail(error, origin), size, stream);
    }

    /// Comes after the block is taken.
    pub fn allocated(&self, address: u64, size: u64, stream: Name, origin: Origin) {
        // A growable block can have no bytes.
        if size == 0 {
            return;
        }
        let log = &mut *self.log.lock();
        self.record(log, Action::Allocate(address, &origin), size, stream);
        log.live += size;
        log.peak_live = log.peak_live.max(log.live);
        if let Some(blocks) = &mut log.blocks {
            blocks.insert(address, (size, origin));
        }
    }

    /// Comes before the block can be taken again, so the log never has an address live twice.
    pub fn freed(&self, address: u64, size: u64, stream: Name) {
        if size == 0 {
            return;
        }
        let log = &mut *self.log.lock();
        log.live -= size;
        if let Some(blocks) = &mut log.blocks {
            blocks.remove(&address);
        }
        self.record(log, Action::Free(address), size, stream);
    }

    /// A write that fails ends the recording.
    fn record(&self, log: &mut Log, action: Action, size: u64, stream: Name) {
        if let Some(Err(error)) = log.recording.as_mut().map(|it| it.write(action, size, stream)) {
            self.report(error);
            log.recording = None;
        }
    }

    pub fn report(&self, problem: Error) {
        warn(&problem);
        self.problem.lock().get_or_insert(problem);
    }

    pub fn take_problem(&self) -> Option<Error> {
        self.problem.lock().take()
    }

    /// Exact on any number of streams.
    pub fn peak_live(&self) -> u64 {
        self.log.lock().peak_live
    }

    pub fn reset_peak(&self) {
        let log = &mut *self.log.lock();
        log.peak_live = log.live;
    }

    /// The address and size of each tracked block.
    pub fn blocks(&self) -> Vec<(u64, u64)> {
        self.log
            .lock()
            .blocks
            .iter()
            .flatten()
            .map(|(&address, &(size, _))| (address, size))
            .collect()
    }

    pub fn holders(&self) -> Holders {
        let mut holders: HashMap<Origin, Holder> = HashMap::new();
        for (size, origin) in self.log.lock().blocks.iter().flat_map(HashMap::values) {
            let label = || origin.label.as_deref().map(String::from);
            let new = || Holder { site: origin.site, label: label(), blocks: 0, bytes: 0 };
            let holder = holders.entry(origin.clone()).or_insert_with(new);
            holder.blocks += 1;
            holder.bytes += *size as usize;
        }
        let mut holders: Vec<Holder> = holders.into_values().collect();
        holders.sort_by(|a, b| (b.bytes, a.site, &a.label).cmp(&(a.bytes, b.site, &b.label)));
        Holders(holders)
    }
}
