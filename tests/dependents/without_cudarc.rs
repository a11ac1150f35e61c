//! A program with bindings of its own, which `tests/packaging.sh` builds against the packaged crate with and
//! without the feature `cudarc`, and runs on the stand-in.

use std::ffi::c_void;

#[link(name = "cuda")]
unsafe extern "C" {
    fn cuStreamCreate(stream: &mut *mut c_void, flags: u32) -> u32;
    fn cuMemcpyAsync(to: u64, from: u64, len: usize, stream: *mut c_void) -> u32;
    fn cuMemsetD8Async(to: u64, byte: u8, len: usize, stream: *mut c_void) -> u32;
    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, len: usize, stream: *mut c_void) -> u32;
    fn cuMemAllocAsync(address: &mut u64, len: usize, stream: *mut c_void) -> u32;
    fn cuStreamSynchronize(stream: *mut c_void) -> u32;
}

cuslab::interpose!();

fn main() -> cuslab::Result<()> {
    let pool = cuslab::Pool::builder().limit(2 << 20).open(0)?;
    let (mut stream, mut copy, mut bytes) = (std::ptr::null_mut(), 0, [0; 1024]);
    pool.share_with_device(1)?;
    // SAFETY: the stream is alive, each range has 1,024 bytes, and the block is freed behind its work.
    unsafe {
        assert_eq!(cuStreamCreate(&mut stream, 1) | cuMemAllocAsync(&mut copy, 1024, stream), 0);
        let block = pool.alloc_raw(1024, 1, stream.cast())?;
        assert_eq!(
            cuMemsetD8Async(block, 7, 1024, stream) | cuMemcpyAsync(copy, block, 1024, stream),
            0
        );
        pool.free_raw_async(block, stream.cast())?;
        assert_eq!(cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr(), copy, 1024, stream), 0);
        assert_eq!(cuStreamSynchronize(stream), 0);
        let refusal = pool.alloc_raw(4 << 20, 1, stream.cast());
        assert!(matches!(refusal, Err(cuslab::Error::OutOfMemory(_))));
    }
    assert_eq!((bytes, pool.stats().live_bytes), ([7; 1024], 0));
    assert_eq!(cuslab::global(0)?.stats().live_bytes, 1024);
    Ok(())
}
