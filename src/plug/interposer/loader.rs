//! What the interposer asks of the dynamic loader. Another library may replace `dlsym` too, so this
//! goes to the C library's own function.

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::{AtomicUsize, Ordering};

pub type Dlsym = unsafe extern "C" fn(usize, *const c_char) -> usize;

pub const RTLD_DEFAULT: usize = 0;
pub const RTLD_NEXT: usize = usize::MAX;

/// Whether `interpose!` defines `dlsym` on this target.
pub const REPLACES_DLSYM: bool =
    cfg!(all(target_env = "gnu", any(target_arch = "x86_64", target_arch = "aarch64")));

unsafe extern "C" {
    fn dlopen(name: *const c_char, flags: c_int) -> usize;
    fn dladdr(address: usize, info: &mut [usize; 4]) -> c_int;
    safe fn dlerror() -> *const c_char;
}

/// Keeps the address of a function after the first call. It allocates nothing and takes no lock,
/// because allocators call `dlsym` while they start.
fn remembered(slot: &AtomicUsize, find: impl FnOnce() -> usize) -> Dlsym {
    if slot.load(Ordering::Relaxed) == 0 {
        slot.store(find(), Ordering::Relaxed);
    }
    // SAFETY: each caller finds a definition of `dlsym`, and the C library has one.
    unsafe { std::mem::transmute::<usize, Dlsym>(slot.load(Ordering::Relaxed)) }
}

/// The C library's `dlsym`.
#[cfg(all(target_env = "gnu", any(target_arch = "x86_64", target_arch = "aarch64")))]
pub fn real_dlsym() -> Dlsym {
    unsafe extern "C" {
        fn dlvsym(handle: usize, name: *const c_char, version: *const c_char) -> usize;
    }
    static REAL: AtomicUsize = AtomicUsize::new(0);
    let first = if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };
    // SAFETY: every glibc has `dlsym` in the first version of its architecture, and comes after the
    // program and the preloaded libraries.
    remembered(&REAL, || unsafe { dlvsym(RTLD_NEXT, c"dlsym".as_ptr(), first.as_ptr()) })
}

#[cfg(not(all(target_env = "gnu", any(target_arch = "x86_64", target_arch = "aarch64"))))]
pub fn real_dlsym() -> Dlsym {
    unsafe extern "C" {
        fn dlsym(handle: usize, name: *const c_char) -> usize;
    }
    dlsym
}

/// The address of `name`, or 0. With [`RTLD_NEXT`] it is the first definition behind cuslab.
#[inline(never)]
pub fn symbol(handle: usize, name: &CStr) -> usize {
    // A tail call would make `RTLD_NEXT` start from this function's caller.
    // SAFETY: each caller has one of the two special handles, or one from `dlopen`.
    std::hint::black_box(unsafe { real_dlsym()(handle, name.as_ptr()) })
}

/// The `dlsym` that the program would have had without cuslab, which may be another library's.
///
/// A program with `interpose!` can run under the preload library, and each of the two would then take
/// its memory from the other. So the first call also tells a later copy of cuslab to replace nothing.
pub fn next_dlsym() -> Dlsym {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    remembered(&NEXT, || {
        let next = symbol(RTLD_NEXT, c"dlsym");
        if next != real_dlsym() as usize {
            // SAFETY: the preload library defines it with this type.
            unsafe { std::mem::transmute::<usize, Option<extern "C" fn()>>(later_copy()) }
                .inspect(|it| it());
            forget_error();
        }
        next
    })
}

/// The address of a function in a later copy of cuslab, or 0 if there is none.
pub fn later_copy() -> usize {
    symbol(RTLD_NEXT, c"cuslab_stand_aside")
}

/// The program must not find the error of a lookup that it has not made.
pub fn forget_error() {
    dlerror();
}

/// The driver's library. It is never unloaded again.
pub fn driver(may_load: bool) -> Option<usize> {
    const LAZY: c_int = 1;
    const NO_LOAD: c_int = 4;
    // SAFETY: loading runs the driver's initialisers, and is for a program that has called the driver.
    let handle =
        unsafe { dlopen(c"libcuda.so.1".as_ptr(), if may_load { LAZY } else { LAZY | NO_LOAD }) };
    (handle != 0).then_some(handle)
}

/// Whether the two addresses lie in one program or library.
pub fn are_together(one: usize, other: usize) -> bool {
    let base = |address| {
        let mut info = [0; 4];
        // SAFETY: the call takes any address, and only writes a `Dl_info`, whose second word is the base.
        (unsafe { dladdr(address, &mut info) } != 0).then_some(info[1])
    };
    base(one).is_some_and(|one| base(other) == Some(one))
}

pub fn is_ours(address: usize) -> bool {
    are_together(address, is_ours as *const () as usize)
}
