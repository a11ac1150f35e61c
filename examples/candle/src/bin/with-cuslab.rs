//! The decoder on cuslab. It needs the macro alone; the statistics are for the curious.

cuslab::interpose!();

fn main() -> decode::Result<()> {
    decode::run(candle_core::Device::new_cuda(0)?)?;

    let stats = cuslab::global(0)?.stats();
    println!("allocations={}", stats.allocations);
    println!("peak_live_bytes={}", stats.peak_live_bytes);
    println!("peak_held_bytes={}", stats.peak_held_bytes);
    Ok(())
}
