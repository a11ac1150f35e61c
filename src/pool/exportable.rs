//! Blocks that have one page to themselves, which another process may map.

use super::alloc::Needs;
use super::hold::{Hold, Payload};
use super::owned::Owned;
use crate::driver::{Memory, Transfer};
use crate::error::{Error, Result};
use crate::order::capture_lock::Pass;
use crate::size::Bytes;
use crate::space::{Source, TOO_LARGE};

/// A block of zeros whose page other processes can map. The rest of that page is zeros too.
#[track_caller]
pub fn alloc<P: Payload>(hold: &Hold<P>, size: u64) -> Result<Owned<P>> {
    if !hold.core.settings.exportable {
        return Err(Error::InvalidArgument(
            "the pool's memory cannot be exported: build it with the setting `exportable`".into(),
        ));
    }
    let owned = alloc_page(hold, size, Source::Exportable)?;
    if size > 0 {
        hold.core.driver.transfer_one(Transfer::Fill(owned.address(), owned.block.span.len, 0))?;
    }
    Ok(owned)
}

#[track_caller]
pub(super) fn alloc_page<P: Payload>(
    hold: &Hold<P>,
    size: u64,
    source: Source,
) -> Result<Owned<P>> {
    let core = &*hold.core;
    hold.check()?;
    let pass = Pass::new(hold.name.handle);
    hold.check_outside_capture()?;
    // The user's callback may run below, and no lock is held then.
    drop(pass);
    if core.memory != Memory::Device || core.driver.properties().granularity.is_none() {
        Err(Error::Unsupported("the device cannot map pages".into()))
    } else if size >= TOO_LARGE {
        Err(Error::InvalidArgument(format!("no buffer can have {}", Bytes(size))))
    } else if size == 0 {
        hold.alloc(0, 1)
    } else if hold.is_here() {
        Owned::request(hold, size, 1, Needs::Shared(source))
    } else {
        alloc_page(&hold.renew(hold.label_name()), size, source)
    }
}
