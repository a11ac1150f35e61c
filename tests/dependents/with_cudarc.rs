//! A program that `tests/packaging.sh` builds against the packaged crate, and runs on the stand-in.

fn main() -> Result<(), cudarc::driver::DriverError> {
    let pool = cuslab::Pool::builder().limit(2 << 20).install(0)?;
    let (home, other) = (pool.context().new_stream()?, pool.context().new_stream()?);
    let buffer = cuslab::global(0)?.on(&home).clone_htod(&[7u8; 1024])?;
    // SAFETY: the copy is on `other`, and the loan ends after it is queued.
    let copy = other.clone_dtod(&*unsafe { buffer.lend(&other) }?)?;
    drop(buffer);
    let _next = pool.on(&home).alloc_zeros::<u8>(2 << 20)?;

    let mut host = cuslab::PinnedPool::new(pool.context())?.alloc_zeros::<u8>(1024)?;
    host.copy_from_device(&other, &copy)?;
    assert_eq!(host.to_vec()?, [7; 1024]);
    assert!(host.is_finished()?);
    Ok(())
}
