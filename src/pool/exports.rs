//! Handing a block to another process.
//!
//! **The memory** needs no protocol. An exportable block has one page of its own, which goes back to the
//! driver when the block is freed. The driver keeps that memory until no process has it any more.
//!
//! **The order** comes from an IPC event that the exporter records. A wait for such an event can last
//! for ever if its owner dies, so the importer's host polls it, and watches a *link* too: a socket whose
//! other end only the exporter has. On the link, one byte says that the event is complete, and the end
//! of the stream says that the other side has gone.

use std::os::unix::net::UnixStream;

use super::exportable::alloc_page;
use super::hold::{Hold, Payload};
use super::offers::{Link, state_of};
use super::owned::Owned;
use crate::driver::{Driver, EventName};
use crate::error::{Error, Result};
use crate::space::{Source, TOO_LARGE};

/// All that an importer needs, beside the file descriptor of the page.
pub struct Export {
    pub size: u64,
    pub event: EventName,
    pub link: UnixStream,
}

/// Offers the block behind the work that is now on its stream. It also returns a file descriptor of
/// the block's page, which the caller must close.
pub fn export<P: Payload>(owned: &Owned<P>) -> Result<(Export, i32)> {
    let (hold, core) = (owned.hold(), &*owned.hold().core);
    hold.check_outside_capture()?;
    // The page stays for as long as the block does.
    let Some(page) = core.stock.lock().space.shared_page(owned.block.span.start) else {
        return Err(Error::InvalidArgument(
            "only a buffer from `alloc_exportable` that is not empty can be exported".into(),
        ));
    };
    let (ours, link) = UnixStream::pair().map_err(|error| Error::sharing(&error))?;
    let (event, name) = core.driver.create_named_event()?;
    let recorded = core.driver.record(event, hold.name.handle);
    core.offers.add(event, ours, recorded.is_ok());
    recorded.and_then(|()| core.offers.tend(&*core.driver))?;
    Ok((Export { size: owned.size, event: name, link }, core.driver.export_page(page)?))
}

/// Maps the page of the file descriptor `page` as a block, once the exporter's work has finished.
#[track_caller]
pub fn import<P: Payload>(hold: &Hold<P>, export: Export, page: i32) -> Result<Owned<P>> {
    if !(1..TOO_LARGE).contains(&export.size) {
        return Err(Error::sharing(&format_args!("no export has {} bytes", export.size)));
    }
    let owned = alloc_page(hold, export.size, Source::Imported(page))?;
    wait_for_exporter(&*hold.core.driver, &export).map(|()| owned)
}

fn wait_for_exporter(driver: &dyn Driver, export: &Export) -> Result<()> {
    let by_link = || match state_of(&export.link) {
        Link::Silent => None,
        Link::EventIsComplete => Some(Ok(())),
        Link::Closed => Some(Err(Error::sharing(
            &"the export is stale: its process has ended, and may not have finished its work on the buffer",
        ))),
    };
    if let Some(outcome) = by_link() {
        return outcome;
    }
    let event = match driver.open_event(export.event) {
        Ok(event) => event,
        Err(error) => return by_link().unwrap_or(Err(error)),
    };
    let outcome = loop {
        // The link comes after the query, whose answer counts only if the exporter was alive then.
        match (driver.is_complete(event), by_link()) {
            (_, Some(outcome)) => break outcome,
            (Ok(false), None) => driver.pause(),
            (complete, None) => break complete.map(drop),
        }
    };
    outcome.and(driver.destroy_event(event))
}
