//! The slow calls that take memory from the driver or map it. A job borrows nothing, so the pool need hold
//! no lock while one runs.

use super::offset::{Zone, address, is_on_host};
use crate::driver::{Driver, Memory};
use crate::error::Result;
use crate::placement::{Span, merged};
use crate::sync::{Arc, AtomicU64, Ordering};

/// Where the pages for new home addresses come from.
#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    /// New pages of the zone's size.
    Pool,
    /// One new page, which other processes can map.
    Exportable,
    /// The page of another process, given by this file descriptor.
    #[cfg_attr(not(all(feature = "ipc", unix)), allow(dead_code))]
    Imported(i32),
}

/// One page, and how far the job has come with it.
pub(super) struct Step {
    pub target: Span,
    /// It is `target` unless the page goes into a window.
    pub home: Span,
    pub handle: Option<u64>,
    pub is_mapped: bool,
}

pub(super) enum Work {
    Slab { zone: Zone, memory: Memory, len: u64, address: u64 },
    NewPages { source: Source, is_exportable: bool, span: Span },
    SecondMappings,
}

/// It comes from a [`Space`](super::Space), and must go back to [`finish`](super::Space::finish) there.
#[must_use]
pub struct Job {
    pub(super) driver: Arc<dyn Driver>,
    /// The devices that get access to the pages.
    pub(super) ordinals: Vec<usize>,
    pub(super) work: Work,
    pub(super) steps: Vec<Step>,
    /// The device memory that it has taken so far, and the sum of those of all running jobs.
    pub(super) taken: (u64, Arc<AtomicU64>),
}

impl Job {
    /// How many slabs or pages it works on.
    pub fn allocations(&self) -> u64 {
        self.steps.len().max(1) as u64
    }

    /// It stops at the first error, and undoes nothing.
    pub fn run(&mut self) -> Result<()> {
        let driver = &*self.driver;
        let mut took = |len: u64| {
            self.taken.0 += len;
            self.taken.1.fetch_add(len, Ordering::Relaxed);
        };
        if let Work::Slab { memory, len, address, .. } = &mut self.work {
            *address = driver.alloc(*memory, *len)?;
            took(*len);
            return Ok(());
        }
        for Step { target, home, handle, is_mapped } in &mut self.steps {
            let page = match (*handle, &self.work) {
                (Some(page), _) => page,
                (_, &Work::NewPages { source: Source::Imported(descriptor), .. }) => {
                    driver.import_page(descriptor)?
                }
                _ if is_on_host(home.start) => driver.create_host_page(target.len)?,
                (_, work) => {
                    let is_exportable = matches!(work, Work::NewPages { is_exportable: true, .. });
                    driver.create_page(target.len, is_exportable).inspect(|_| took(target.len))?
                }
            };
            *handle = Some(page);
            driver.map(address(target.start), target.len, page)?;
            *is_mapped = true;
        }
        let pages = Vec::from_iter(self.steps.iter().map(|step| (step.target, step.home)));
        grant_access(driver, &pages, &self.ordinals)
    }
}

/// Lets the devices `ordinals` use `pages`, each given by a place where it is mapped and by its home.
pub fn grant_access(driver: &dyn Driver, pages: &[(Span, Span)], ordinals: &[usize]) -> Result<()> {
    // The driver does not promise that one call can cover pages of both the device and the host.
    for on_host in [false, true] {
        let places = pages.iter().filter(|(_, home)| is_on_host(home.start) == on_host);
        for span in merged(places.map(|&(place, _)| place).collect()) {
            for &ordinal in ordinals {
                driver.set_access(address(span.start), span.len, ordinal)?;
            }
        }
    }
    Ok(())
}
