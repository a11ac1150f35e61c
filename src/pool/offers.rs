//! The events that other processes may still wait for, and the links to those processes.

use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use crate::driver::Driver;
use crate::error::Result;
use crate::sync::Mutex;

pub enum Link {
    Silent,
    EventIsComplete,
    Closed,
}

pub fn state_of(link: &UnixStream) -> Link {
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
pub struct Offers(Mutex<Vec<Offered>>);

impl Offers {
    /// An importer is never told of an event that could not be recorded.
    pub fn add(&self, event: usize, link: UnixStream, is_recorded: bool) {
        self.0.lock().push(Offered { event, link, is_told: !is_recorded });
    }

    /// Tells the importers whose events are complete, and forgets those that have gone.
    pub fn tend(&self, driver: &dyn Driver) -> Result<()> {
        let mut result = Ok(());
        self.0.lock().retain_mut(|offered| {
            offered.tend(driver).map_err(|error| result = Err(error)).unwrap_or(true)
        });
        result
    }
}
