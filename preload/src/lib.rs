//! With this library in `LD_PRELOAD`, a program's device memory comes from cuslab. It also exports
//! the functions of `include/cuslab.h`, which work on the same pools.

#![cfg(target_os = "linux")]

cuslab::interpose!();

/// Only another copy of cuslab calls this.
#[unsafe(no_mangle)]
extern "C" fn cuslab_stand_aside() {
    cuslab::__interpose::stand_aside();
}
