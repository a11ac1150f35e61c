//! The interface of release 0.1. Programs that were written for it must go on compiling and working,
//! so these files are never edited: a failure here is a fault of the change that caused it.
//!
//! The tests assert only what release 0.1 documents, and allow additions. How much a pool holds,
//! which address it picks and how it words a message may all change. They share no code with other
//! tests, and ask nothing of the stand-in driver that a real one with two devices lacks.

#![cfg(all(target_os = "linux", not(loom)))]

/// Makes tests of functions that need a driver. Each runs in a process of its own.
macro_rules! with_a_driver {
    ($($name:ident),* $(,)?) => {
        mod with_a_driver {$(
            #[test]
            fn $name() {
                let path = concat!(module_path!(), "::", stringify!($name));
                crate::support::run_in_a_child(path, super::$name);
            }
        )*}
    };
}

mod support;

mod buffers;
mod c_abi;
mod command;
mod errors;
mod pools;
mod settings;
mod signatures;
mod sources;
mod traits;
