//! How a program that looks up the driver's functions at run time gets the replacements.
//!
//! The real lookup always runs first. Its result is replaced if it is the address of a function in the
//! table, so neither versions nor `_ptsz` variants can be mistaken for each other.

use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use super::device::{Code, SUCCESS};
use crate::driver::{driver_symbol, is_looking_up};
use crate::error::Result;

pub struct Entry {
    name: &'static str,
    replacement: fn() -> usize,
    original: AtomicUsize,
}

const UNKNOWN: usize = 1;

impl Entry {
    pub const fn new(name: &'static str, replacement: fn() -> usize) -> Self {
        Self { name, replacement, original: AtomicUsize::new(UNKNOWN) }
    }

    /// The address of the driver's function, or 0 if it has none.
    #[inline]
    pub fn original(&self) -> usize {
        if self.original.load(Ordering::Relaxed) == UNKNOWN {
            self.original.store(driver_symbol(self.name).unwrap_or(0), Ordering::Relaxed);
        }
        self.original.load(Ordering::Relaxed)
    }
}

pub fn replaced(address: usize, table: &[Entry]) -> usize {
    let entry = table.iter().find(|entry| address != 0 && entry.original() == address);
    entry.map_or(address, |entry| (entry.replacement)())
}

pub unsafe fn get_proc_address(
    found: *mut usize,
    driver: impl Fn() -> Code,
    table: &[Entry],
) -> Result<Code> {
    let code = driver();
    if code == SUCCESS {
        // SAFETY: the driver has just written it.
        unsafe { *found = replaced(*found, table) };
    }
    Ok(code)
}

pub type Dlsym = unsafe extern "C" fn(usize, *const c_char) -> usize;

const RTLD_DEFAULT: usize = 0;
const RTLD_NEXT: usize = usize::MAX;

/// `RTLD_DEFAULT` finds the exported replacements by itself, and `RTLD_NEXT` asks for what is behind
/// the caller. This allocates nothing, because allocators call `dlsym` while they start.
pub fn is_to_replace(handle: usize, name: &CStr, table: &[Entry]) -> bool {
    ![RTLD_DEFAULT, RTLD_NEXT].contains(&handle)
        && table.iter().any(|entry| entry.name.as_bytes() == name.to_bytes())
        && !is_looking_up()
        && !STANDS_ASIDE.load(Ordering::Relaxed)
}

static STANDS_ASIDE: AtomicBool = AtomicBool::new(false);

/// A program with `interpose!` can run under the preload library, and each of the two pools would then
/// take its memory from the other. So the earlier copy of cuslab tells the later one to replace nothing.
pub fn stand_aside() {
    STANDS_ASIDE.store(true, Ordering::Relaxed);
}

/// The `dlsym` that the program would have had without cuslab, which may be another interposer's.
#[cfg(all(target_env = "gnu", any(target_arch = "x86_64", target_arch = "aarch64")))]
pub fn next_dlsym() -> Dlsym {
    unsafe extern "C" {
        fn dlvsym(handle: usize, name: *const c_char, version: *const c_char) -> Dlsym;
    }
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let first = if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };
    // SAFETY: every glibc has `dlsym` in the first version of its architecture, and comes after the
    // program and the preloaded libraries. So each lookup finds a function of its type, or the last none.
    unsafe {
        if NEXT.load(Ordering::Relaxed) == 0 {
            let of_glibc = dlvsym(RTLD_NEXT, c"dlsym".as_ptr(), first.as_ptr());
            let next = || of_glibc(RTLD_NEXT, c"dlsym".as_ptr());
            NEXT.store(next(), Ordering::Relaxed);
            if next() != of_glibc as usize {
                let found = of_glibc(RTLD_NEXT, c"cuslab_stand_aside".as_ptr());
                std::mem::transmute::<usize, Option<extern "C" fn()>>(found).inspect(|it| it());
            }
        }
        std::mem::transmute::<usize, Dlsym>(NEXT.load(Ordering::Relaxed))
    }
}
