//! The requests that the benchmarks make. They are the same as those of `benches/peers`.

use cuslab::trace::read::{Op, Trace};
use rand_mt::Mt64;

pub const TRACES: [&str; 6] = [
    "gpt2-train",
    "llama-generate",
    "resnet-train",
    "gnn-train",
    "cupy-analytics",
    "serve-4-streams",
];

pub fn recorded(name: &str) -> Trace {
    let path = format!("traces/{name}.csv.gz");
    Trace::open(path.as_ref(), &mut |_, _| {}).unwrap_or_else(|error| panic!("{path}: {error}"))
}

/// Keeps `window` blocks of random size alive on one stream, and replaces a random one each step.
pub fn random(sizes: std::ops::RangeInclusive<u64>, window: usize, steps: u64, seed: u64) -> Trace {
    let (mut random, mut live, mut ops) = (Mt64::new(seed), vec![None; window], Vec::new());
    let free = |op: Op| Op { free: true, ..op };
    for _ in 0..steps {
        let slot = (random.next_u64() % window as u64) as usize;
        let size = sizes.start() + random.next_u64() % (sizes.end() - sizes.start() + 1);
        let op = Op { size, slot: slot as u32, stream: 1, free: false };
        ops.extend(live[slot].replace(op).map(free));
        ops.push(op);
    }
    ops.extend(live.into_iter().flatten().map(free));
    let sum = |live: &mut u64, op: &Op| {
        *live = if op.free { *live - op.size } else { *live + op.size };
        Some(*live)
    };
    let peak_live_bytes = ops.iter().scan(0, sum).max().unwrap_or(0);
    Trace {
        ops,
        slots: window,
        streams: vec!["0x0".into(), "0x1".into()],
        allocations: steps,
        peak_live_bytes,
        ..Trace::default()
    }
}

/// Prints a row of a Markdown table.
pub fn row(name: &str, cells: impl IntoIterator<Item = impl AsRef<str>>) {
    let cells: String = cells.into_iter().map(|cell| format!(" {} |", cell.as_ref())).collect();
    println!("| {name} |{cells}");
}

pub fn table(title: &str, columns: &[&str]) {
    println!("\n### {title}");
    row("", columns);
    println!("|---|{}", "--:|".repeat(columns.len()));
}

/// Whether the command line asks for `section`, or for none in particular.
pub fn wanted(section: &str) -> bool {
    let mut named = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).peekable();
    named.peek().is_none() || named.any(|arg| arg == section)
}
