//! A file that is replaced whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::{Error, ErrorKind, Result, Write};
use std::path::{Path, PathBuf};

pub enum Output {
    /// Written beside `path` and then renamed. It keeps the permissions of the file it replaces.
    File { path: PathBuf, permissions: Option<Permissions> },
    /// A pipe or a device, which a rename would remove.
    Stream(PathBuf),
}

impl Output {
    /// Finds out now, before any long work, whether `path` can be written. It may not be `input`.
    pub fn new(path: &Path, input: &Path) -> Result<Self> {
        let (path, permissions) = match fs::metadata(path) {
            Ok(old) if old.is_dir() => return Err(Error::other("it is a directory")),
            Ok(old) if !old.is_file() => return Ok(Self::Stream(path.to_owned())),
            Ok(old) => (fs::canonicalize(path)?, Some(old.permissions())),
            Err(error) if error.kind() == ErrorKind::NotFound => (path.to_owned(), None),
            Err(error) => return Err(error),
        };
        if fs::canonicalize(input).is_ok_and(|input| input == path) {
            return Err(Error::other("it is the trace itself"));
        }
        if permissions.as_ref().is_some_and(Permissions::readonly) {
            return Err(Error::other("it is read-only"));
        }
        // The draft is not kept, since an interrupted command would leave it behind.
        let draft = draft_of(&path);
        File::create_new(&draft)?;
        fs::remove_file(&draft)?;
        Ok(Self::File { path, permissions })
    }

    pub fn write(self, contents: &[u8]) -> Result<()> {
        let (path, permissions) = match self {
            Self::File { path, permissions } => (path, permissions),
            Self::Stream(path) => return fs::write(path, contents),
        };
        let draft = draft_of(&path);
        let mut file = File::create_new(&draft)?;
        let finish = || {
            permissions.map_or(Ok(()), |permissions| file.set_permissions(permissions))?;
            file.write_all(contents)?;
            file.sync_all()?;
            fs::rename(&draft, &path)
        };
        finish().inspect_err(|_| drop(fs::remove_file(&draft)))
    }
}

fn draft_of(path: &Path) -> PathBuf {
    path.with_file_name(format!(".cuslab-{}.tmp", std::process::id()))
}
