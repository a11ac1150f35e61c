//! The one pool of each device, which an application installs and its libraries share.

use std::ffi::c_int;

use cudarc::driver::CudaContext;
use cuslab::{Error, Pool};

use crate::c_abi::{NULL, configure, cuslab_free, cuslab_malloc, last_error};
use crate::expect::*;
use crate::rig::*;

tests! {
    anywhere: [
        an_installed_pool_serves_rust_and_c,
        the_variable_overrides_the_installed_settings,
        it_is_too_late_once_the_pool_exists,
        a_failed_installation_can_be_repeated,
        one_of_several_threads_installs,
    ],
    stand_in: [a_peer_uses_the_blocks_of_the_c_abi],
}

unsafe extern "C" {
    safe fn cuslab_share_with(device: c_int, peer: c_int) -> c_int;
}

fn an_installed_pool_serves_rust_and_c(rig: &Rig) -> Outcome {
    configure("");
    let settings =
        Pool::builder().limit(8 * MIB).reserve(4 * MIB).zeroing(cuslab::Zeroing::CopyEngine);
    let pool = settings.install(0)?;
    assert!(std::ptr::eq(pool, cuslab::global(0)?));
    assert_eq!(pool.stats().held_bytes, 4 * MIB);
    let [stream] = rig.streams();
    let zeros = pool.on(&stream).alloc_zeros::<u8>(6 * MIB)?;
    rig.check(&stream, &zeros, 0)?;
    // SAFETY: the null stream is always alive.
    assert_eq!(unsafe { cuslab_malloc(4 * MIB, 0, NULL) }, 0);
    assert_mentions(last_error(), &["limit 8.00 MiB"]);
    Ok(())
}

fn the_variable_overrides_the_installed_settings(_: &Rig) -> Outcome {
    configure("limit=16MiB");
    let stats = Pool::builder().limit(8 * MIB).reserve(2 * MIB).install(0)?.stats();
    assert_eq!((stats.limit, stats.held_bytes), (Some(16 * MIB), 2 * MIB));
    Ok(())
}

fn it_is_too_late_once_the_pool_exists(_: &Rig) -> Outcome {
    configure("");
    // SAFETY: the null stream is always alive, and no work touches the block.
    unsafe { cuslab_free(cuslab_malloc(KIB, 0, NULL), KIB, 0, NULL) };
    let late = Pool::builder().limit(8 * MIB).install(0);
    assert_invalid(late.clone());
    assert_mentions(late.unwrap_err(), &["too late", "device 0"]);
    assert_eq!(cuslab::global(0)?.stats().limit, None);
    Ok(())
}

fn a_failed_installation_can_be_repeated(_: &Rig) -> Outcome {
    configure("");
    assert_invalid(Pool::builder().alignment(3).install(0));
    assert_invalid(Pool::builder().install(1000));
    assert!(matches!(Pool::builder().reserve(1 << 42).install(0), Err(Error::OutOfMemory(_))));
    assert_eq!(Pool::builder().reserve(2 * MIB).install(0)?.stats().held_bytes, 2 * MIB);
    Ok(())
}

fn one_of_several_threads_installs(_: &Rig) -> Outcome {
    configure("");
    let limits = [2, 4, 6, 8].map(|mib| mib * MIB);
    let install = |limit| move || Pool::builder().limit(limit).install(0).ok().map(|_| limit);
    let threads = limits.map(|limit| std::thread::spawn(install(limit)));
    let winners = Vec::from_iter(threads.into_iter().filter_map(|it| it.join().unwrap()));
    assert_eq!(winners, [cuslab::global(0)?.stats().limit.unwrap()]);
    Ok(())
}

fn a_peer_uses_the_blocks_of_the_c_abi(rig: &Rig) -> Outcome {
    configure("");
    // SAFETY: the null stream is always alive.
    let older = unsafe { cuslab_malloc(2 * MIB, 0, NULL) };
    assert_eq!([1, 1, 0].map(|peer| cuslab_share_with(0, peer)), [0; 3]);
    assert_eq!([-1, 1000].map(|peer| cuslab_share_with(0, peer)), [1; 2]);
    assert_mentions(last_error(), &["no device 1000"]);
    // SAFETY: as above.
    let newer = unsafe { cuslab_malloc(4 * MIB, 0, NULL) };
    let peer = Rig::new(CudaContext::new(1)?)?;
    let [far] = peer.streams();
    for (block, len) in [(older, 2 * MIB), (newer, 4 * MIB)] {
        peer.fill_raw(&far, block, len, 1)?;
        peer.check_raw(&far, block, len, 1)?;
    }
    peer.verify().and(rig.verify())
}
