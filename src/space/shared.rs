//! Pages that several graphs use, each at addresses of its own. Like the old address of a page that
//! has moved, these are *vacated*: they stay mapped, and no block gets them.

use super::{Backed, Space, Unit};
use crate::error::Result;
use crate::placement::{Span, merged};

impl Space {
    /// Puts the pages at the vacated addresses `theirs` behind the first of `own`, whose present pages
    /// no work has touched. The rest of `own` keep their pages.
    ///
    /// Each address that is then mapped and vacated goes to `done`. After an error the others are retired.
    pub fn share(&mut self, own: &[Span], theirs: &[Span], done: &mut Vec<Span>) -> Result<()> {
        let (replaced, added) = own.split_at(own.len().min(theirs.len()));
        replaced.iter().for_each(|&span| self.retire(span));
        // From here on, only graphs may have these pages, which is how `unshare` counts them.
        added.iter().for_each(|&span| while self.leave_alias(span) {});
        let mapped = self.sweep().and_then(|()| {
            for (&span, source) in replaced.iter().zip(theirs) {
                if let Some(&Unit { backing: backing @ Backed::Page(page), .. }) =
                    self.vacated.get(&source.start)
                {
                    self.map_page(span, page)?;
                    self.vacated.insert(span.start, Unit { span, backing });
                    done.push(span);
                }
            }
            self.grant_access(&merged(replaced.to_vec()))
        });
        if mapped.is_err() {
            added.iter().chain(&std::mem::take(done)).for_each(|&span| self.retire(span));
            return mapped;
        }
        added.iter().for_each(|&span| self.vacate(span));
        done.extend(added);
        Ok(())
    }

    /// Takes back an address of a graph that is gone. If that is its page's last mapping, blocks may use
    /// it again, and this returns true. Otherwise it is retired.
    pub fn unshare(&mut self, span: Span) -> bool {
        let Some(unit) = self.vacated.remove(&span.start) else { return false };
        let is_last = matches!(unit.backing, Backed::Page(page) if self.pages.get(&page).is_some_and(|page| page.mappings == 1));
        if is_last {
            self.enlist(unit)
        } else {
            self.retired.push(unit)
        }
        is_last
    }
}
