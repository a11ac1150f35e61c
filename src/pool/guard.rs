//! Guard bytes around a block, checked once the work before its free has finished.

use std::panic::Location;

use super::observer::Observer;
use super::{Core, Request};
use crate::driver::Driver;
use crate::error::{Error, Result};
use crate::placement::Span;
use crate::slab::address;
use crate::stream::{Gate, Parked};
use crate::sync::Arc;

const GUARD: u8 = 0xa5;
/// Reads as NaN in every floating-point type, and as -1 or the largest value in integers.
const POISON: u8 = 0xff;

/// A block with its guards. As a gate, it checks and poisons them before the memory is reused.
pub struct Guarded {
    driver: Arc<dyn Driver>,
    observer: Option<Arc<Observer>>,
    pub outer: Span,
    /// Exactly the requested bytes, so that the rear guard starts right behind them.
    inner: Span,
    site: &'static Location<'static>,
    label: Option<Arc<str>>,
}

impl Core {
    pub(super) fn place_guarded(
        &self,
        request: Request,
        len: u64,
        align: u64,
    ) -> Result<(Span, Guarded)> {
        // Check the earlier frees now, so that an overrun is reported near its cause.
        self.central.lock().settle(self, Some(request.lane), false)?;
        let outer = self.finished_span(request.size, align + len + self.align, align)?;
        let inner = Span::new(outer.start + align, request.size);
        let paint =
            |guard: Span| self.driver.write(address(guard.start), &vec![GUARD; guard.len as usize]);
        if let Err(error) = outer.without(inner).try_for_each(paint) {
            self.inbox.push(Parked { spans: vec![outer], ..Parked::default() });
            return Err(error);
        }
        let (driver, observer) = (self.driver.clone(), self.observer.clone());
        let guarded = Guarded {
            driver,
            observer,
            outer,
            inner,
            site: request.site,
            label: request.label.cloned(),
        };
        Ok((Span::new(inner.start, len), guarded))
    }
}

impl Guarded {
    fn inspect(&self, guard: Span) -> Result<Option<Error>> {
        let mut bytes = vec![0; guard.len as usize];
        self.driver.read(address(guard.start), &mut bytes)?;
        let offsets = (guard.start as i64 - self.inner.start as i64..).zip(bytes);
        let mut damaged = offsets.filter(|&(_, byte)| byte != GUARD).map(|(offset, _)| offset);
        Ok(damaged.next().map(|first| {
            let (count, size, site) = (damaged.count() + 1, self.inner.len, self.site);
            let (plural, side) = (if count == 1 { "" } else { "s" }, if first < 0 { "before" } else { "past the end of" });
            let label = self.label.as_ref().map_or_else(String::new, |label| format!(" ({label})"));
            Error::Overrun(format!(
                "overrun: {count} byte{plural} written {side} a block of {size} bytes, first at offset {first}; \
                 it was allocated at {site}{label}"
            ))
        }))
    }
}

impl Gate for Guarded {
    fn open(&mut self, _wait: bool) -> Result<bool> {
        let problems: Result<Vec<_>> =
            self.outer.without(self.inner).map(|guard| self.inspect(guard)).collect();
        let problems = problems?;
        self.driver.fill(address(self.outer.start), self.outer.len, POISON)?;
        if let Some(observer) = &self.observer {
            problems.into_iter().flatten().for_each(|problem| observer.report(problem));
        }
        Ok(true)
    }
}
