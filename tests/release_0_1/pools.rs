//! What a pool does, and what it says about itself.

use cudarc::driver::CudaContext;
use cudarc::driver::sys::CUlimit;
use cuslab::{Backing, Holders, Pool, RegionState, Snapshot, Stats, Strategy};

use crate::support::*;

with_a_driver! {
    every_strategy_and_backing_serves_counts_and_trims,
    a_pool_is_opened_by_its_device,
    a_snapshot_shows_streams_slabs_and_regions,
    holders_are_listed_with_their_site_and_label,
    raw_blocks_are_aligned_and_freed_once,
    a_pool_is_shared_with_another_device,
    the_room_for_child_launches_is_set,
    each_device_has_one_global_pool,
}

#[test]
fn the_default_values_are_empty() {
    let Snapshot { stats, streams, slabs, regions, .. } = Snapshot::default();
    assert_eq!((&stats, stats.held_bytes, stats.allocations), (&Stats::default(), 0, 0));
    assert!(streams.is_empty() && slabs.is_empty() && regions.is_empty());
    assert!(Holders::default().is_empty());
}

fn every_strategy_and_backing_serves_counts_and_trims(context: &Context) -> Outcome {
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

fn a_pool_is_opened_by_its_device(context: &Context) -> Outcome {
    assert_eq!(Pool::new(context)?.context(), context);
    assert_eq!(Pool::open(0)?.context().cu_ctx(), context.cu_ctx());
    let second = Pool::builder().open(1)?;
    assert_eq!(second.on(&second.context().default_stream()).alloc_zeros::<u8>(1)?.ordinal(), 1);
    assert!(Pool::open(1000).is_err());
    Ok(())
}

fn a_snapshot_shows_streams_slabs_and_regions(context: &Context) -> Outcome {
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

fn holders_are_listed_with_their_site_and_label(context: &Context) -> Outcome {
    let pool = Pool::builder().track(true).build(context)?;
    let gpu = pool.on(&context.default_stream());
    let (_small, line) = (gpu.alloc_zeros::<u8>(100)?, line!());
    let _large = [300, 400].map(|len| gpu.labeled("weights").alloc_zeros::<u8>(len).unwrap());
    let holders = pool.holders();
    let listed =
        holders.iter().map(|holder| (holder.label.as_deref(), holder.blocks, holder.bytes));
    assert_eq!(Vec::from_iter(listed), [(Some("weights"), 2, 700), (None, 1, 100)]);
    assert_eq!((holders[1].site.file(), holders[1].site.line()), (file!(), line));
    assert_mentions(holders, &["weights", file!()]);
    Ok(())
}

fn raw_blocks_are_aligned_and_freed_once(context: &Context) -> Outcome {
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

fn a_pool_is_shared_with_another_device(context: &Context) -> Outcome {
    let (pool, peer) = (Pool::new(context)?, CudaContext::new(1)?);
    pool.share_with(&peer)?;
    let (near, far) = (context.default_stream(), peer.default_stream());
    let buffer = pool.on(&near).clone_htod(&[7u32; 4])?;
    buffer.record_stream(&far)?;
    assert_eq!(contents(&Pool::new(&peer)?.on(&far).clone_dtod(&buffer)?)?, [7; 4]);
    assert!(pool.on(&far).alloc_zeros::<u8>(1).is_err());
    Ok(())
}

fn the_room_for_child_launches_is_set(context: &Context) -> Outcome {
    let _pool = Pool::builder().child_launches(8192).build(context)?;
    assert!(context.get_limit(CUlimit::CU_LIMIT_DEV_RUNTIME_PENDING_LAUNCH_COUNT)? >= 8192);
    Ok(())
}

fn each_device_has_one_global_pool(context: &Context) -> Outcome {
    let folder = Folder::new("global");
    configure(&format!("limit=4MiB,record={}", folder.path("trace.csv")));
    let pool = cuslab::global(0)?;
    assert_eq!(pool.context().cu_ctx(), context.cu_ctx());
    let gpu = pool.on(&pool.context().default_stream());
    let _kept = gpu.alloc_zeros::<u8>(KIB)?;
    assert_eq!(out_of_memory(gpu.alloc_zeros::<u8>(8 * MIB)).limit, Some(4 * MIB));
    assert_eq!(cuslab::global(0)?.stats().live_bytes, KIB);
    assert_eq!(cuslab::global(1)?.stats().live_bytes, 0);
    assert!(cuslab::global(1000).is_err());
    for name in ["trace.csv", "trace.1.csv"] {
        assert!(std::fs::exists(folder.path(name))?, "{name} is missing");
    }
    Ok(())
}
