//! An *alias* is a range of addresses that maps pages a second time, so that one block can use free
//! pages that lie apart.
//!
//! The pages keep their own addresses, and the layers above keep their books by those alone. A block in
//! an alias counts as the spans behind it, so its memory is ordered like any other. The alias stays
//! mapped after the block's free, and serves again whenever the same pages are free.
//!
//! A page leaves all aliases before its own address is unmapped. So an alias never shows another page
//! than the books say, and it never keeps a page from going back to the driver.

use super::{Backed, DedicatedRange, Space, Unit, address};
use crate::error::Result;
use crate::placement::{Span, intersection};
use crate::sync::Arc;

pub(super) struct Alias {
    range: DedicatedRange,
    /// In the order of the alias's addresses.
    runs: Vec<Run>,
    /// Each block in the alias has a clone, until its work has finished.
    users: AliasUser,
    /// The value of `Space::alias_uses` when it last got a block.
    last_use: u64,
}

/// While one lives, its alias stays mapped.
#[derive(Clone, Default)]
pub struct AliasUser(Arc<()>);

/// Neighbouring pages in one alias.
#[derive(Clone, Copy)]
struct Run {
    /// Their own addresses.
    pages: Span,
    /// Where the alias has them.
    start: u64,
}

impl Run {
    /// Where the alias has `part` of the pages.
    fn in_alias(self, part: Span) -> Span {
        Span::new(self.start + (part.start - self.pages.start), part.len)
    }

    /// The bytes of the pages that the alias has in `span`.
    fn behind(self, span: Span) -> Option<Span> {
        let part = self.in_alias(self.pages).overlap(span)?;
        Some(Span::new(self.pages.start + (part.start - self.start), part.len))
    }
}

impl Alias {
    /// The lowest place for a block where all bytes behind it lie in the sorted spans `free`.
    fn place(&self, free: &[Span], len: u64, align: u64) -> Option<Span> {
        let mut hole = Span::default();
        for run in self.runs.iter().filter(|_| self.range.len >= len) {
            for part in intersection(&[run.pages], free).into_iter().map(|it| run.in_alias(it)) {
                let start = if hole.end() == part.start { hole.start } else { part.start };
                hole = Span::between(start, part.end());
                if let Some(place) = hole.fit(len, align) {
                    return Some(place);
                }
            }
        }
        None
    }
}

impl Space {
    /// The bytes of all aliases together.
    pub fn alias_bytes(&self) -> u64 {
        self.aliases.iter().flat_map(|alias| &alias.runs).map(|run| run.pages.len).sum()
    }

    pub fn has_aliases(&self) -> bool {
        !self.aliases.is_empty()
    }

    /// Makes an alias of `runs`, which consist of whole pages. After an error nothing has changed.
    pub fn add_alias(&mut self, runs: &[Span]) -> Result<()> {
        let range = self.dedicate(runs.iter().map(|run| run.len).sum(), false)?;
        let run_at = |end: &mut u64, &pages: &Span| {
            Some(Run { pages, start: std::mem::replace(end, *end + pages.len) })
        };
        let runs: Vec<Run> = runs.iter().scan(range.start, run_at).collect();
        let mut mapped = Vec::new();
        let result = runs.iter().try_for_each(|&run| self.map_run(run, &mut mapped));
        if let Err(error) = result.and_then(|()| self.grant_access(&[*range])) {
            self.retired.append(&mut mapped);
            // The first error is the one to report. What this sweep leaves, a later one takes.
            let _ = self.sweep();
            return Err(error);
        }
        self.ledger.aliased += mapped.len() as u64;
        self.vacated.extend(mapped.into_iter().map(|unit| (unit.span.start, unit)));
        self.aliases.push(Alias { range, runs, users: AliasUser::default(), last_use: 0 });
        Ok(())
    }

    fn map_run(&mut self, run: Run, mapped: &mut Vec<Unit>) -> Result<()> {
        let units = self.units.range(run.pages.start..run.pages.end());
        for Unit { span, backing } in Vec::from_iter(units.map(|(_, &unit)| unit)) {
            if let Backed::Page(page) = backing {
                self.map_page(run.in_alias(span), page)?;
                mapped.push(Unit { span: run.in_alias(span), backing });
            }
        }
        Ok(())
    }

    /// A place for a block in the oldest alias where all bytes behind it lie in the sorted spans `free`.
    pub fn use_alias(&mut self, free: &[Span], len: u64, align: u64) -> Option<(Span, AliasUser)> {
        self.alias_uses += 1;
        self.aliases.iter_mut().find_map(|alias| {
            let place = alias.place(free, len, align)?;
            alias.last_use = self.alias_uses;
            Some((place, alias.users.clone()))
        })
    }

    /// The spans by which the books know the bytes of `block`: itself, unless it lies in an alias. The
    /// block may be given by its offset or its address.
    pub fn behind(&self, block: Span) -> Vec<Span> {
        let Some((alias, at)) = self.alias_at(address(block.start)) else { return vec![block] };
        alias.runs.iter().filter_map(|run| run.behind(Span::new(at, block.len))).collect()
    }

    /// The alias that has the address `at`, and the offset of that.
    pub(super) fn alias_at(&self, at: u64) -> Option<(&Alias, u64)> {
        self.aliases.iter().find_map(|alias| {
            let distance = at.wrapping_sub(address(alias.range.start));
            (distance < alias.range.len).then(|| (alias, alias.range.start + distance))
        })
    }

    /// Retires the alias that has been unused for longest. Returns false if work may be using each one.
    pub fn retire_an_alias(&mut self) -> bool {
        let idle =
            self.aliases.iter().enumerate().filter(|(_, it)| Arc::strong_count(&it.users.0) == 1);
        let Some((at, _)) = idle.min_by_key(|(_, alias)| alias.last_use) else { return false };
        let range = self.aliases.remove(at).range;
        let units = self.vacated.range(range.start..range.end()).map(|(_, unit)| unit.span);
        Vec::from_iter(units).into_iter().for_each(|unit| self.retire(unit));
        true
    }

    /// Takes the page at `unit` out of one alias, and retires its address there. Returns false if no
    /// alias has it.
    pub(super) fn leave_alias(&mut self, unit: Span) -> bool {
        let found = self.aliases.iter().enumerate().find_map(|(alias, Alias { runs, .. })| {
            Some((alias, runs.iter().position(|run| run.pages.contains(unit))?))
        });
        let Some((alias, at)) = found else { return false };
        let runs = &mut self.aliases[alias].runs;
        let run = runs[at];
        let rest = |pages| Run { pages, start: run.in_alias(pages).start };
        runs.splice(at..=at, run.pages.without(unit).map(rest));
        if runs.is_empty() {
            self.aliases.remove(alias);
        }
        self.retire(run.in_alias(unit));
        true
    }

    /// Panics unless each alias shows the pages that are at their own addresses.
    #[cfg(feature = "model")]
    pub(super) fn validate_aliases(&self) {
        let own = self.units.values().chain(self.vacated.values()).chain(&self.retired);
        let own: std::collections::BTreeMap<_, _> = own.map(|it| (it.span.start, it)).collect();
        for run in self.aliases.iter().flat_map(|alias| &alias.runs) {
            let units = || own.range(run.pages.start..run.pages.end()).map(|(_, unit)| unit);
            assert_eq!(units().map(|unit| unit.span.len).sum::<u64>(), run.pages.len);
            assert!(units().all(|it| own[&run.in_alias(it.span).start].backing == it.backing));
        }
    }
}
