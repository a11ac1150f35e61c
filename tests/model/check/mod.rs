//! Checkers that turn any bytes into a legal program and panic if the library mishandles it. The
//! property tests and the fuzz targets share them.

mod ledger;
pub mod placement;
pub mod program;
pub mod rules;
pub mod setup;
mod subject;

/// One step of a program: what to do, and the choices that it needs.
pub type Step = [u8; 6];

pub fn steps(bytes: &[u8]) -> &[Step] {
    bytes.as_chunks().0
}

/// One of `count` things, or none if there are none.
fn pick(choice: u8, count: usize) -> Option<usize> {
    usize::from(choice).checked_rem(count)
}

/// A size from 1 byte to 12 MiB. Round sizes and their neighbours are likely.
fn size(scale: u8, detail: u8) -> u64 {
    scaled_size(scale, detail, 1)
}

/// The same, but half of the sizes from 512 KiB up are `factor` times larger.
fn scaled_size(scale: u8, detail: u8, factor: u64) -> u64 {
    let base = [1, 256, 4096, 1 << 16, 1 << 19, 1 << 20, 2 << 20, 4 << 20][usize::from(scale % 8)];
    let base = if scale % 16 >= 12 { base * factor } else { base };
    match detail % 8 {
        0..=2 => base,
        3 => base + 1,
        4 => (base - 1).max(1),
        _ => base + base * u64::from(detail) / 128,
    }
}

fn alignment(choice: u8) -> u64 {
    if choice < 224 { 1 } else { 512 << (choice % 14) }
}
