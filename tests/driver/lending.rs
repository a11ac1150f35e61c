//! A buffer that is lent as a `CudaSlice` is ordered as if it had been passed itself.

use cudarc::driver::{CudaSlice, CudaView, CudaViewMut, DriverError, sys::CUresult};
use cuslab::{ManagedPool, Pool};

use crate::hooks;
use crate::rig::*;
use crate::shapes::with_and_without_ordering;

tests! {
    anywhere: [
        a_loan_has_the_elements_of_a_buffer_or_a_view,
        a_loan_comes_between_the_earlier_and_the_later_uses,
        the_next_owner_waits_for_every_loan,
        a_kernel_may_read_the_buffer_during_a_loan,
        a_graph_keeps_a_buffer_that_was_lent_in_its_capture,
        a_kept_error_refuses_a_loan_and_does_not_lose_one,
    ],
    stand_in: [a_failing_driver_gives_an_error],
}

/// A library's functions, which know nothing of cuslab.
fn copy_slice(from: &CudaSlice<u8>, to: &mut CudaSlice<u8>) -> Result<(), DriverError> {
    from.stream().memcpy_dtod(from, to)
}

fn copy_view(
    stream: &Stream,
    from: CudaView<u8>,
    mut to: CudaViewMut<u8>,
) -> Result<(), DriverError> {
    stream.memcpy_dtod(&from, &mut to)
}

fn a_loan_has_the_elements_of_a_buffer_or_a_view(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let gpu = pool.on(&stream);
    let (from, mut to) = (gpu.clone_htod(&[1u8, 2, 3])?, gpu.alloc_zeros::<u8>(6)?);
    let mut managed = ManagedPool::new(&rig.ctx)?.alloc_zeros::<u8>(&stream, 6)?;
    // SAFETY: all work is on `stream`, and each loan is dropped after it.
    unsafe {
        copy_slice(&*from.lend(&stream)?, &mut *to.lend_mut(&stream)?)?;
        let (tail, mut back) = (from.slice(1..), to.slice_mut(4..));
        copy_view(&stream, tail.lend(&stream)?.as_view(), back.lend_mut(&stream)?.as_view_mut())?;
        copy_slice(&*to.lend(&stream)?, &mut *managed.lend_mut(&stream)?)?;
        assert!(gpu.alloc_zeros::<u8>(0)?.lend(&stream)?.is_empty());
    }
    assert_eq!(managed.to_vec()?, [1, 2, 3, 0, 2, 3]);
    assert_eq!(pool.stats().live_bytes, 9);
    Ok(())
}

fn a_loan_comes_between_the_earlier_and_the_later_uses(rig: &Rig) -> Outcome {
    let ([home, borrower, later], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let mut buffer = uninit(&pool.on(&home), KIB)?;
    rig.stall(&home)?;
    rig.fill(&home, &mut buffer, 1)?;
    // SAFETY: all work is on `borrower`, and the loan is dropped after it.
    let mut lent = unsafe { buffer.lend_mut(&borrower) }?;
    rig.check(&borrower, &*lent, 1)?;
    rig.stall(&borrower)?;
    rig.fill(&borrower, &mut *lent, 2)?;
    drop(lent);
    assert!(rig.is_busy(&borrower));
    Ok(rig.check(&later, &buffer, 2)?)
}

fn the_next_owner_waits_for_every_loan(rig: &Rig) -> Outcome {
    with_and_without_ordering(rig, || {
        let ([home, first, second], settings) = (rig.streams(), Pool::builder().limit(KIB));
        let gpu = settings.build(&rig.ctx)?.on(&home);
        let buffer = gpu.clone_htod(&[1u8; KIB])?;
        [&first, &second].iter().try_for_each(|stream| stream.join(&home))?;
        rig.stall(&first)?;
        for stream in [&first, &second] {
            // SAFETY: the work is on that stream, and the loan is dropped after it.
            rig.check(stream, &*unsafe { buffer.lend(stream) }?, 1)?;
        }
        drop(buffer);
        rig.fill(&home, &mut uninit(&gpu, KIB)?, 2)?;
        rig.verify()
    })
}

fn a_kernel_may_read_the_buffer_during_a_loan(rig: &Rig) -> Outcome {
    let [home, other] = rig.streams();
    let gpu = Pool::builder().limit(KIB).build(&rig.ctx)?.on(&home);
    let buffer = gpu.clone_htod(&[1u8; KIB])?;
    // SAFETY: no work uses the loan.
    let lent = unsafe { buffer.lend(&home) }?;
    rig.stall(&other)?;
    rig.check(&other, &buffer, 1)?;
    drop(lent);
    drop(buffer);
    Ok(rig.fill(&home, &mut uninit(&gpu, KIB)?, 2)?)
}

fn a_graph_keeps_a_buffer_that_was_lent_in_its_capture(rig: &Rig) -> Outcome {
    with_and_without_ordering(rig, || {
        let [stream] = rig.streams();
        let gpu = Pool::new(&rig.ctx)?.on(&stream);
        let weights = gpu.clone_htod(&[1u8; KIB])?;
        let (graph, ()) = gpu.capture(|| {
            // SAFETY: the loan begins and ends inside the capture, and its work is on `stream`.
            Ok::<_, cuslab::Error>(rig.check(&stream, &*unsafe { weights.lend(&stream) }?, 1)?)
        })?;
        drop(weights);
        let _next = gpu.clone_htod(&[2u8; KIB])?;
        graph.launch()?;
        rig.verify()
    })
}

fn a_kept_error_refuses_a_loan_and_does_not_lose_one(rig: &Rig) -> Outcome {
    let [home, other] = rig.streams();
    let gpu = Pool::builder().limit(KIB).build(&rig.ctx)?.on(&home);
    let (buffer, error) =
        (gpu.clone_htod(&[1u8; KIB])?, DriverError(CUresult::CUDA_ERROR_NOT_FOUND));
    rig.ctx.record_err::<()>(Err(error));
    // SAFETY: the work is on `other`, and the loan is dropped after it.
    let (refused, lent) = unsafe { (buffer.lend(&home).is_err(), buffer.lend(&other)?) };
    assert!(refused);
    rig.stall(&other)?;
    rig.check(&other, &*lent, 1)?;
    rig.ctx.record_err::<()>(Err(error));
    drop(lent);
    assert_eq!(rig.ctx.check_err(), Err(error));
    drop(buffer);
    Ok(rig.fill(&home, &mut uninit(&gpu, KIB)?, 2)?)
}

fn a_failing_driver_gives_an_error(rig: &Rig) -> Outcome {
    let [stream] = rig.streams();
    let buffer = Pool::new(&rig.ctx)?.on(&stream).clone_htod(&[1u8; KIB])?;
    // SAFETY: no work uses the loan. It leaves the buffer with all the events that it needs itself.
    drop(unsafe { buffer.lend(&stream) }?);
    for after in 0..3 {
        hooks::fail(c"cuEventCreate", after, false);
        // SAFETY: no work uses the loan.
        assert!(unsafe { buffer.lend(&stream) }.is_err());
    }
    Ok(rig.check(&stream, &buffer, 1)?)
}
