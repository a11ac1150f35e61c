//! The functions that `interpose!` puts in place of the driver's, called directly.

use cudarc::driver::DriverError;
use cuslab::__interpose as plug;

use crate::graphs::{begin, end};
use crate::rig::*;
use crate::shapes::assert_held_within_the_budget;

tests! {
    anywhere: [
        results_that_outlive_their_streams_hold_what_one_needs,
        a_stream_for_each_request_holds_what_one_request_needs,
    ],
    stand_in: [an_older_block_that_a_capture_frees_is_not_reused_under_the_graph],
}

fn alloc(stream: &Stream, len: usize) -> Result<u64, DriverError> {
    expect_leaks();
    let mut block = 0;
    // SAFETY: the stream is alive, and the address is written to a variable.
    unsafe { plug::alloc_async(&mut block, len, stream.cu_stream()) }.result().map(|()| block)
}

/// # Safety
/// The block must be live, and all of its uses must be ordered before the stream's next work.
unsafe fn free(stream: &Stream, block: u64) -> Result<(), DriverError> {
    // SAFETY: the stream is alive, and the caller promises the rest.
    unsafe { plug::free_async(block, stream.cu_stream()) }.result()
}

fn results_that_outlive_their_streams_hold_what_one_needs(rig: &Rig) -> Outcome {
    let [main] = rig.streams();
    for byte in 0..200 {
        let [stream] = rig.streams();
        let result = alloc(&stream, 32 * MIB)?;
        rig.fill_raw(&stream, result, KIB, byte)?;
        main.join(&stream)?;
        drop(stream);
        rig.check_raw(&main, result, KIB, byte)?;
        // SAFETY: the main stream has waited for the only other user.
        unsafe { free(&main, result) }?;
        main.synchronize()?;
    }
    assert_held_within_the_budget(rig, cuslab::global(0)?, 32 * MIB)
}

fn a_stream_for_each_request_holds_what_one_request_needs(rig: &Rig) -> Outcome {
    for _ in 0..200 {
        let [stream] = rig.streams();
        for len in [64 * KIB; 300].into_iter().chain([32 * MIB]) {
            // SAFETY: no work touches the block.
            unsafe { free(&stream, alloc(&stream, len)?) }?;
        }
        stream.synchronize()?;
    }
    assert_held_within_the_budget(rig, cuslab::global(0)?, 32 * MIB)
}

/// The free may be refused. Either way, the graph writes the block at each launch.
fn an_older_block_that_a_capture_frees_is_not_reused_under_the_graph(rig: &Rig) -> Outcome {
    let [home, other] = rig.streams();
    let older = alloc(&home, KIB)?;
    begin(&home)?;
    rig.fill_raw(&home, older, KIB, 1)?;
    // SAFETY: only this stream has used the block.
    let _ = unsafe { free(&home, older) };
    let graph = end(&home)?;
    rig.verify()?;
    for stream in [&home, &other] {
        let next = alloc(stream, KIB)?;
        rig.fill_raw(stream, next, KIB, 2)?;
        graph.launch()?;
        rig.check_raw(stream, next, KIB, 2)?;
        rig.verify()?;
    }
    Ok(())
}
