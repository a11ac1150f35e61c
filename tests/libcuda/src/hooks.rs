//! What tests can ask of the stand-in, and do to it. None of these counts as a driver call.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};

use crate::model::{Code, Touch};
use crate::{Driver, Result, driver};

pub struct Fault {
    /// It applies to the functions whose names start with this.
    prefix: String,
    /// How many such calls succeed first.
    after: u64,
    for_good: bool,
}

impl Driver {
    pub fn injected(&mut self, name: &str) -> Result {
        let Some(fault) = self.fault.as_mut().filter(|fault| name.starts_with(&fault.prefix))
        else {
            return Ok(());
        };
        if fault.after > 0 {
            fault.after -= 1;
            return Ok(());
        }
        self.fault.take_if(|fault| !fault.for_good);
        Err(Code::Unknown.into())
    }
}

/// The text is valid until this thread asks for another.
fn lines(lines: impl IntoIterator<Item = String>) -> *const c_char {
    thread_local!(static TEXT: RefCell<CString> = RefCell::default());
    let text: String = lines.into_iter().map(|line| line + "\n").collect();
    TEXT.set(CString::new(text).expect("no line has a null"));
    TEXT.with_borrow(|text| text.as_ptr())
}

/// The violations since the last call, one a line.
#[unsafe(no_mangle)]
extern "C" fn stand_in_violations() -> *const c_char {
    lines(std::mem::take(&mut driver().model.violations))
}

/// A line such as `3 events` for each kind of thing that is alive.
#[unsafe(no_mangle)]
extern "C" fn stand_in_leaks() -> *const c_char {
    let mut cu = driver();
    cu.note_closed_descriptors();
    let counts = [
        (cu.streams.alive(), "streams"),
        (cu.graphs.alive(), "graphs"),
        (cu.contexts.alive(), "contexts"),
    ];
    let own = counts
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, what)| format!("{count} {what}"));
    lines(cu.model.leaks().into_iter().chain(own))
}

/// A line such as `3 cuEventRecord` for each function that was called since the last call.
#[unsafe(no_mangle)]
extern "C" fn stand_in_calls() -> *const c_char {
    let calls = std::mem::take(&mut driver().model.calls);
    lines(calls.iter().map(|(name, count)| format!("{count} {name}")))
}

/// Lets one operation of a busy stream finish. The host is not told.
#[unsafe(no_mangle)]
extern "C" fn stand_in_advance(choice: usize) {
    driver().model.advance(choice);
}

/// Lets all work finish. The host is not told.
#[unsafe(no_mangle)]
extern "C" fn stand_in_advance_all() {
    driver().model.advance_all();
}

/// Unlike a query, this tells the host nothing.
#[unsafe(no_mangle)]
extern "C" fn stand_in_is_busy(stream: usize) -> bool {
    let mut cu = driver();
    cu.on(stream).is_ok_and(|on| cu.model.is_busy(on) == Ok(true))
}

/// Says that the host touches pinned or managed memory now.
#[unsafe(no_mangle)]
extern "C" fn stand_in_host_access(address: u64, len: u64, write: bool) {
    let cu = &mut *driver();
    cu.model.host_access(Touch { address: cu.twins.resolve(address), len, write });
}

/// Fails a call whose name starts with `prefix`, once `after` such calls have succeeded.
#[unsafe(no_mangle)]
unsafe extern "C" fn stand_in_fail(prefix: *const c_char, after: u64, for_good: bool) {
    // SAFETY: the caller passes a C string.
    let prefix = unsafe { CStr::from_ptr(prefix) }.to_string_lossy().into_owned();
    driver().fault = Some(Fault { prefix, after, for_good });
}

/// Ends the fault. True if it was still to come, or was for good.
#[unsafe(no_mangle)]
extern "C" fn stand_in_heal() -> bool {
    driver().fault.take().is_some()
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_set_version(version: i32) {
    driver().contexts.version = version;
}

/// See `Driver::is_lenient`.
#[unsafe(no_mangle)]
extern "C" fn stand_in_be_lenient() {
    driver().is_lenient = true;
}

/// From now on, a call on `stream` from another thread is a race with a capture.
#[unsafe(no_mangle)]
extern "C" fn stand_in_may_capture(stream: usize) -> bool {
    let mut cu = driver();
    cu.on(stream).is_ok_and(|on| cu.model.may_capture(on).is_ok())
}

/// Makes a device attribute 0.
#[unsafe(no_mangle)]
extern "C" fn stand_in_lack(attribute: u32) {
    driver().contexts.lacking.insert(attribute);
}
