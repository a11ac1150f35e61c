//! cuslab through cudarc and the driver's functions.
//!
//! Each test runs in a child process on the stand-in of `tests/libcuda`. Those that need none of
//! its hooks also run on a GPU, with `cargo test --test driver -- --ignored gpu::`.

#![cfg(target_os = "linux")]

/// Makes tests of functions that take a [`rig::Rig`].
macro_rules! tests {
    (anywhere: [$($anywhere:ident),* $(,)?], stand_in: [$($simulated:ident),* $(,)?] $(,)?) => {
        mod stand_in {
            $(tests!(@one StandIn $anywhere);)*
            $(tests!(@one StandIn $simulated);)*
        }
        mod gpu {
            $(tests!(@one Real $anywhere #[ignore = "needs a GPU"]);)*
        }
    };
    (@one $driver:ident $name:ident $(#[$attribute:meta])?) => {
        #[test]
        $(#[$attribute])?
        fn $name() {
            let path = concat!(module_path!(), "::", stringify!($name));
            crate::rig::run(path, crate::child::Driver::$driver, super::$name);
        }
    };
}

mod child;
mod expect;
mod hooks;
mod rig;

mod awaiting;
mod beside_captures;
mod buffers;
mod c_abi;
mod c_header;
mod capture_corners;
mod contexts;
mod controls;
mod corners;
mod costs;
mod debugging;
mod errors;
mod failed_graphs;
mod failures;
mod faults;
mod global;
mod graph_patterns;
mod graphs;
mod growth;
mod host;
mod host_slices;
mod interposed;
mod kept_errors;
mod lending;
mod ordering;
mod other_threads;
mod overflow;
mod owning_graphs;
mod pools;
mod porting;
mod processes;
mod programs;
mod safe_programs;
mod settings;
mod shapes;
mod shared_graphs;
mod sharing;
mod shortages;
mod sleep;
mod strictness;
mod traits;
mod users;
mod views;
mod weights;

const STRATEGIES: [cuslab::Strategy; 3] =
    [cuslab::Strategy::FirstFit, cuslab::Strategy::Buddy, cuslab::Strategy::Caching];
