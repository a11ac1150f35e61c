//! Graphs and host access after a driver call has failed.

#![forbid(unsafe_code)]

use cudarc::driver::sys::CUstreamCaptureMode;
use cuslab::{ManagedPool, PinnedPool, Pool};

use crate::hooks;
use crate::owning_graphs::assert_all;
use crate::rig::*;

tests! {
    anywhere: [],
    stand_in: [
        a_capture_that_cannot_keep_a_block_gives_no_graph,
        a_launch_waits_for_a_copy_whose_event_was_not_recorded,
        the_host_waits_for_a_copy_whose_event_was_not_recorded,
        a_second_end_of_a_failed_capture_gives_no_broken_graph,
    ],
}

fn a_capture_that_cannot_keep_a_block_gives_no_graph(rig: &Rig) -> Outcome {
    let ([home, stream], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let mut older = pool.on(&home).alloc_zeros::<u8>(KIB)?;
    older.record_stream(&stream)?;
    let captured = pool.on(&stream).capture(|| {
        hooks::fail(c"cuUserObjectCreate", 0, false);
        let _ = (stream.memset_zeros(&mut older), rig.ctx.check_err());
        Outcome::Ok(())
    });
    assert!(captured.is_err());
    crate::strictness::assert_violation("a capturing stream");
    Ok(())
}

fn a_launch_waits_for_a_copy_whose_event_was_not_recorded(rig: &Rig) -> Outcome {
    let ([stream, other], pool) = (rig.streams(), Pool::new(&rig.ctx)?);
    let (gpu, ones) = (pool.on(&stream), other.clone_htod(&[1u8; KIB])?);
    let mut device = pool.on(&other).alloc_zeros::<u8>(KIB)?;
    let mut host = PinnedPool::new(&rig.ctx)?.alloc_zeros::<u8>(KIB)?;
    let (graph, copies) = gpu.capture(|| {
        let mut copy = gpu.alloc_zeros::<u8>(KIB)?;
        host.copy_to_device(&stream, &mut copy)?;
        Outcome::Ok([copy, gpu.clone_dtod(&device)?])
    })?;
    for (at, copy) in copies.iter().enumerate() {
        hooks::fail(c"cuEventRecord", 0, false);
        if at == 0 {
            other.memcpy_dtoh(&ones, &mut host)
        } else {
            other.memcpy_dtod(&ones, &mut device)
        }?;
        graph.launch()?;
        assert_all(&copy.to_vec()?, 1);
    }
    drop(device);
    assert!(rig.ctx.check_err().is_err());
    Ok(())
}

fn the_host_waits_for_a_copy_whose_event_was_not_recorded(rig: &Rig) -> Outcome {
    let [stream] = rig.streams();
    let mut managed = ManagedPool::new(&rig.ctx)?.clone_from_slice(&stream, &[1u8; KIB])?;
    hooks::fail(c"cuEventRecord", 0, false);
    stream.memset_zeros(&mut managed)?;
    assert!(!hooks::heal());
    assert_all(&managed.to_vec()?, 0);
    assert!(!rig.is_busy(&stream));
    Ok(())
}

fn a_second_end_of_a_failed_capture_gives_no_broken_graph(rig: &Rig) -> Outcome {
    let ([stream], flags) = (rig.streams(), NO_FLAGS);
    // The driver also fails the calls that give memory back.
    expect_leaks();
    for after in 0..80 {
        let gpu = Pool::new(&rig.ctx)?.on(&stream);
        let scratch = || gpu.alloc_zeros::<u8>(4 * MIB).map(drop);
        let _first = gpu.capture(scratch)?;
        gpu.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
        scratch()?;
        hooks::fail(c"cu", after, true);
        let ended = gpu.end_capture(flags);
        hooks::heal();
        let _ = rig.ctx.check_err();
        if let Ok(Some(graph)) = ended.or_else(|_| gpu.end_capture(flags)) {
            graph.launch()?;
        }
        rig.verify()?;
    }
    Ok(())
}
