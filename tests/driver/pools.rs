//! What a pool says about itself, and the arguments of its raw calls.

use cuslab::{Backing, Pool, RegionState, Strategy};

use crate::expect::*;
use crate::rig::*;

tests! {
    anywhere: [
        a_snapshot_shows_streams_slabs_and_regions,
        raw_blocks_are_aligned_and_freed_once,
        every_strategy_and_backing_serves_counts_and_trims,
    ],
    stand_in: [a_pool_is_opened_by_its_device],
}

fn a_snapshot_shows_streams_slabs_and_regions(rig: &Rig) -> Outcome {
    let context = &rig.ctx;
    let (pool, stream) = (Pool::new(context)?, context.new_stream()?);
    let first = pool.on(&context.default_stream()).alloc_zeros::<u8>(100)?;
    let second = pool.on(&stream).alloc_zeros::<u8>(200)?;
    let snapshot = pool.snapshot();
    assert_eq!(snapshot.stats.live_bytes, 300);
    for (handle, buffer) in [(0, &first), (stream.cu_stream() as u64, &second)] {
        let share = snapshot.streams.iter().find(|share| share.stream == handle).unwrap();
        assert_eq!((share.stats.live_bytes, share.stats.allocations), (buffer.len(), 1));
        let at = address(buffer);
        assert!(snapshot.slabs.iter().any(|slab| slab.contains(&at)));
        let region = snapshot.regions.iter().rfind(|region| region.address <= at).unwrap();
        assert!(region.state == RegionState::Live && at < region.address + region.len as u64);
    }
    assert!(snapshot.slabs.is_sorted_by_key(|slab| slab.start));
    assert!(snapshot.regions.is_sorted_by_key(|region| region.address));
    assert_mentions(&snapshot, &["live", "stream"]);
    assert!(format!("{snapshot:#}").len() > snapshot.to_string().len());
    Ok(())
}

fn raw_blocks_are_aligned_and_freed_once(rig: &Rig) -> Outcome {
    let context = &rig.ctx;
    let (pool, streams) = (Pool::new(context)?, [context.new_stream()?, context.new_stream()?]);
    let [home, other] = streams.each_ref().map(|stream| stream.cu_stream());
    // SAFETY: the streams are alive, and no work touches the blocks.
    unsafe {
        assert_eq!(pool.alloc_raw(0, 1, home)?, 0);
        pool.free_raw(0, home)?;
        assert_invalid(pool.alloc_raw(KIB, 3, home));

        let block = pool.alloc_raw(KIB, 4096, home)?;
        assert!(block != 0 && block.is_multiple_of(4096));
        pool.record_stream_raw(block, other)?;
        assert_invalid(pool.free_raw(block + 256, home));
        assert_invalid(pool.free_raw(256, home));
        assert_eq!(pool.stats().live_bytes, KIB);
        pool.free_raw(block, other)?;
        assert_invalid(pool.free_raw(block, other));
    }
    assert_eq!(pool.stats().live_bytes, 0);
    Ok(())
}

fn every_strategy_and_backing_serves_counts_and_trims(rig: &Rig) -> Outcome {
    let context = &rig.ctx;
    for strategy in [Strategy::FirstFit, Strategy::Buddy, Strategy::Caching] {
        for backing in [Backing::Auto, Backing::Mapped, Backing::Slabs] {
            let pool = Pool::builder().strategy(strategy).backing(backing).build(context)?;
            let gpu = pool.on(&context.default_stream());
            let kept = gpu.clone_htod(&[7u32; 25])?;
            drop(gpu.alloc_zeros::<u8>(5000)?);

            let stats = pool.clone().stats();
            assert_eq!((stats.live_bytes, stats.peak_live_bytes), (100, 5100));
            assert!(
                stats.held_bytes >= stats.live_bytes + stats.pending_bytes + stats.cached_bytes
            );
            assert!(stats.peak_held_bytes >= stats.held_bytes);
            assert!(stats.peak_pending_bytes >= stats.pending_bytes);
            assert!(stats.peak_cached_bytes >= stats.cached_bytes);
            assert!(stats.largest_free_block <= stats.cached_bytes);
            assert!(stats.allocations == 2 && stats.driver_allocations > 0);
            assert_mentions(&stats, &["live", "pending", "cached", "held"]);

            pool.trim()?;
            assert_eq!(contents(&kept)?, [7; 25]);
            drop(kept);
            context.synchronize()?;
            let held = pool.stats().held_bytes;
            assert_eq!((pool.trim()?, pool.stats().held_bytes), (held, 0));
            assert!(pool.stats().driver_frees > 0);
            pool.check()?;
        }
    }
    Ok(())
}

fn a_pool_is_opened_by_its_device(rig: &Rig) -> Outcome {
    let context = &rig.ctx;
    assert_eq!(Pool::new(context)?.context(), context);
    assert_eq!(Pool::open(0)?.context().cu_ctx(), context.cu_ctx());
    let second = Pool::builder().open(1)?;
    assert_eq!(second.on(&second.context().default_stream()).alloc_zeros::<u8>(1)?.ordinal(), 1);
    assert!(Pool::open(1000).is_err());
    Ok(())
}
