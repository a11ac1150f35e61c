//! Runs a test again in a process of its own, which loads the stand-in or the real driver.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{env, fs};

/// Names the child's scratch folder, and so tells it that it is the child.
const SCRATCH: &str = "CUSLAB_TEST_SCRATCH";
const PASSED: &str = "the child has passed";
const GPU_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq)]
pub enum Driver {
    StandIn,
    Real,
    /// A library that cannot be loaded, which hides a real one.
    Missing,
}

/// A folder that is removed after the test.
pub fn scratch() -> PathBuf {
    env::var_os(SCRATCH).expect("this is a test's child").into()
}

/// `path` is the test's, from the crate's name on.
pub fn run(path: &str, driver: Driver, body: impl FnOnce()) {
    if env::var_os(SCRATCH).is_some() {
        if driver == Driver::Real {
            std::thread::spawn(|| {
                std::thread::sleep(GPU_TIMEOUT);
                eprintln!("the test hangs");
                std::process::abort();
            });
        }
        body();
        return println!("{PASSED}");
    }
    // Processes that share a GPU take turns, which would let a stall end too early.
    static GPU: Mutex<()> = Mutex::new(());
    let _alone =
        (driver == Driver::Real).then(|| GPU.lock().unwrap_or_else(PoisonError::into_inner));

    let (_, name) = path.split_once("::").expect("a test is in a module");
    let program = env::current_exe().unwrap();
    let folder =
        env::temp_dir().join(format!("cuslab-{}-{}", std::process::id(), name.replace("::", "-")));
    fs::create_dir(&folder).unwrap();
    let mut command = Command::new(&program);
    command.args([name, "--exact", "--include-ignored", "--nocapture"]).stdin(Stdio::null());
    command.env(SCRATCH, &folder).env_remove("CUSLAB");
    if driver != Driver::Real {
        install(driver, &program, &folder);
        let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let folders = [folder.clone()].into_iter().chain(env::split_paths(&inherited));
        command.env("LD_LIBRARY_PATH", env::join_paths(folders).unwrap());
    }
    let output = command.output().unwrap();
    fs::remove_dir_all(&folder).unwrap();

    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let passed =
        output.status.success() && text.contains(PASSED) && !text.contains("called at exit");
    assert!(passed, "the child ended with {}:\n{text}", output.status);
}

/// cudarc and cuslab look for different names, which must lead to one library.
fn install(driver: Driver, program: &Path, folder: &Path) {
    let library = match driver {
        Driver::Missing => folder.join("empty"),
        _ => program.with_file_name("libstand_in.so"),
    };
    if driver == Driver::Missing {
        fs::write(&library, "").unwrap();
    }
    assert!(library.exists(), "{} is missing: `cargo test` builds it", library.display());
    for name in ["libcuda.so", "libcuda.so.1"] {
        std::os::unix::fs::symlink(&library, folder.join(name)).unwrap();
    }
}
