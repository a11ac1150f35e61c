//! What an error says when memory other than the device's runs out.

use cuslab::{Error, PinnedPool};

use crate::rig::*;

tests! {
    anywhere: [],
    stand_in: [the_error_of_an_exhausted_pinned_pool_names_host_memory],
}

/// The stand-in's host can pin no more than its device holds.
fn the_error_of_an_exhausted_pinned_pool_names_host_memory(rig: &Rig) -> Outcome {
    let (pinned, len) = (PinnedPool::new(&rig.ctx)?, 2 * rig.ctx.total_mem()?);
    // SAFETY: the contents are never read.
    let error = unsafe { pinned.alloc::<u8>(len) }.unwrap_err();
    let text = error.to_string();
    assert!(matches!(error, Error::OutOfMemory(_)), "{text}");
    assert!(text.contains("host memory") && !text.contains("device"), "{text}");
    Ok(())
}
