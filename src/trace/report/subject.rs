//! The trace that a report is about, and the command that replays it.

use std::path::Path;

/// The trace as the user named it.
pub struct Subject<'a> {
    pub path: &'a Path,
    /// Whether the file will still be there for the commands on the page.
    pub is_lasting: bool,
    pub device: Option<u32>,
    pub device_memory: Option<u64>,
    /// The recorded program and its arguments, quoted for a shell.
    pub program: Option<&'a str>,
}

impl Subject<'_> {
    /// The start of a shell command that replays the same trace on the same simulated device.
    pub(super) fn replay_command(&self) -> Option<String> {
        let path = self.path.to_str().filter(|_| self.is_lasting)?;
        let path = if path.starts_with('-') { format!("./{path}") } else { path.to_owned() };
        let mut command = format!("cuslab replay {} --simulate", shlex::try_quote(&path).ok()?);
        command.extend(self.device.map(|device| format!(" --device {device}")));
        command.extend(self.device_memory.map(|bytes| format!(" --device-memory {bytes}")));
        Some(command)
    }
}
