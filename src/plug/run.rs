//! How the processes of a program talk to the `cuslab run` that has started it.
//!
//! They share a folder. Each global pool makes a folder in it when it is built, names its recording
//! there, and leaves a summary when its process exits.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::driver::host_bytes;
pub use crate::error::QUIET;
use crate::error::Result;
use crate::pool::{Builder, Core, Survey};
use crate::size::Bytes;

/// The variable that names the shared folder.
pub const FOLDER: &str = "CUSLAB_RUN";
/// In a pool's folder: a link to its recording.
const RECORDING: &str = "recording";
/// In a pool's folder: one line of text.
const SUMMARY: &str = "summary";

fn shared_folder() -> Option<&'static Path> {
    static PATH: OnceLock<Option<PathBuf>> = OnceLock::new();
    PATH.get_or_init(|| std::env::var_os(FOLDER).map(PathBuf::from)).as_deref()
}

/// What a global pool has left in the shared folder.
pub struct Left {
    pub process: u32,
    pub device: u32,
    pub recording: Option<PathBuf>,
    pub summary: Option<String>,
}

pub fn pools_in(folder: &Path) -> std::io::Result<Vec<Left>> {
    let left = |path: PathBuf| {
        let mut numbers = path.file_name()?.to_str()?.split('-').map_while(|it| it.parse().ok());
        let recording = fs::read_link(path.join(RECORDING)).ok();
        let summary = fs::read_to_string(path.join(SUMMARY)).ok();
        Some(Left { process: numbers.next()?, device: numbers.next()?, recording, summary })
    };
    let mut pools: Vec<Left> =
        fs::read_dir(folder)?.filter_map(|it| left(it.ok()?.path())).collect();
    pools.sort_by_key(|pool| (pool.process, pool.device));
    Ok(pools)
}

pub fn record_setting(settings: &Builder) -> Option<PathBuf> {
    settings.record.clone()
}

/// It is an error if the host has too little memory for that.
pub fn has_overflow(settings: &Builder) -> Result<bool> {
    if settings.overflow > 0 {
        settings.check_host(host_bytes()?)?;
    }
    Ok(settings.overflow > 0)
}

/// Puts `tag` before the extension of `path`.
pub fn tagged(path: &Path, tag: impl std::fmt::Display) -> PathBuf {
    let extension = path.extension().map_or_else(String::new, |it| format!(".{}", it.display()));
    path.with_extension(format!("{tag}{extension}"))
}

/// Where the pool of device `ordinal` records, if the setting says `path`. Of the processes of one run,
/// the first to ask gets that name. A process that outlives the run cannot record into its folder.
pub(super) fn recording(path: &Path, ordinal: usize) -> Option<PathBuf> {
    static IS_FIRST: OnceLock<bool> = OnceLock::new();
    let mut path = path.to_owned();
    if let Some(folder) = shared_folder() {
        if path.starts_with(folder) && !folder.exists() {
            return None;
        }
        if !IS_FIRST.get_or_init(|| File::create_new(folder.join("first")).is_ok()) {
            path = tagged(&path, format_args!("pid{}", std::process::id()));
        }
    }
    Some(if ordinal > 0 { tagged(&path, ordinal) } else { path })
}

/// A process can have two copies of cuslab, so the name has an address of this one.
fn folder_of(core: &Core) -> Option<PathBuf> {
    let (process, device) = (std::process::id(), core.driver.properties().ordinal);
    Some(shared_folder()?.join(format!("{process}-{device}-{core:p}")))
}

/// Says that a global pool has been built, and returns whether anybody is listening.
pub(super) fn announce(core: &Core) -> bool {
    let Some(folder) = folder_of(core) else { return false };
    let _ = fs::create_dir(&folder);
    #[cfg(unix)]
    if let Some(path) = &core.settings.record {
        let _ = std::os::unix::fs::symlink(path, folder.join(RECORDING));
    }
    true
}

/// The statistics make no CUDA call, so they can be read at exit.
pub(super) fn summarise(core: &Core) {
    let stats = Survey(core).stats();
    let [live, held] = [stats.peak_live_bytes, stats.peak_held_bytes].map(|it| Bytes(it as u64));
    let mut line = format!(
        "{} allocations, peak live {live}, peak held {held}, {} driver allocations",
        stats.allocations, stats.driver_allocations
    );
    if core.settings.overflow > 0 {
        let [now, peak] =
            [stats.overflow_bytes, stats.peak_overflow_bytes].map(|it| Bytes(it as u64));
        line += &format!(", overflow {now}, peak overflow {peak}");
    }
    let _ = folder_of(core).map(|folder| fs::write(folder.join(SUMMARY), line));
}
