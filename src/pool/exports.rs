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

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::hold::{Hold, Payload};
use super::owned::Owned;
use super::search::Supply;
use crate::driver::{Driver, EventName};
use crate::error::{Error, Result};
use crate::space::TOO_LARGE;
use crate::sync::Mutex;

/// All that an importer needs, beside the file descriptor of the page.
pub struct Export {
    pub size: u64,
    pub event: EventName,
    pub link: UnixStream,
}

enum Link {
    Silent,
    EventIsComplete,
    Closed,
}

fn state_of(link: &UnixStream) -> Link {
    match recv(link, &mut [0], RecvFlags::DONTWAIT) {
        Ok((1.., _)) => Link::EventIsComplete,
        Err(Errno::AGAIN | Errno::INTR) => Link::Silent,
        _ => Link::Closed,
    }
}

/// An event that an importer may still open or poll.
struct Offered {
    event: usize,
    link: UnixStream,
    is_told: bool,
}

impl Offered {
    /// Returns false once the importer has gone, and the event with it.
    fn tend(&mut self, driver: &dyn Driver) -> Result<bool> {
        if matches!(state_of(&self.link), Link::Closed) {
            return driver.destroy_event(self.event).map(|()| false);
        }
        if !self.is_told && driver.is_complete(self.event)? {
            self.is_told =
                send(&self.link, &[1], SendFlags::DONTWAIT | SendFlags::NOSIGNAL).is_ok();
        }
        Ok(true)
    }
}

/// An event that an importer may still be polling when the pool is dropped lasts until its context ends.
#[derive(Default)]
pub struct Exports(Mutex<Vec<Offered>>);

impl Exports {
    /// Tells the importers whose events are complete, and forgets those that have gone.
    pub fn tend(&self, driver: &dyn Driver) -> Result<()> {
        let mut result = Ok(());
        self.0.lock().retain_mut(|offered| {
            offered.tend(driver).map_err(|error| result = Err(error)).unwrap_or(true)
        });
        result
    }
}

impl<P: Payload> Owned<P> {
    /// Offers the block behind the work that is now on its stream. It also returns a file descriptor of
    /// the block's page, which the caller must close.
    pub fn export(&self) -> Result<(Export, i32)> {
        let (hold, core) = (self.hold(), &*self.hold().core);
        hold.check_outside_capture()?;
        // The page stays for as long as the block does.
        let Some(page) = core.stock().space.exportable_page(self.block.span.start) else {
            return Err(Error::InvalidArgument(
                "only a buffer from `alloc_exportable` that is not empty can be exported".into(),
            ));
        };
        let (ours, link) = UnixStream::pair().map_err(|error| Error::sharing(&error))?;
        let (event, name) = core.driver.create_named_event()?;
        let recorded = core.driver.record(event, hold.name.handle);
        core.exports.0.lock().push(Offered { event, link: ours, is_told: recorded.is_err() });
        recorded.and_then(|()| core.exports.tend(&*core.driver))?;
        Ok((Export { size: self.size, event: name, link }, core.driver.export_page(page)?))
    }
}

impl<P: Payload> Hold<P> {
    /// Maps the page of the file descriptor `page` as a block, once the exporter's work has finished.
    #[track_caller]
    pub fn import(&self, export: Export, page: i32) -> Result<Owned<P>> {
        if !(1..TOO_LARGE).contains(&export.size) {
            return Err(Error::sharing(&format_args!("no export has {} bytes", export.size)));
        }
        let owned = self.alloc_whole(export.size, Supply::Imported(page))?;
        wait_for_exporter(&*self.core.driver, &export).map(|()| owned)
    }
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
