//! How a program that looks up the driver's functions gets the replacements, and how those find the
//! driver's own.
//!
//! The real lookup always runs. Its result is replaced if it is the address of a function in the table,
//! so neither versions nor `_ptsz` variants can be mistaken for each other.
//!
//! If another library replaces any of these functions too, or keeps lookups from reaching cuslab, then
//! some calls would come here and others would not. So cuslab then *stands aside*, and passes every call on.

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Once, OnceLock};

use super::codes::{Call, Code, SUCCESS, note};
use super::loader::{self, Dlsym, REPLACES_DLSYM, RTLD_DEFAULT, RTLD_NEXT, symbol};
use crate::driver::is_looking_up;
use crate::error::Result;

pub struct Entry {
    pub name: &'static CStr,
    pub replacement: fn() -> usize,
}

/// For each row of the table, an address, or 0 if there is none.
struct Found {
    in_driver: Vec<usize>,
    /// The function that a program that links the driver would have called without cuslab.
    behind: Vec<usize>,
}

static FOUND: OnceLock<Found> = OnceLock::new();
static STANDS_ASIDE: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The driver's library, while this thread tries the other libraries' `dlsym`s, and whether a lookup
    /// that comes back here is then to get the replacement.
    static TRIAL: Cell<Option<(usize, bool)>> = const { Cell::new(None) };
}

pub fn stand_aside() {
    STANDS_ASIDE.store(true, Ordering::Relaxed);
}

#[inline(always)]
pub fn stands_aside() -> bool {
    STANDS_ASIDE.load(Ordering::Relaxed)
}

/// `None` if the driver is not loaded. No thread waits for another here, since that one could be
/// waiting for the loader's lock, which a caller from a library's initialiser holds.
#[cold]
fn find(table: &[Entry], may_load: bool) -> Option<&'static Found> {
    static NOTE: Once = Once::new();
    let found = loader::driver(may_load).map(|driver| {
        let in_driver = Vec::from_iter(table.iter().map(|entry| symbol(driver, entry.name)));
        let copy = loader::later_copy();
        let behind = |(entry, &own): (&Entry, &usize)| match symbol(RTLD_NEXT, entry.name) {
            next if next == 0 || loader::are_together(next, copy) => own,
            next => next,
        };
        let behind = Vec::from_iter(table.iter().zip(&in_driver).map(behind));
        let is_alone = behind == in_driver && lookups_come_here(table, driver, &in_driver);
        if !is_alone && !STANDS_ASIDE.swap(true, Ordering::Relaxed) {
            note(
                &NOTE,
                "another library takes over the driver's calls, so cuslab leaves them alone",
            );
        }
        Found { in_driver, behind }
    });
    loader::forget_error();
    found.map(|found| FOUND.get_or_init(|| found))
}

/// Whether the `dlsym`s before and behind cuslab's leave the table's functions to it.
fn lookups_come_here(table: &[Entry], driver: usize, in_driver: &[usize]) -> bool {
    let passes = |dlsym: usize, is_replaced: bool| {
        if dlsym == loader::real_dlsym() as usize || loader::is_ours(dlsym) {
            return true;
        }
        TRIAL.set(Some((driver, is_replaced)));
        let mut rows = table.iter().zip(in_driver).filter(|&(_, &own)| own != 0);
        let passes = rows.all(|(entry, &own)| {
            // SAFETY: it is a definition of `dlsym`, and the handle is from `dlopen`.
            let found =
                unsafe { std::mem::transmute::<usize, Dlsym>(dlsym)(driver, entry.name.as_ptr()) };
            found == if is_replaced { (entry.replacement)() } else { own }
        });
        TRIAL.set(None);
        passes
    };
    !REPLACES_DLSYM
        || (passes(loader::next_dlsym() as usize, false)
            && passes(symbol(RTLD_DEFAULT, c"dlsym"), true))
}

/// The function to which the replacement in `row` passes its calls on, or 0 if there is none.
#[inline(always)]
pub fn original(table: &[Entry], row: usize) -> usize {
    match FOUND.get() {
        Some(found) => found.behind[row],
        None => original_at_first(table, row),
    }
}

#[cold]
fn original_at_first(table: &[Entry], row: usize) -> usize {
    match TRIAL.get() {
        Some((driver, _)) => symbol(driver, table[row].name),
        None => find(table, true).map_or(0, |found| found.behind[row]),
    }
}

fn replaced(address: usize, table: &[Entry]) -> usize {
    let found = FOUND.get().filter(|_| address != 0 && !stands_aside());
    let row = found.and_then(|found| found.in_driver.iter().position(|&own| own == address));
    row.map_or(address, |row| (table[row].replacement)())
}

pub unsafe fn get_proc_address(
    found: *mut usize,
    driver: impl Call,
    table: &[Entry],
) -> Result<Code> {
    let code = driver();
    if code == SUCCESS {
        // SAFETY: the driver has just written it.
        unsafe { *found = replaced(*found, table) };
    }
    Ok(code)
}

/// Who is to answer a call of `dlsym`.
pub enum Answer {
    /// This function, with the caller's own return address.
    Other(Dlsym),
    /// [`look_up`].
    Ours,
}

/// For a name that is not in the table this allocates nothing, because allocators call `dlsym` while
/// they start.
pub fn choose(handle: usize, name: &CStr, table: &[Entry]) -> Answer {
    if is_looking_up() {
        return Answer::Other(loader::real_dlsym());
    }
    let next = Answer::Other(loader::next_dlsym());
    let Some(row) = table.iter().position(|entry| entry.name == name) else { return next };
    // `RTLD_DEFAULT` finds the exported replacements by itself, and `RTLD_NEXT` asks for what is behind
    // the caller.
    let is_special = [RTLD_DEFAULT, RTLD_NEXT].contains(&handle);
    let is_ours = match TRIAL.get() {
        Some((_, false)) => return Answer::Other(loader::real_dlsym()),
        Some((driver, true)) => handle == driver,
        None => {
            match FOUND.get().or_else(|| find(table, false)).filter(|it| it.in_driver[row] != 0) {
                Some(_) => !is_special && !stands_aside(),
                None => has_only_ours(name),
            }
        }
    };
    if is_ours { Answer::Ours } else { next }
}

fn has_only_ours(name: &CStr) -> bool {
    loader::is_ours(symbol(RTLD_DEFAULT, name)) && symbol(RTLD_NEXT, name) == 0
}

/// `dlsym` for a name in the table. A program that probes for a function that the driver lacks, or for
/// a driver that it has not loaded, finds nothing.
///
/// # Safety
/// The arguments are those of `dlsym`.
pub unsafe fn look_up(handle: usize, name: *const c_char, table: &[Entry]) -> usize {
    // SAFETY: the caller's promise.
    let (name, found) = unsafe { (CStr::from_ptr(name), loader::next_dlsym()(handle, name)) };
    let Some(row) = table.iter().position(|entry| entry.name == name) else { return found };
    if TRIAL.get().is_some() {
        return (table[row].replacement)();
    }
    let is_lacking = FOUND.get().is_none_or(|it| it.in_driver[row] == 0);
    // This lookup fails, and leaves its error for `dlerror`.
    if is_lacking && loader::is_ours(found) {
        symbol(RTLD_NEXT, name)
    } else {
        replaced(found, table)
    }
}
