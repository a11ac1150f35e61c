//! The stand-in's hooks. `tests/libcuda/src/hooks.rs` says what each does.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::sync::LazyLock;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::{CUdevice_attribute, CUstream};

/// Counts by name.
pub type Counts = BTreeMap<String, u64>;

/// A function of the driver that is loaded.
///
/// # Safety
/// `F` must be its type.
pub unsafe fn symbol<F: Copy>(name: &str) -> F {
    static LIBRARY: LazyLock<libloading::Library> = LazyLock::new(|| {
        // SAFETY: loading runs the driver's initialisers, which any CUDA program does.
        unsafe { libloading::Library::new("libcuda.so.1") }.expect("there is a driver")
    });
    // SAFETY: the caller knows the type, and the library is never unloaded.
    *unsafe { LIBRARY.get(name) }.unwrap_or_else(|_| panic!("the driver lacks {name}"))
}

macro_rules! call {
    ($name:ident($($argument:expr => $type:ty),*) $(-> $result:ty)?) => {{
        // SAFETY: this is the hook's signature, and a pointer that it takes is to a C string.
        let hook = unsafe { symbol::<extern "C" fn($($type),*) $(-> $result)?>(stringify!($name)) };
        hook($($argument),*)
    }};
}

fn text(pointer: *const c_char) -> String {
    // SAFETY: a hook has just returned this C string.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}

fn counts(pointer: *const c_char) -> Counts {
    let parse = |(count, name): (&str, &str)| (name.to_owned(), count.parse().unwrap());
    text(pointer).lines().map(|line| parse(line.split_once(' ').unwrap())).collect()
}

pub fn take_violations() -> String {
    text(call!(stand_in_violations() -> *const c_char))
}

/// What is alive, by kind.
pub fn alive() -> Counts {
    counts(call!(stand_in_leaks() -> *const c_char))
}

/// The driver calls that `body` makes.
pub fn calls_in<T>(body: impl FnOnce() -> T) -> (T, Counts) {
    call!(stand_in_calls() -> *const c_char);
    (body(), counts(call!(stand_in_calls() -> *const c_char)))
}

pub fn advance(choice: usize) {
    call!(stand_in_advance(choice => usize));
}

pub fn advance_all() {
    call!(stand_in_advance_all());
}

pub fn is_busy(stream: &CudaStream) -> bool {
    call!(stand_in_is_busy(stream.cu_stream() => CUstream) -> bool)
}

pub fn host_access(bytes: &[u8], write: bool) {
    if !bytes.is_empty() {
        call!(stand_in_host_access(bytes.as_ptr() => *const u8, bytes.len() => usize, write => bool));
    }
}

pub fn fail(prefix: &CStr, after: u64, for_good: bool) {
    call!(stand_in_fail(prefix.as_ptr() => *const c_char, after => u64, for_good => bool));
}

pub fn heal() -> bool {
    call!(stand_in_heal() -> bool)
}

pub fn set_version(version: i32) {
    call!(stand_in_set_version(version => i32));
}

pub fn be_lenient() {
    call!(stand_in_be_lenient());
}

pub fn may_capture(stream: &CudaStream) {
    assert!(call!(stand_in_may_capture(stream.cu_stream() => CUstream) -> bool));
}

pub fn lack(attribute: CUdevice_attribute) {
    call!(stand_in_lack(attribute as u32 => u32));
}
