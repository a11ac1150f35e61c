//! Child processes on the stand-in driver, and folders for their files.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::{env, fs};

use cudarc::driver::{CudaContext, DevicePtr};
use cuslab::{Error, OutOfMemory};

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;
pub type Context = Arc<CudaContext>;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// This variable is set only in a child.
const CHILD: &str = "CUSLAB_RELEASE_0_1_CHILD";
const PASSED: &str = "the child has passed";

/// A new folder, which is removed when this is dropped.
pub struct Folder(PathBuf);

impl Folder {
    pub fn new(name: &str) -> Self {
        let path = env::temp_dir().join(format!("cuslab-0.1-{}-{name}", std::process::id()));
        fs::create_dir_all(&path).unwrap();
        Self(path)
    }

    pub fn path(&self, name: &str) -> String {
        self.0.join(name).to_str().unwrap().to_owned()
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// Runs the test at `path` again in a process that finds the stand-in as its `libcuda`.
pub fn run_in_a_child(path: &str, test: fn(&Context) -> Outcome) {
    if env::var_os(CHILD).is_some() {
        let context = CudaContext::new(0).unwrap();
        test(&context).unwrap();
        context.synchronize().expect("no drop has left an error");
        return println!("{PASSED}");
    }
    let (_, name) = path.split_once("::").expect("a test is in a module");
    let (program, folder) = (env::current_exe().unwrap(), Folder::new(&name.replace("::", "-")));
    let library = program.with_file_name("libstand_in.so");
    assert!(library.exists(), "{} is missing: `cargo test` builds it", library.display());
    for link in ["libcuda.so", "libcuda.so.1"] {
        std::os::unix::fs::symlink(&library, folder.path(link)).unwrap();
    }
    let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let folders = [folder.0.clone()].into_iter().chain(env::split_paths(&inherited));
    let output = Command::new(&program)
        .args([name, "--exact", "--nocapture"])
        .env(CHILD, "1")
        .env("LD_LIBRARY_PATH", env::join_paths(folders).unwrap())
        .env_remove("CUSLAB")
        .stdin(Stdio::null())
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let passed = output.status.success() && text.contains(PASSED);
    assert!(passed, "the child ended with {}:\n{text}", output.status);
}

/// Sets the variable that the global pools read. Only a child may call this.
pub fn configure(settings: &str) {
    assert!(env::var_os(CHILD).is_some());
    // SAFETY: a child runs one test, and nothing else reads the environment meanwhile.
    unsafe { env::set_var("CUSLAB", settings) };
}

/// The text of a file in this repository.
pub fn source(path: &str) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

pub fn address<T>(buffer: &impl DevicePtr<T>) -> u64 {
    buffer.device_ptr(buffer.stream()).0
}

/// Downloads a buffer or a view on its own stream.
pub fn contents(buffer: &impl DevicePtr<u32>) -> Outcome<Vec<u32>> {
    let elements = buffer.stream().clone_dtoh(buffer)?;
    buffer.stream().synchronize()?;
    Ok(elements)
}

#[track_caller]
pub fn out_of_memory<T: std::fmt::Debug>(result: Result<T, Error>) -> OutOfMemory {
    match result {
        Err(Error::OutOfMemory(details)) => *details,
        other => panic!("memory did not run out: {other:?}"),
    }
}

#[track_caller]
pub fn assert_invalid<T: std::fmt::Debug>(result: Result<T, Error>) {
    assert!(matches!(result, Err(Error::InvalidArgument(_))), "{result:?}");
}

/// Asserts that the text has each of `words`, in any letter case.
#[track_caller]
pub fn assert_mentions(text: impl ToString, words: &[&str]) {
    let text = text.to_string().to_lowercase();
    for word in words {
        assert!(text.contains(&word.to_lowercase()), "{word:?} is not in {text:?}");
    }
}
