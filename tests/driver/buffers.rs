//! `Buffer` in cudarc's calls, on one stream.

use cudarc::driver::sys::{CUlimit, CUresult};
use cudarc::driver::{DeviceRepr, DriverError};
use cuslab::{Backing, Buffer, Error, Pool};

use crate::rig::*;
use crate::{STRATEGIES, hooks};

tests! {
    anywhere: [
        kernels_and_copies_work_with_every_strategy_and_backing,
        views_address_their_own_range,
        a_clone_is_a_copy,
        a_raw_block_keeps_its_contents_and_comes_back,
        errors_convert_to_driver_errors,
        a_stream_of_another_context_is_refused,
        child_launches_are_reserved,
    ],
    stand_in: [uploading_does_not_memset_first],
}

fn kernels_and_copies_work_with_every_strategy_and_backing(rig: &Rig) -> Outcome {
    let [extra] = rig.streams();
    let data: Vec<u8> = (0..3 * MIB).map(|at| (at % 251) as u8).collect();
    for stream in [rig.ctx.default_stream(), rig.ctx.per_thread_stream(), extra] {
        for (strategy, backing) in
            STRATEGIES.into_iter().flat_map(|s| [(s, Backing::Mapped), (s, Backing::Slabs)])
        {
            let pool = Pool::builder().strategy(strategy).backing(backing).build(&rig.ctx)?;
            let gpu = pool.on(&stream);
            for len in [1, 1000, data.len()] {
                let x = gpu.clone_htod(&data[..len])?;
                let mut y = gpu.alloc_zeros::<u8>(len)?;
                rig.check(&stream, &y, 0)?;
                rig.copy(&stream, &x, &mut y)?;
                let slice = stream.clone_dtod(&y)?;
                let back = gpu.clone_dtod(&slice)?;
                assert!(stream.clone_dtoh(&back)? == data[..len], "{strategy}, {backing:?}, {len}");
                assert_eq!(pool.stats().live_bytes, 3 * len);
            }
            assert_eq!(pool.stats().live_bytes, 0);
        }
    }
    Ok(())
}

fn views_address_their_own_range(rig: &Rig) -> Outcome {
    // A kernel argument takes another route while cudarc orders streams.
    for ordered in [false, true] {
        let stream = if ordered { rig.ctx.new_stream()? } else { rig.ctx.default_stream() };
        let gpu = Pool::new(&rig.ctx)?.on(&stream);
        let mut bytes = gpu.alloc_zeros::<u8>(8)?;
        let (mut front, mut back) = bytes.split_at_mut(3);
        rig.fill(&stream, &mut front.slice_mut(1..), 1)?;
        rig.fill(&stream, &mut back, 2)?;
        stream.memset_zeros(&mut back.slice_mut(1..=2))?;
        stream.memcpy_dtod(&front.slice(2..), &mut back.slice_mut(4..))?;
        rig.check(&stream, &bytes.slice(1..).slice(..2), 1)?;
        assert_eq!(stream.clone_dtoh(&bytes)?, [0, 1, 1, 2, 0, 0, 2, 1]);

        let words = gpu.clone_htod(&[1u32, 2, 0x0707_0707, 4])?;
        assert_eq!(stream.clone_dtoh(&words.split_at(3).1)?, [4]);
        let third = words.slice(2..3);
        // SAFETY: any bytes are valid `u8`s.
        let (fitting, long) = unsafe { (third.transmute::<u8>(4), third.transmute::<u8>(5)) };
        rig.check(&stream, &fitting.unwrap(), 7)?;
        assert!(
            long.is_none() && words.try_slice(..5).is_none() && words.try_split_at(5).is_none()
        );
        assert!(words.try_slice(..=usize::MAX).is_none() && words.slice(4..).is_empty());
    }
    Ok(())
}

fn a_clone_is_a_copy(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let mut original = pool.on(&stream).clone_htod(&[5u8; 300])?;
    let clone = original.try_clone()?;
    rig.fill(&stream, &mut original, 6)?;
    assert_eq!((stream.clone_dtoh(&clone)?, clone.stream()), (vec![5; 300], &stream));
    assert_eq!(pool.stats().live_bytes, 600);
    Ok(())
}

fn a_raw_block_keeps_its_contents_and_comes_back(rig: &Rig) -> Outcome {
    let ([a, b], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let gpu = pool.on(&a);
    let mut buffer = uninit(&gpu, KIB)?;
    rig.stall(&b)?;
    rig.fill(&b, &mut buffer, 3)?;
    let raw = buffer.into_raw()?;
    rig.check_raw(&a, raw, KIB, 3)?;
    assert_eq!(pool.stats().live_bytes, KIB);
    // SAFETY: the block is this test's, and a refusal changes nothing.
    unsafe {
        assert!(gpu.from_raw::<u8>(raw, KIB + 1).is_err());
        assert!(gpu.from_raw::<u8>(raw + 256, 1).is_err());
        assert!(pool.on(&b).from_raw::<u8>(raw, KIB).is_err());
        let mut again: Buffer<u8> = gpu.from_raw(raw, KIB)?;
        assert!(pool.free_raw(raw, a.cu_stream()).is_err());
        rig.fill(&b, &mut again, 4)?;
        rig.check(&a, &again, 4)?;
        pool.free_raw(again.into_raw()?, a.cu_stream())?;
        drop(gpu.from_raw::<u8>(pool.alloc_raw(KIB, 1, a.cu_stream())?, KIB)?);
        assert!(gpu.from_raw::<u8>(uninit(&gpu, 0)?.into_raw()?, 0)?.is_empty());
    }
    assert_eq!(pool.stats().live_bytes, 0);
    Ok(())
}

fn errors_convert_to_driver_errors(rig: &Rig) -> Outcome {
    fn existing_code<T: DeviceRepr>(pool: &Pool, data: &[T]) -> Result<Vec<T>, DriverError> {
        let stream = pool.context().default_stream();
        stream.clone_dtoh(&pool.on(&stream).clone_htod(data)?)
    }
    let pool = Pool::builder().limit(2 * MIB).build(&rig.ctx)?;
    assert_eq!(existing_code(&pool, &[1.5f32])?, [1.5]);
    let refused = existing_code(&pool, &vec![0u8; 3 * MIB]).map(drop);
    assert_eq!(refused, Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)));
    Ok(())
}

fn a_stream_of_another_context_is_refused(rig: &Rig) -> Outcome {
    let (pool, other) = (Pool::new(&rig.ctx)?, second_context()?);
    let stream = other.new_stream()?;
    for stream in [&stream, &other.default_stream()] {
        assert!(matches!(uninit(&pool.on(stream), 1), Err(Error::InvalidArgument(_))));
    }
    // Mapped pages serve every context of their device, and slabs do not.
    let slabs = Pool::builder().backing(cuslab::Backing::Slabs).build(&rig.ctx)?;
    // SAFETY: the stream is alive.
    let raw = unsafe { slabs.alloc_raw(1, 1, stream.cu_stream()) };
    assert!(matches!(raw, Err(Error::InvalidArgument(_))));
    Ok(())
}

fn child_launches_are_reserved(rig: &Rig) -> Outcome {
    Pool::builder().child_launches(4096).build(&rig.ctx)?;
    assert_eq!(rig.ctx.get_limit(CUlimit::CU_LIMIT_DEV_RUNTIME_PENDING_LAUNCH_COUNT)?, 4096);
    Ok(())
}

fn uploading_does_not_memset_first(rig: &Rig) -> Outcome {
    let gpu = Pool::new(&rig.ctx)?.on(&rig.ctx.default_stream());
    let (buffer, calls) = hooks::calls_in(|| gpu.clone_htod(&[1u8; KIB]));
    assert!(!calls.contains_key("cuMemsetD8Async"), "{calls:?}");
    Ok(rig.check(gpu.stream(), &buffer?, 1)?)
}
