//! Stream-ordered memory from cuslab in a program on cust. It needs a GPU.

use cuslab::Pool;
use cust::memory::{AsyncCopyDestination, DevicePointer, DeviceSlice};
use cust::stream::{Stream, StreamFlags};

const LEN: usize = 1 << 20;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // Both work in the device's primary context.
    let pool = Pool::open(0)?;
    let _context = cust::quick_init()?;
    let stream = Stream::new(StreamFlags::NON_BLOCKING, None)?;
    let handle = stream.as_inner().cast();

    for round in 0..100 {
        let (sent, mut received) = (vec![round; LEN], vec![0u32; LEN]);
        // SAFETY: the stream is alive, and no other uses the block. That has `LEN` elements and
        // is freed behind the copies, and the vectors outlive the synchronise.
        unsafe {
            let address = pool.alloc_raw(size_of_val(&sent[..]), align_of::<u32>(), handle)?;
            let mut block = DeviceSlice::from_raw_parts(DevicePointer::from_raw(address), LEN);
            block.async_copy_from(&sent, &stream)?;
            block.async_copy_to(&mut received, &stream)?;
            pool.free_raw_async(address, handle)?;
        }
        stream.synchronize()?;
        assert!(received == sent, "round {round} has lost its data");
    }
    println!("{}", pool.stats());
    Ok(())
}
