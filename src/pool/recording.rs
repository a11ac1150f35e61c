//! Writes a pool's requests to a file, in RMM's CSV format with four more columns.

use std::fmt;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::origin::Origin;
use crate::error::{Error, OutOfMemory, Result};
use crate::order::Name;

/// RMM's tools find their columns by name, and ignore the last four.
const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream,Site,Label,Error,Room\n";
/// This keeps a row within what the reader accepts.
const MOST_CHARACTERS: usize = 1000;

pub enum Action<'a> {
    Allocate(u64, &'a Origin),
    Free(u64),
    Fail(&'a Error, &'a Origin),
}

pub struct Recording {
    file: File,
    path: PathBuf,
}

impl Recording {
    pub fn create(path: &Path) -> Result<Self> {
        let file = File::create(path)
            .and_then(|mut file| file.write_all(HEADER.as_bytes()).map(|()| file));
        let cannot =
            |error| Error::Recording(format!("cannot record to {}: {error}", path.display()));
        Ok(Self { file: file.map_err(cannot)?, path: path.to_owned() })
    }

    /// Each row is one write with no buffer, so that a crash loses nothing.
    pub fn write(&mut self, action: Action, size: u64, stream: Name) -> Result<()> {
        let room = match action {
            Action::Fail(Error::OutOfMemory(details), _) => room(details),
            _ => None,
        };
        let room = room.map(|bytes| bytes.to_string()).unwrap_or_default();
        let (action, pointer, origin, error) = match action {
            Action::Allocate(address, origin) => ("allocate", address, Some(origin), String::new()),
            Action::Free(address) => ("free", address, None, String::new()),
            Action::Fail(error, origin) => ("allocate failure", 0, Some(origin), error.to_string()),
        };
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let (seconds, micros) = (time.as_secs(), time.subsec_micros());
        let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
        let (thread, stream) = (crate::driver::this_thread(), stream.number());
        let site = origin.and_then(site).unwrap_or_default();
        let label = origin.and_then(|origin| origin.label.as_deref()).unwrap_or_default();
        // An error's later lines list the live blocks, which the rows above already do.
        let [site, label, error] =
            [&site, label, error.lines().next().unwrap_or_default()].map(Field);
        let row = format!(
            "{thread},{hour:02}:{minute:02}:{second:02}.{micros:06},{action},{pointer:#x},{size},{stream:#x},{site},{label},{error},{room}\n"
        );
        self.file.write_all(row.as_bytes()).map_err(|error| {
            Error::Recording(format!("recording to {} has stopped: {error}", self.path.display()))
        })
    }
}

/// The most that the pool could have held, by its limit and the device.
fn room(details: &OutOfMemory) -> Option<usize> {
    let device = details.device_free_bytes.map(|free| details.held_bytes + free);
    device.into_iter().chain(details.limit).min()
}

/// A request from C has its call site in this crate, which would tell the user nothing.
fn site(Origin { site, .. }: &Origin) -> Option<String> {
    let own_sources = Path::new(file!()).ancestors().nth(2)?;
    let is_own = Path::new(site.file()).starts_with(own_sources);
    (!is_own).then(|| format!("{}:{}", site.file(), site.line()))
}

/// Text as a field that stays on one line, and that no spreadsheet takes for a formula.
struct Field<'a>(&'a str);

impl fmt::Display for Field<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(first) = self.0.chars().next() else { return Ok(()) };
        f.write_str(if first.is_alphanumeric() || "/._".contains(first) { "\"" } else { "\"'" })?;
        for character in self.0.chars().take(MOST_CHARACTERS) {
            match character {
                '"' => f.write_str("\"\"")?,
                _ if character.is_control() => write!(f, "{}", character.escape_default())?,
                _ => write!(f, "{character}")?,
            }
        }
        f.write_str("\"")
    }
}
