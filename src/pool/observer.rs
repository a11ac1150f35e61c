//! Sees every request while a debug setting is on: records it, and remembers who holds each block.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::panic::Location;
use std::path::PathBuf;
use std::time::SystemTime;

use super::builder::Builder;
use crate::error::{Error, Holder, Holders, Result, warn};
use crate::order::Name;
use crate::sync::{Arc, Mutex};

/// Where a block was allocated, and the label of the handle that did it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Origin {
    pub site: &'static Location<'static>,
    pub label: Option<Arc<str>>,
}

pub struct Observer {
    log: Mutex<Log>,
    /// The first problem that nobody has asked for yet.
    problem: Mutex<Option<Error>>,
}

struct Log {
    file: Option<(File, PathBuf)>,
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
        let create = |path: &PathBuf| {
            let header = b"Thread,Time,Action,Pointer,Size,Stream\n";
            let file = File::create(path)
                .and_then(|mut file| file.write_all(header).map(|()| (file, path.clone())));
            file.map_err(|error| {
                Error::Recording(format!("cannot record to {}: {error}", path.display()))
            })
        };
        let file = settings.record.as_ref().map(create).transpose()?;
        let log = Log { file, blocks: settings.track.then(HashMap::new), live: 0, peak_live: 0 };
        Ok(Some(Arc::new(Self { log: Mutex::new(log), problem: Mutex::default() })))
    }

    /// Comes after the block is taken. No address means that the request failed.
    pub fn allocated(&self, address: Option<u64>, size: u64, stream: Name, origin: Origin) {
        let log = &mut *self.log.lock();
        let Some(address) = address else {
            return self.write(log, format_args!("allocate failure,(nil)"), size, stream);
        };
        // A growable block can have no bytes.
        if size == 0 {
            return;
        }
        log.live += size;
        log.peak_live = log.peak_live.max(log.live);
        if let Some(blocks) = &mut log.blocks {
            blocks.insert(address, (size, origin));
        }
        self.write(log, format_args!("allocate,{address:#x}"), size, stream);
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
        self.write(log, format_args!("free,{address:#x}"), size, stream);
    }

    /// Each row is one write with no buffer, so that a crash loses nothing.
    fn write(
        &self,
        log: &mut Log,
        action_and_pointer: std::fmt::Arguments,
        size: u64,
        stream: Name,
    ) {
        let Some((file, path)) = &mut log.file else {
            return;
        };
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let (seconds, micros) = (time.as_secs(), time.subsec_micros());
        let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
        let (thread, stream) = (crate::driver::this_thread(), stream.number());
        let row = format!(
            "{thread},{hour:02}:{minute:02}:{second:02}.{micros:06},{action_and_pointer},{size},{stream:#x}\n"
        );
        if let Err(error) = file.write_all(row.as_bytes()) {
            self.report(Error::Recording(format!(
                "recording to {} has stopped: {error}",
                path.display()
            )));
            log.file = None;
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
