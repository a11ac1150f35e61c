//! Guard bytes around a block, checked once the work before its free has finished.

use super::observer::Observer;
use super::origin::Origin;
use crate::driver::{Driver, Transfer};
use crate::error::{Error, Result};
use crate::placement::Span;
use crate::space::address;

const GUARD: u8 = 0xa5;
/// Reads as NaN in every floating-point type, and as -1 or the largest value in integers.
const POISON: u8 = 0xff;

/// A block with its guards.
pub struct Guarded {
    pub outer: Span,
    /// Exactly the requested bytes, so that the rear guard starts right behind them.
    pub inner: Span,
    pub origin: Origin,
}

impl Guarded {
    /// Writes the guards. No work may be using the memory.
    pub fn paint(&self, driver: &dyn Driver) -> Result<()> {
        let paint = |guard: Span| {
            driver.transfer_one(Transfer::Write(
                address(guard.start),
                &vec![GUARD; guard.len as usize],
            ))
        };
        self.outer.without(self.inner).try_for_each(paint)
    }

    /// Checks the guards and poisons the memory. No work may be using it.
    pub fn check(&self, driver: &dyn Driver, observer: Option<&Observer>) -> Result<()> {
        let guards = self.outer.without(self.inner);
        let problems: Result<Vec<_>> = guards.map(|guard| self.inspect(driver, guard)).collect();
        let problems = problems?;
        driver.transfer_one(Transfer::Fill(address(self.outer.start), self.outer.len, POISON))?;
        if let Some(observer) = observer {
            problems.into_iter().flatten().for_each(|problem| observer.report(problem));
        }
        Ok(())
    }

    fn inspect(&self, driver: &dyn Driver, guard: Span) -> Result<Option<Error>> {
        let mut bytes = vec![0; guard.len as usize];
        driver.transfer_one(Transfer::Read(address(guard.start), &mut bytes))?;
        let offsets = (guard.start as i64 - self.inner.start as i64..).zip(bytes);
        let mut damaged = offsets.filter(|&(_, byte)| byte != GUARD).map(|(offset, _)| offset);
        Ok(damaged.next().map(|first| {
            let (count, size, site) = (damaged.count() + 1, self.inner.len, self.origin.site);
            let (plural, side) = (if count == 1 { "" } else { "s" }, if first < 0 { "before" } else { "past the end of" });
            let label = self.origin.label.as_ref().map_or_else(String::new, |label| format!(" ({label})"));
            Error::Overrun(format!(
                "overrun: {count} byte{plural} written {side} a block of {size} bytes, first at offset {first}; \
                 it was allocated at {site}{label}"
            ))
        }))
    }
}
