//! What needs no GPU: placement beside other crates, and cost against the number of live blocks.
//!
//! `cargo bench --bench host [-- SECTION...]`, with the sections `placement`, `scaling` and `growth`.

mod growth;
mod heaps;
#[path = "../workloads.rs"]
mod workloads;

use std::time::Instant;

use cuslab::model::Heap;
use cuslab::trace::STRATEGIES;
use cuslab::trace::read::Trace;
use cuslab::trace::replay::{measure, median};
use cuslab::trace::targets::Simulated;
use heaps::{GRAIN, Offsets};
use workloads::{TRACES, random, recorded, row, table, wanted};

/// The time for a pair, and in brackets the highest offset used over the peak live bytes.
fn run<H: Offsets>(trace: &Trace, mut heap: H) -> String {
    let mut blocks: Vec<_> = std::iter::repeat_with(|| None).take(trace.slots).collect();
    let (mut top, mut times) = (0, Vec::new());
    for _ in 0..21 {
        let start = Instant::now();
        for op in &trace.ops {
            let (slot, grains) = (&mut blocks[op.slot as usize], op.size.div_ceil(GRAIN));
            match slot.take() {
                Some(block) => heap.free(block, grains),
                None => {
                    let (block, offset) = heap.alloc(grains).expect("the heap is large enough");
                    (*slot, top) = (Some(block), top.max(offset + grains));
                }
            }
        }
        times.push(start.elapsed().as_nanos() as f64 / trace.allocations as f64);
    }
    format!(
        "{:.0} ({:.2})",
        median(times).unwrap(),
        (top * GRAIN) as f64 / trace.peak_live_bytes as f64
    )
}

fn placement() {
    let columns =
        ["first-fit", "buddy", "caching", "offset-allocator", "xalloc", "buddy_system_allocator"];
    table("Nanoseconds for a pair (and addresses used over peak live bytes)", &columns);
    let made = [
        ("pair:4096", random(4096..=4096, 1, 50_000, 1)),
        ("random:1048576", random(1..=1 << 20, 1000, 50_000, 1)),
    ];
    for (name, trace) in made.into_iter().chain(TRACES.map(|name| (name, recorded(name)))) {
        let ours = STRATEGIES.map(|strategy| run::<Heap>(&trace, heaps::cuslab(strategy)));
        let theirs = [
            run(&trace, heaps::offset_allocator()),
            run(&trace, heaps::xalloc()),
            run(&trace, heaps::buddy_system()),
        ];
        row(name, [ours, theirs].concat());
    }
}

fn scaling() {
    table(
        "Nanoseconds for a pair in a simulated pool, by live blocks",
        &["first-fit", "buddy", "caching"],
    );
    for live in [10_000, 100_000, 1_000_000] {
        let trace = random(1..=16 << 10, live, 3 * live as u64, 1);
        let time = |strategy| {
            let pool = Simulated::new(cuslab::Builder::default().strategy(strategy)).unwrap();
            format!("{:.0}", measure(&trace, &pool, 2, |_| {}).unwrap().ns_per_pair)
        };
        row(&live.to_string(), STRATEGIES.map(time));
    }
}

fn growth() {
    table(
        "Microseconds for a request in a simulated pool, by how many came before",
        &["500", "5000"],
    );
    for (name, program) in growth::PROGRAMS {
        let once = |count| {
            let mut micros = 0.0;
            program(count, &mut |requests| {
                let start = Instant::now();
                requests();
                micros = start.elapsed().as_secs_f64() * 1e6 / growth::REQUESTS as f64;
            });
            micros
        };
        let time = |count| format!("{:.1}", median([count; 5].map(once).to_vec()).unwrap());
        row(name, [500, 5000].map(time));
    }
}

fn main() {
    let sections: [(&str, fn()); 3] =
        [("placement", placement), ("scaling", scaling), ("growth", growth)];
    sections.iter().filter(|(name, _)| wanted(name)).for_each(|(_, run)| run());
}
