//! What buffers, views and the heap for kernels do.

use std::panic::{AssertUnwindSafe, catch_unwind};

use cuslab::{DeviceHeap, ManagedPool, PinnedPool, Pool, Zeroing};

use crate::support::*;

with_a_driver! {
    a_buffer_holds_what_was_copied_to_it,
    both_ways_of_zeroing_clear_a_used_block,
    empty_buffers_take_no_memory_and_bad_requests_change_nothing,
    everything_writable_can_be_cut_into_views,
    a_view_can_be_cut_again,
    a_buffer_becomes_a_raw_block_and_a_buffer_again,
    a_buffer_outlives_its_pool_and_moves_to_another_thread,
    pinned_buffers_are_copied_to_and_from_the_device,
    managed_buffers_are_shared_by_the_host_and_the_device,
    a_new_heap_has_no_blocks_and_no_failures,
}

const DIGITS: [u32; 4] = [1, 2, 3, 4];

fn a_buffer_holds_what_was_copied_to_it(context: &Context) -> Outcome {
    let (pool, other) = (Pool::new(context)?, context.new_stream()?);
    for stream in [context.default_stream(), context.per_thread_stream(), context.new_stream()?] {
        let gpu = pool.on(&stream);
        let buffer = gpu.clone_htod(&DIGITS)?;
        assert_eq!((buffer.len(), buffer.num_bytes(), buffer.is_empty()), (4, 16, false));
        assert_eq!((gpu.stream(), buffer.stream()), (&stream, &stream));
        assert_eq!((buffer.context(), buffer.ordinal()), (context, 0));
        assert_eq!(contents(&buffer.try_clone()?)?, DIGITS);
        assert_eq!(contents(&gpu.clone_dtod(&buffer)?)?, DIGITS);
        assert_eq!(contents(&gpu.clone_dtod(&stream.clone_htod(&DIGITS)?)?)?, DIGITS);
        buffer.record_stream(&other)?;
        assert_eq!(contents(&other.clone_dtod(&buffer)?)?, DIGITS);
    }
    Ok(())
}

fn both_ways_of_zeroing_clear_a_used_block(context: &Context) -> Outcome {
    assert_eq!(Zeroing::default(), Zeroing::Memset);
    for zeroing in [Zeroing::Memset, Zeroing::CopyEngine] {
        let gpu = Pool::builder().zeroing(zeroing).build(context)?.on(&context.default_stream());
        drop(gpu.clone_htod(&[7u32; 4 * KIB])?);
        assert_eq!(contents(&gpu.alloc_zeros(4 * KIB)?)?, [0; 4 * KIB]);
    }
    Ok(())
}

fn empty_buffers_take_no_memory_and_bad_requests_change_nothing(context: &Context) -> Outcome {
    let pool = Pool::new(context)?;
    let gpu = pool.on(&context.default_stream());
    let empty = gpu.alloc_zeros::<u32>(0)?;
    assert!(empty.is_empty());
    // SAFETY: no element is read.
    unsafe {
        assert!(gpu.alloc::<u32>(usize::MAX).is_err());
        assert!(gpu.alloc::<u8>(usize::MAX).is_err());
        assert_invalid(gpu.alloc_aligned::<u8>(1, 3));
        assert_eq!((pool.stats().live_bytes, pool.stats().allocations), (0, 0));

        let blocks = [gpu.alloc::<u8>(1)?, gpu.alloc(1)?, gpu.alloc_aligned(1, 64 * KIB)?];
        assert!(blocks.iter().all(|block| address(block).is_multiple_of(256)));
        assert!(address(&blocks[2]).is_multiple_of(64 << 10));
    }
    Ok(())
}

fn panics<T>(body: impl FnOnce() -> T) -> bool {
    catch_unwind(AssertUnwindSafe(body)).is_err()
}

/// Cuts something that holds `DIGITS` in each way that only reads.
macro_rules! check_shared_views {
    ($whole:ident) => {
        assert_eq!(($whole.len(), $whole.num_bytes(), $whole.is_empty()), (4, 16, false));
        $whole.record_stream($whole.stream())?;
        assert_eq!(contents(&$whole.slice(1..3))?, [2, 3]);
        assert_eq!(contents(&$whole.try_slice(..=1).unwrap())?, [1, 2]);
        for (front, back) in [$whole.split_at(1), $whole.try_split_at(1).unwrap()] {
            assert_eq!((contents(&front)?, contents(&back)?), (vec![1], vec![2, 3, 4]));
        }
        assert!($whole.slice(4..).is_empty());
        assert!($whole.try_slice(..5).is_none() && $whole.try_split_at(5).is_none());
        assert!(panics(|| $whole.slice(..5).len()) && panics(|| $whole.split_at(5).0.len()));
        // SAFETY: any bytes are valid and aligned for `u8`.
        let (all, too_many) = unsafe { ($whole.transmute::<u8>(16), $whole.transmute::<u8>(17)) };
        assert_eq!((all.map(|bytes| bytes.len()), too_many.is_none()), (Some(16), true));
    };
}

/// Cuts something that holds `DIGITS` in every way, and writes through the parts.
macro_rules! check_all_views {
    ($whole:ident) => {
        check_shared_views!($whole);
        assert_eq!(contents(&$whole.as_view())?, DIGITS);
        let stream = $whole.stream().clone();
        stream.memcpy_htod(&[5], &mut $whole.slice_mut(1..))?;
        stream.memcpy_htod(&[6], &mut $whole.try_slice_mut(2..3).unwrap())?;
        stream.memcpy_htod(&[7], &mut $whole.split_at_mut(3).1)?;
        stream.memcpy_htod(&[8], &mut $whole.try_split_at_mut(3).unwrap().0)?;
        assert_eq!(contents(&$whole)?, [8, 5, 6, 7]);
        assert!($whole.try_slice_mut(..5).is_none() && $whole.try_split_at_mut(5).is_none());
        assert!(panics(|| $whole.slice_mut(..5).len()));
        assert!(panics(|| $whole.split_at_mut(5).0.len()));
        // SAFETY: any bytes are valid for both `u8` and `u32`.
        unsafe {
            assert!($whole.transmute_mut::<u8>(17).is_none());
            stream.memset_zeros(&mut $whole.transmute_mut::<u8>(8).unwrap())?;
        }
        assert_eq!(contents(&$whole)?, [0, 0, 6, 7]);
        stream.memset_zeros(&mut $whole.as_view_mut())?;
        assert_eq!(contents(&$whole)?, [0; 4]);
    };
}

fn everything_writable_can_be_cut_into_views(context: &Context) -> Outcome {
    let stream = context.new_stream()?;
    let gpu = Pool::new(context)?.on(&stream);
    let mut buffer = gpu.clone_htod(&DIGITS)?;
    check_all_views!(buffer);
    let mut managed = ManagedPool::new(context)?.clone_from_slice(&stream, &DIGITS)?;
    check_all_views!(managed);
    let mut longer = gpu.clone_htod(&[9u32, 1, 2, 3, 4, 9])?;
    let mut view = longer.slice_mut(1..5);
    check_all_views!(view);
    assert_eq!(contents(&longer)?, [9, 0, 0, 0, 0, 9]);
    Ok(())
}

fn a_view_can_be_cut_again(context: &Context) -> Outcome {
    let gpu = Pool::new(context)?.on(&context.default_stream());
    let longer = gpu.clone_htod(&[9u32, 1, 2, 3, 4, 9])?;
    let view = longer.slice(1..5).clone();
    check_shared_views!(view);
    Ok(())
}

fn a_buffer_becomes_a_raw_block_and_a_buffer_again(context: &Context) -> Outcome {
    let (pool, stream) = (Pool::new(context)?, context.new_stream()?);
    let gpu = pool.on(&stream);
    let raw = gpu.clone_htod(&DIGITS)?.into_raw()?;
    assert_eq!(pool.stats().live_bytes, 16);
    // SAFETY: the block holds four `u32`s, has one owner at a time, and its stream is alive.
    unsafe {
        assert!(gpu.from_raw::<u32>(raw + 4, 1).is_err());
        assert!(gpu.from_raw::<u32>(raw, MIB).is_err());
        let buffer = gpu.from_raw::<u32>(raw, 4)?;
        assert_eq!((address(&buffer), contents(&buffer)?), (raw, DIGITS.to_vec()));
        pool.free_raw(buffer.into_raw()?, stream.cu_stream())?;
    }
    assert_eq!(pool.stats().live_bytes, 0);
    Ok(())
}

fn a_buffer_outlives_its_pool_and_moves_to_another_thread(context: &Context) -> Outcome {
    let buffer = Pool::new(context)?.on(&context.new_stream()?).clone_htod(&DIGITS)?;
    assert_eq!(std::thread::spawn(move || contents(&buffer).unwrap()).join().unwrap(), DIGITS);
    Ok(())
}

fn pinned_buffers_are_copied_to_and_from_the_device(context: &Context) -> Outcome {
    let (pinned, stream) = (PinnedPool::new(context)?, context.new_stream()?);
    let mut device = Pool::new(context)?.on(&stream).alloc_zeros::<u32>(4)?;
    let (up, mut down) = (pinned.clone_from_slice(&DIGITS)?, pinned.clone().alloc_zeros(4)?);
    assert_eq!((up.len(), up.num_bytes(), up.is_empty()), (4, 16, false));
    assert_eq!((down.as_slice()?, pinned.stats().live_bytes), (&[0; 4][..], 32));

    up.copy_to_device(&stream, &mut device)?;
    down.copy_from_device(&stream, &device)?;
    assert_eq!(down.as_slice()?, DIGITS);
    pinned.upload(&stream, &[5, 6], &mut device)?;
    stream.memcpy_dtoh(&device, &mut down)?;
    assert_eq!(down.as_slice()?, [5, 6, 3, 4]);

    // SAFETY: the element is written before it is read.
    let mut one = unsafe { pinned.alloc::<u32>(1) }?;
    one.as_mut_slice()?[0] = 7;
    stream.memcpy_htod(&one, &mut device)?;
    assert_eq!(contents(&device)?, [7, 6, 3, 4]);
    assert!(one.copy_from_device(&stream, &device).is_err());
    assert!(up.copy_to_device(&stream, &mut device.slice_mut(..3)).is_err());

    drop((up, down, one));
    context.synchronize()?;
    assert!(pinned.trim()? > 0);
    assert_eq!(pinned.stats().held_bytes, 0);
    Ok(())
}

fn managed_buffers_are_shared_by_the_host_and_the_device(context: &Context) -> Outcome {
    let (managed, stream) = (ManagedPool::new(context)?, context.new_stream()?);
    // SAFETY: the elements are written before they are read.
    let mut source = unsafe { managed.alloc::<u32>(&stream, 4) }?;
    let mut copy = managed.clone().alloc_zeros::<u32>(&stream, 4)?;
    assert_eq!((copy.to_vec()?, managed.stats().live_bytes), (vec![0; 4], 32));

    source.copy_from_slice(&DIGITS)?;
    source.prefetch_to_device()?;
    stream.memcpy_dtod(&source, &mut copy)?;
    copy.prefetch_to_host()?;
    assert_eq!(copy.to_vec()?, DIGITS);

    drop((source, copy));
    context.synchronize()?;
    assert!(managed.trim()? > 0);
    assert_eq!(managed.stats().held_bytes, 0);
    Ok(())
}

fn a_new_heap_has_no_blocks_and_no_failures(context: &Context) -> Outcome {
    let pool = Pool::new(context)?;
    let heap = DeviceHeap::new(&pool.on(&context.default_stream()), MIB)?;
    heap.record_stream(&context.new_stream()?)?;
    assert_eq!((heap.live_blocks()?, heap.failures()?), (0, 0));
    assert!(pool.stats().live_bytes >= MIB);
    drop(heap);
    assert_eq!(pool.stats().live_bytes, 0);
    Ok(())
}
