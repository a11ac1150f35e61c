//! The smaller parts of `CudaSlice`'s interface, and the slices of a pinned buffer.

use cuslab::{Buffer, Error, PinnedPool, Pool, View};

use crate::rig::*;

tests! {
    anywhere: [
        a_clone_has_its_own_bytes_and_converts_to_a_vec,
        a_handle_gives_its_pool_and_a_null_buffer,
        chunks_cover_the_whole_elements,
        a_freed_block_waits_for_each_chunks_writer,
        a_freed_block_waits_for_the_streams_of_view_pointers,
        a_pinned_slice_copies_its_part_and_returns_at_once,
        cudarc_copies_a_pinned_slice,
    ],
    stand_in: [],
}

fn a_clone_has_its_own_bytes_and_converts_to_a_vec(rig: &Rig) -> Outcome {
    #[derive(Clone)]
    struct Tensor(Buffer<u8>);
    let stream = rig.ctx.default_stream();
    let mut tensor = Tensor(Pool::new(&rig.ctx)?.on(&stream).clone_htod(&[1u8, 2, 3])?);
    let copy = tensor.clone();
    rig.fill(&stream, &mut tensor.0, 9)?;
    let both: cuslab::Result<Vec<Vec<u8>>> =
        [copy.0, tensor.0].into_iter().map(Vec::try_from).collect();
    assert_eq!(both?, [[1, 2, 3], [9, 9, 9]]);
    Ok(())
}

fn a_handle_gives_its_pool_and_a_null_buffer(rig: &Rig) -> Outcome {
    let gpu = Pool::builder().limit(2 * MIB).build(&rig.ctx)?.on(&rig.ctx.default_stream());
    let (null, _buffer) = (gpu.null::<f32>()?, uninit(&gpu, 5)?);
    assert_eq!((null.len(), address(&null)), (0, 0));
    let pool = gpu.pool();
    drop((gpu, null));
    assert_eq!((pool.stats().live_bytes, pool.stats().limit), (5, Some(2 * MIB)));
    Ok(())
}

fn chunks_cover_the_whole_elements(rig: &Rig) -> Outcome {
    let stream = rig.ctx.default_stream();
    let mut buffer = Pool::new(&rig.ctx)?.on(&stream).clone_htod(&[1u16, 2, 3, 4, 5, 6, 7, 8])?;
    let tail: View<u16> = buffer.slice_mut(1..).into_view();
    let chunks = |len| {
        tail.chunks_exact(len).map(|it| stream.clone_dtoh(&it)).collect::<Result<Vec<_>, _>>()
    };
    assert_eq!(chunks(3)?, [[2, 3, 4], [5, 6, 7]]);
    assert!([0, 8, usize::MAX].into_iter().all(|len| tail.chunks_exact(len).len() == 0));
    Ok(())
}

/// Takes the whole of a pool of one page again, and writes it at once.
fn reuse(rig: &Rig, pool: &Pool, stream: &Stream) -> Outcome {
    let mut next = uninit(&pool.on(stream), 2 * MIB)?;
    rig.fill(stream, &mut next, 7)?;
    rig.ctx.synchronize()?;
    Ok(rig.check(stream, &next, 7)?)
}

fn a_freed_block_waits_for_each_chunks_writer(rig: &Rig) -> Outcome {
    let ([home, a, b], pool) = (rig.streams(), Pool::builder().limit(2 * MIB).build(&rig.ctx)?);
    let mut buffer = uninit(&pool.on(&home), 2 * MIB)?;
    rig.stall(&a)?;
    let streams = [&a, &b];
    let pointers = buffer.as_view_mut().chunks_exact_mut(MIB).zip(streams);
    // Both guards are held at once, so neither writer waits for the other.
    let pointers = Vec::from_iter(pointers.map(|(chunk, stream)| chunk.view_ptr_mut(stream)));
    for ((address, _guard), stream) in pointers.into_iter().zip(streams) {
        rig.fill_raw(stream, address, MIB, 1)?;
    }
    drop(buffer);
    reuse(rig, &pool, &home)
}

fn a_freed_block_waits_for_the_streams_of_view_pointers(rig: &Rig) -> Outcome {
    rig.order_by_hand();
    let ([home, a, b], pool) = (rig.streams(), Pool::builder().limit(2 * MIB).build(&rig.ctx)?);
    let mut buffer = pool.on(&home).alloc_zeros::<u8>(2 * MIB)?;
    home.synchronize()?;
    for stream in [&a, &b] {
        let (address, _guard) = match stream == &a {
            true => buffer.slice(MIB..).view_ptr(stream),
            false => buffer.slice_mut(..MIB).view_ptr(stream),
        };
        rig.stall(stream)?;
        rig.check_raw(stream, address, MIB, 0)?;
    }
    drop(buffer);
    reuse(rig, &pool, &home)
}

fn a_pinned_slice_copies_its_part_and_returns_at_once(rig: &Rig) -> Outcome {
    let (stream, pinned) = (rig.ctx.default_stream(), PinnedPool::new(&rig.ctx)?);
    let mut host = pinned.clone_from_slice(&[1u32, 2, 3, 4, 5, 6])?;
    let mut device = Pool::new(&rig.ctx)?.on(&stream).alloc_zeros::<u32>(2)?;
    rig.stall(&stream)?;
    host.slice(1..3).copy_to_device(&stream, &mut device)?;
    host.slice_mut(4..).copy_from_device(&stream, &device)?;
    assert!(rig.is_busy(&stream));
    assert_eq!(host.slice(3..).as_slice()?, [4, 2, 3]);

    rig.stall(&stream)?;
    host.slice(..2).copy_to_device(&stream, &mut device)?;
    host.slice_mut(1..2).as_mut_slice()?[0] = 9;
    assert_eq!(
        (Vec::try_from(device.clone())?, host.as_slice()?),
        (vec![1, 2], &[1, 9, 3, 4, 2, 3][..])
    );

    assert!(host.try_slice(..7).is_none() && host.try_slice_mut(7..).is_none());
    let too_short = host.slice_mut(5..).copy_from_device(&stream, &device);
    assert!(matches!(too_short, Err(Error::InvalidArgument(_))));
    Ok(())
}

fn cudarc_copies_a_pinned_slice(rig: &Rig) -> Outcome {
    let (stream, pinned) = (rig.ctx.default_stream(), PinnedPool::new(&rig.ctx)?);
    let (gpu, mut host) =
        (Pool::new(&rig.ctx)?.on(&stream), pinned.clone_from_slice(&[1u8, 2, 3, 4])?);
    rig.stall(&stream)?;
    let device = gpu.clone_htod(&host.slice(2..))?;
    rig.host_fill(host.as_mut_slice()?, 0);
    rig.stall(&stream)?;
    stream.memcpy_dtoh(&device, &mut host.slice_mut(1..3))?;
    assert_eq!(host.as_slice()?, [0, 3, 4, 0]);
    Ok(())
}
