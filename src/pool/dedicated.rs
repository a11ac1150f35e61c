//! Blocks that have a range of addresses to themselves: those that grow in place, and those that two
//! processes share.
//!
//! Such a block is detached, and its span is the whole range. Its pages are the first ones of that
//! range, as many as its size needs. Pages that it gives up go to the backlog as any freed memory does.

use std::panic::Location;

use super::arena::DETACHED;
use super::callback::retrying;
use super::core::{Core, Detached};
use super::hold::{Hold, Payload};
use super::observer::Origin;
use super::owned::Owned;
use super::search::{Supply, Target, search_for_target};
use super::stock::Freed;
use crate::driver::{Memory, Transfer};
use crate::error::{Error, Result};
use crate::order::capture_lock::Pass;
use crate::order::{Effort, Parked, Reach, Ticket, Timing, Users, Waits};
use crate::placement::{Block, Span, align_up};
use crate::size::Bytes;
use crate::space::{DedicatedRange, TOO_LARGE, address};
use crate::sync::Ordering;

#[derive(Clone)]
pub struct Dedicated {
    range: DedicatedRange,
    /// The most bytes that the block may have.
    most: u64,
    page: u64,
    supply: Supply,
}

impl Dedicated {
    /// The pages that a block of `large` bytes has, and one of `small` bytes lacks.
    fn pages_between(&self, small: u64, large: u64) -> Span {
        let end = |size| self.range.start + align_up(size, self.page);
        Span::between(end(small), end(large))
    }

    /// What the block gives up when it goes from `size` to `kept` bytes, if that is a page or more.
    pub(super) fn given_up(&self, size: u64, kept: u64) -> Option<Freed> {
        let (pages, is_reusable) = (self.pages_between(kept, size), self.supply == Supply::Pool);
        (pages.len > 0).then(|| Freed::Dedicated { pages, is_reusable, _range: self.range.clone() })
    }

    fn can_resize(&self) -> bool {
        self.supply == Supply::Pool
    }
}

impl Core {
    #[inline(always)]
    pub(super) fn has_pages_to_return(&self) -> bool {
        self.returning.load(Ordering::Relaxed)
    }

    /// No request needs the page of a shared block, so none would look for it. Instead its free polls it,
    /// and so does each allocation of a buffer until the page has gone back to the driver.
    pub(super) fn return_shared_pages(&self) -> Result<()> {
        if !self.has_pages_to_return() || !self.returning.swap(false, Ordering::Acquire) {
            return Ok(());
        }
        let stock = &mut *self.stock();
        let polled = stock.poll_backlog(usize::MAX, Effort::Exact, Reach::EVENTS);
        // A graph or a stream that cannot be fenced may keep it for a long time.
        let ends_soon = |waits: &Waits| {
            !waits.has_graph() && waits.tickets.iter().all(|it| it.rank(Timing::Late).is_some())
        };
        if stock.backlog.iter().any(|it| it.item.goes_to_driver() && ends_soon(&it.waits)) {
            self.returning.store(true, Ordering::Relaxed);
        }
        polled
    }

    fn dedicated(&self, block: Block) -> Option<Dedicated> {
        match (block.node == DETACHED).then(|| self.detached.lock())?.get(&block.span.start)? {
            Detached::Dedicated(dedicated) => Some(dedicated.clone()),
            _ => None,
        }
    }
}

impl<P: Payload> Hold<P> {
    /// A block of no bytes that can grow to `most`.
    pub fn alloc_growable(&self, most: u64) -> Result<Owned<P>> {
        self.alloc_dedicated(most, Supply::Pool)
    }

    /// A block of zeros whose page other processes can map. The rest of that page is zeros too.
    #[track_caller]
    pub fn alloc_exportable(&self, size: u64) -> Result<Owned<P>> {
        if !self.core.settings.exportable {
            return Err(Error::InvalidArgument(
                "the pool's memory cannot be exported: build it with the setting `exportable`"
                    .into(),
            ));
        }
        let owned = self.alloc_whole(size, Supply::Exportable)?;
        if let Some(dedicated) = self.core.dedicated(owned.block) {
            let page = dedicated.pages_between(0, size);
            self.core.driver.transfer_one(Transfer::Fill(address(page.start), page.len, 0))?;
        }
        Ok(owned)
    }

    /// A block that keeps its size, and has one page.
    #[track_caller]
    pub(super) fn alloc_whole(&self, size: u64, supply: Supply) -> Result<Owned<P>> {
        let mut owned = self.alloc_dedicated(size, supply)?;
        if let Some(dedicated) = self.core.dedicated(owned.block) {
            owned.grow(&dedicated, size)?;
        }
        Ok(owned)
    }

    fn alloc_dedicated(&self, most: u64, supply: Supply) -> Result<Owned<P>> {
        self.check()?;
        let _pass = Pass::new(self.name.handle);
        self.check_outside_capture()?;
        let core = &*self.core;
        let page = core.driver.properties().granularity.filter(|_| core.memory == Memory::Device);
        let page = page.ok_or_else(|| Error::Unsupported("the device cannot map pages".into()))?;
        if most >= TOO_LARGE {
            return Err(Error::InvalidArgument(format!("no buffer can have {}", Bytes(most))));
        } else if most == 0 {
            return self.alloc(0, 1);
        } else if !self.is_here() {
            return self.renew(self.label_name()).alloc_dedicated(most, supply);
        }
        let mut stock = core.stock();
        stock.check_awake()?;
        // A range whose last block has finished still has its pages, and so costs no driver call.
        stock.poll_backlog(core.tuning().polls_per_page, Effort::Exact, Reach::EVENTS)?;
        let range = stock.space.dedicate(align_up(most, page), supply == Supply::Pool)?;
        drop(stock);
        let block = Block { span: *range, node: DETACHED };
        core.arenas.set_owner(block.span, &self.arena.arena);
        let dedicated = Dedicated { range, most, page, supply };
        core.detached.lock().insert(block.span.start, Detached::Dedicated(dedicated));
        Ok(Owned::empty_at(self, block))
    }

    /// A graph would not repeat what these calls do, and a capturing stream cannot be fenced.
    pub fn check_outside_capture(&self) -> Result<()> {
        self.check()?;
        if self.is_capturing()? {
            return Err(Error::Unsupported(
                "a buffer cannot be made growable, resized or shared while its stream is capturing"
                    .into(),
            ));
        }
        Ok(())
    }
}

impl<P: Payload> Owned<P> {
    /// The most bytes that it can have, if it can be resized.
    pub fn most(&self) -> Option<u64> {
        self.hold().core.dedicated(self.block).filter(Dedicated::can_resize).map(|it| it.most)
    }

    /// Whether [`Self::resize`] would give up a page. It fails if that would refuse `size`.
    pub fn would_give_up_pages(&self, size: u64) -> Result<bool> {
        let dedicated = self.resizable_to(size)?;
        Ok(size < self.size && dedicated.given_up(self.size, size).is_some())
    }

    fn resizable_to(&self, size: u64) -> Result<Dedicated> {
        self.hold().check_outside_capture()?;
        let dedicated = self.hold().core.dedicated(self.block).filter(Dedicated::can_resize);
        let refusal = match dedicated {
            Some(dedicated) if size <= dedicated.most => return Ok(dedicated),
            Some(Dedicated { most, .. }) => {
                format!("{size} bytes pass the buffer's maximum of {most}")
            }
            None => "only a buffer from `growable` can change its length".into(),
        };
        Err(Error::InvalidArgument(refusal))
    }

    /// Changes the size in place. The pages that it gives up are freed behind its stream and `users`.
    /// After an error nothing has changed.
    #[track_caller]
    pub fn resize(&mut self, size: u64, users: &mut Users) -> Result<()> {
        let dedicated = self.resizable_to(size)?;
        if size > self.size {
            return self.grow(&dedicated, size);
        }
        if let Some(item) = dedicated.given_up(self.size, size) {
            self.add_stream_of_this_thread(users)?;
            let mut waits = Waits::from(Ticket::now(self.hold().stream()));
            waits.fence(None)?;
            users.fence_into(&mut waits, None)?;
            self.set_size(size);
            self.hold().core.inbox.push(Parked { item, waits });
        } else {
            self.set_size(size);
        }
        Ok(())
    }

    #[track_caller]
    fn grow(&mut self, dedicated: &Dedicated, size: u64) -> Result<()> {
        let (hold, added) = (self.hold(), size - self.size);
        let target =
            Target { span: dedicated.pages_between(self.size, size), supply: dedicated.supply };
        let origin = Origin { site: Location::caller(), label: hold.label_name() };
        let attempt = || match target.span.len {
            0 => hold.core.stock().check_awake(),
            _ => search_for_target(&hold.core, added, target),
        };
        let note = |error: &Error| hold.core.note_failure(error, added, hold.name, &origin);
        retrying!(hold.core, attempt().inspect_err(note))?;
        self.set_size(size);
        Ok(())
    }

    /// To the counts and the recording, this is a free and an allocation at the same address.
    #[track_caller]
    fn set_size(&mut self, size: u64) {
        let before = std::mem::replace(&mut self.size, size);
        let (hold, address) = (self.hold(), self.address());
        if let Some(label) = &hold.label {
            label.freed(self.block);
            label.allocated(self.block, size);
        }
        hold.arena.lock().tally.resized(before, size);
        if let Some(observer) = &hold.core.observer {
            let origin = Origin { site: Location::caller(), label: hold.label_name() };
            observer.freed(address, before, hold.name);
            observer.allocated(address, size, hold.name, origin);
        }
    }
}
