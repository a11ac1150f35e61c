//! Running the command, and files to run it on.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

pub const BINARY: &str = env!("CARGO_BIN_EXE_cuslab");
pub const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream\n";
pub const SNAPSHOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/traces/pytorch-snapshot.pickle");
pub const MIB: u64 = 1 << 20;

#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Ran {
    pub fn new(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [out, err] =
            [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
        Self { code: output.status.code(), out, err }
    }

    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.code, Some(0), "{self:?}");
        self
    }

    /// Checks the exit code, and that the message has each of `words`.
    #[track_caller]
    pub fn failed(self, code: i32, words: &[&str]) -> Self {
        assert_eq!(self.code, Some(code), "{self:?}");
        assert!(words.iter().all(|word| self.err.contains(word)), "no {words:?} in {self:?}");
        self
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.succeeded().out).unwrap()
    }
}

pub fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new(BINARY);
    command.args(arguments);
    command
}

pub fn cuslab(arguments: &[&str]) -> Ran {
    Ran::new(&mut command(arguments))
}

pub fn replay(trace: &str, flags: &[&str]) -> Ran {
    Ran::new(command(&["replay", trace, "--simulate"]).args(flags))
}

/// The data in the page for `trace`, and the command's messages.
pub fn report(folder: &Folder, trace: &str, flags: &[&str]) -> (Value, String) {
    let path = folder.path("page.html");
    let ran = Ran::new(command(&["report", trace, "-o", &path]).args(flags)).succeeded();
    let page = fs::read_to_string(path).unwrap();
    let data = page.split_once(r#"type="application/json">"#).unwrap().1;
    (serde_json::from_str(data.split_once("</script>").unwrap().0).unwrap(), ran.err)
}

/// The call site that `origin` refers to in a page's data.
pub fn site<'a>(data: &'a Value, origin: &Value) -> &'a str {
    origin.as_u64().map_or("", |index| data["origins"][index as usize]["site"].as_str().unwrap())
}

pub fn input(name: &str) -> String {
    format!("{}/tests/inputs/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// The writing end of a pipe that nobody reads.
pub fn closed_pipe() -> std::io::PipeWriter {
    std::io::pipe().unwrap().1
}

/// A log that allocates `sizes` on the null stream and frees nothing.
pub fn log(sizes: &[u64]) -> String {
    let mut log = HEADER.to_owned();
    for (pointer, size) in (1..).zip(sizes) {
        writeln!(log, "1,0,allocate,{pointer:#x},{size},0").unwrap();
    }
    log
}

/// A new directory for the running test.
pub struct Folder(PathBuf);

impl Folder {
    pub fn new() -> Self {
        let test = std::thread::current().name().unwrap().replace("::", "-");
        let name = format!("{test}-{}", std::process::id());
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
        fs::create_dir_all(&path).unwrap();
        Self(path)
    }

    pub fn path(&self, name: &str) -> String {
        self.0.join(name).to_str().unwrap().to_owned()
    }

    pub fn file(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        fs::write(self.path(name), contents).unwrap();
        self.path(name)
    }

    pub fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.0).unwrap();
        let mut names =
            Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
        names.sort();
        names
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
