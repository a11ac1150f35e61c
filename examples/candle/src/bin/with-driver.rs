//! The decoder as candle runs it, on the driver's `cuMemAllocAsync`.

fn main() -> decode::Result<()> {
    decode::run(candle_core::Device::new_cuda(0)?)
}
