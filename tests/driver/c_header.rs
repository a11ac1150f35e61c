//! The types, the layout and the errors of `include/cuslab.h`, on which compiled programs depend.

use std::ffi::{CStr, c_char, c_int};
use std::process::Command;

use cudarc::driver::result;

use crate::c_abi::{NULL, configure, cuslab_free, cuslab_malloc};
use crate::child::scratch;
use crate::expect::*;
use crate::rig::*;

tests! {
    anywhere: [],
    stand_in: [the_header_declares_each_function_and_field_with_its_type, the_statistics_keep_their_order_and_respect_the_callers_size, a_failure_leaves_its_text_and_code_on_its_thread, a_check_fails_once_for_an_overrun],
}

unsafe extern "C" {
    safe fn cuslab_trim(device: c_int) -> c_int;
    safe fn cuslab_check(device: c_int) -> c_int;
    fn cuslab_stats(device: c_int, stats: *mut u64, size: usize) -> c_int;
    safe fn cuslab_last_error() -> *const c_char;
    safe fn cuslab_last_error_code() -> c_int;
}

/// The first fields of `cuslab_stats_t`, in order. Each has 64 bits.
const STATS_FIELDS: [&str; 14] = [
    "live_bytes",
    "peak_live_bytes",
    "pending_bytes",
    "peak_pending_bytes",
    "cached_bytes",
    "peak_cached_bytes",
    "held_bytes",
    "peak_held_bytes",
    "largest_free_block",
    "allocations",
    "driver_allocations",
    "driver_frees",
    "page_moves",
    "fences",
];

const DECLARATIONS: &str = r#"
#include "cuslab.h"
#ifndef CUSLAB_H
#error the include guard has another name
#endif
#define HAS_TYPE(value, type) _Static_assert(_Generic(value, type: 1, default: 0), #value)
#define FIELD(name, index) \
  HAS_TYPE(((cuslab_stats_t*)0)->name, uint64_t); \
  _Static_assert(offsetof(cuslab_stats_t, name) == 8 * index, #name)

HAS_TYPE((cuslab_stream_t)0, struct CUstream_st*);
HAS_TYPE(&cuslab_malloc, void* (*)(size_t, int, cuslab_stream_t));
HAS_TYPE(&cuslab_free, void (*)(void*, size_t, int, cuslab_stream_t));
HAS_TYPE(&cuslab_record_stream, void (*)(void*, cuslab_stream_t));
HAS_TYPE(&cuslab_trim, int (*)(int));
HAS_TYPE(&cuslab_check, int (*)(int));
HAS_TYPE(&cuslab_stats, int (*)(int, cuslab_stats_t*, size_t));
HAS_TYPE(&cuslab_last_error, const char* (*)(void));
HAS_TYPE(&cuslab_last_error_code, int (*)(void));
"#;

/// Rust links with `cc`, so a machine that can build this test has it.
fn the_header_declares_each_function_and_field_with_its_type(_: &Rig) -> Outcome {
    let path = scratch().join("check.c");
    let fields = STATS_FIELDS.iter().zip(0..).map(|(name, at)| format!("FIELD({name}, {at});\n"));
    let program = DECLARATIONS.to_owned() + &String::from_iter(fields);
    std::fs::write(&path, program)?;
    let include = concat!("-I", env!("CARGO_MANIFEST_DIR"), "/include");
    let arguments = ["-std=c11", "-fsyntax-only", include];
    let output =
        Command::new("cc").args(arguments).arg(path).output().expect("there is a C compiler");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

fn last_error() -> (c_int, String) {
    // SAFETY: it is a C string until this thread's next error.
    let text = unsafe { CStr::from_ptr(cuslab_last_error()) };
    (cuslab_last_error_code(), text.to_string_lossy().into_owned())
}

fn the_statistics_keep_their_order_and_respect_the_callers_size(_: &Rig) -> Outcome {
    configure("");
    const UNTOUCHED: u64 = u64::MAX;
    let (mut fields, mut short) = ([UNTOUCHED; 15], [UNTOUCHED; 3]);
    // SAFETY: the null stream is always alive, no work touches the blocks, and each array is longer
    // than the size that is passed with it.
    unsafe {
        let blocks = [100, 2000, 3 * MIB].map(|size| cuslab_malloc(size, 0, NULL));
        cuslab_free(blocks[1], 0, 0, NULL);
        assert_eq!(cuslab_stats(0, short.as_mut_ptr(), 2 * 8), 0);
        assert_eq!(cuslab_stats(0, fields.as_mut_ptr(), 14 * 8), 0);
    }
    let stats = cuslab::global(0)?.stats();
    let expected = [
        3 * MIB as u64 + 100,
        3 * MIB as u64 + 2100,
        stats.pending_bytes as u64,
        stats.peak_pending_bytes as u64,
        stats.cached_bytes as u64,
        stats.peak_cached_bytes as u64,
        stats.held_bytes as u64,
        stats.peak_held_bytes as u64,
        stats.largest_free_block as u64,
        3,
        stats.driver_allocations,
        stats.driver_frees,
        stats.page_moves,
        stats.fences,
        UNTOUCHED,
    ];
    assert_eq!((fields, short), (expected, [expected[0], expected[1], UNTOUCHED]));
    Ok(())
}

fn a_failure_leaves_its_text_and_code_on_its_thread(_: &Rig) -> Outcome {
    configure("limit=2MiB");
    // SAFETY: the null stream is always alive, and no work touches the block.
    unsafe {
        assert_eq!(cuslab_malloc(4 * MIB, 0, NULL), 0);
        assert_eq!(last_error().0, 2);
        assert_mentions(last_error().1, &["out of memory"]);

        let block = cuslab_malloc(KIB, 0, NULL);
        cuslab_free(block + 256, KIB, 0, NULL);
        assert_eq!((last_error().0, cuslab::global(0)?.stats().live_bytes), (1, KIB));
    }
    assert_eq!(std::thread::spawn(last_error).join().unwrap(), (0, String::new()));
    let code = cuslab_trim(1000);
    assert!(code != 0 && code == last_error().0);
    Ok(())
}

fn a_check_fails_once_for_an_overrun(_: &Rig) -> Outcome {
    configure("guards=on");
    // SAFETY: the null stream is always alive, and the byte after the block is a guard byte.
    unsafe {
        let block = cuslab_malloc(500, 0, NULL);
        result::memset_d8_async(block, 1, 501, NULL)?;
        cuslab_free(block, 500, 0, NULL);
    }
    assert_ne!(cuslab_check(0), 0);
    assert_mentions(last_error().1, &["overrun"]);
    assert_eq!(cuslab_check(0), 0);
    Ok(())
}
