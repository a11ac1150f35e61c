//! How a program grows and shrinks blocks in place, and shares blocks with another process.

use std::ops::Range;
use std::os::unix::net::UnixStream;

use cuslab::Error;
use cuslab::model::model::event_name;
use cuslab::model::{EventName, Export};

use super::Program;
use super::blocks::{Form, Live};
use crate::check::rules::Request;
use crate::check::setup::PAGE;
use crate::check::subject::Block;
use crate::check::{Step, pick, scaled_size};

/// What the other process has of a shared block.
pub struct Foreign {
    descriptor: i32,
    /// The block's address, for as long as it is live here.
    address: Option<u64>,
    _link: UnixStream,
}

impl Program {
    pub(super) fn use_dedicated(&mut self, on: usize, [_, which, _, scale, detail, shape]: Step) {
        let size = scaled_size(4 + scale % 4 + (scale & 8), detail, self.setup.scale);
        let is_growable = |&at: &usize| matches!(self.blocks[at].form, Form::Growable { .. });
        let growable: Vec<usize> = (0..self.blocks.len()).filter(is_growable).collect();
        match (shape % 16, pick(which, growable.len()).map(|index| growable[index])) {
            (0..=5, Some(at)) => self.resize(at, self.blocks[at].size + size, on),
            (6..=8, Some(at)) => self.resize(at, self.blocks[at].size.saturating_sub(size), on),
            (9, Some(at)) => self.resize(at, size, on),
            (0..=11, _) => self.alloc_growable(on, size * u64::from(1 + which % 8)),
            (12, _) if self.setup.exportable => self.export(on, size),
            (13, _) => self.import(on, size),
            _ => self.end_foreign(which),
        }
    }

    /// Returns `None` for the refusal that a capturing stream must get.
    fn outside_capture<T>(&mut self, on: usize, result: Result<T, Error>) -> Option<T> {
        if self.streams[on].stream.is_capturing() && !self.has_failed() {
            assert!(matches!(result, Err(Error::Unsupported(_))));
            return None;
        }
        self.tolerate(result)
    }

    fn alloc_growable(&mut self, on: usize, most: u64) {
        let (lease, home) = self.lease(on);
        let alloc = || self.subject.alloc_growable(&lease, most);
        let result = self.oracle.never_waits("a growable block", alloc);
        let Some(block) = self.outside_capture(on, result) else { return };
        let empty =
            Request { size: 0, align: 1, on: home.id, stream: home.counted(), may_overflow: true };
        self.oracle.resized(block.address(), empty, &[], Vec::new());
        let form = Form::Growable { most, reached: 0, reads: Vec::new() };
        let written = self.sim.model().create_event();
        self.blocks.push(Live::dedicated(block, 0, home, written, form));
    }

    /// The stream `on` writes the new bytes.
    fn resize(&mut self, at: usize, size: u64, on: usize) {
        let block = &self.blocks[at];
        let (Form::Growable { most, .. }, Some(home)) = (&block.form, block.home) else { return };
        let is_refused = size > *most || self.is_capturing_for(home);
        if self.streams[on].stream.is_capturing() || size == block.size || !self.can_ask(home) {
            return;
        }
        let (address, before) = (block.address, block.size);
        let (ties, graphs) = self.ties(block, &self.streams[on].stream, false);
        let request =
            Request { size, align: 1, on: home.id, stream: home.counted(), may_overflow: true };
        let added = Request { size: size.saturating_sub(before), ..request };

        let (subject, owned) =
            (&self.subject, self.blocks[at].owned.as_mut().expect("it is typed"));
        let resize = || subject.resize(owned, size);
        if is_refused {
            let result = self.oracle.never_waits("a refusal", resize);
            return assert!(result.is_err(), "a block of at most {before} bytes has {size}");
        }
        let result = match size > before {
            true => self.oracle.request(subject, added, resize),
            false => self.oracle.freeing(&ties, resize),
        };
        if let Err(error @ Error::OutOfMemory(_)) = &result {
            assert!(!self.must_fit(added), "{error} with {:?}", self.setup);
        }
        if self.tolerate(result).is_some() {
            self.blocks[at].size = size;
            self.oracle.resized(address, request, &ties, graphs);
            self.summary.resizes += 1;
            if size < before {
                self.note_shrink(at);
            }
            if size > before {
                self.allocations += 1;
                self.write_added(at, before, on);
            }
        }
    }

    /// Bytes that the block has never had need no wait, even on a stream that is new to it.
    fn write_added(&mut self, at: usize, before: u64, on: usize) {
        let stream = self.streams[on].stream.clone();
        if !self.record_user(at, on) {
            return;
        }
        let Live { address, size, written, form: Form::Growable { reached, reads, .. }, .. } =
            &mut self.blocks[at]
        else {
            return;
        };
        let wait = |event: &usize| self.sim.model().stream_wait(stream.on(), *event).unwrap();
        if before < *reached {
            reads.iter().chain([&*written]).for_each(wait);
        }
        stream.write(*address + before, *size - before);
        wait(written);
        self.sim.model().record(*written, stream.on()).unwrap();
        *reached = (*reached).max(*size);
    }

    /// Allocates, writes and exports a block.
    fn export(&mut self, on: usize, size: u64) {
        let Some(at) = self.alloc_whole(on, size, None) else { return };
        let (address, owned) = (self.blocks[at].address, self.blocks[at].owned.as_ref());
        let export = || self.subject.export(owned.expect("it is typed"));
        // The null stream's record waits as any of its work does.
        let result = self.oracle.export(export);
        let Some((export, descriptor)) = self.tolerate(result) else { return };

        let mut model = self.sim.model();
        let event = model.open_event(export.event.0).unwrap();
        let is_early =
            model.query(event).unwrap() && !model.query(self.blocks[at].written).unwrap();
        assert!(!is_early, "the event of an export is complete before the block's write");
        model.destroy_event(event).unwrap();
        drop(model);
        self.add_foreign(Foreign { descriptor, address: Some(address), _link: export.link });
    }

    fn import(&mut self, on: usize, size: u64) {
        let exported = self.sim.model().memory.export_from_elsewhere(size.next_multiple_of(PAGE));
        let Ok(descriptor) = exported else { return };
        let (theirs, link) = UnixStream::pair().unwrap();
        let event = self.sim.model().create_event();
        let export = Export { size, event: EventName(event_name(event)), link };
        self.add_foreign(Foreign { descriptor, address: None, _link: theirs });
        if let Some(at) = self.alloc_whole(on, size, Some((export, descriptor))) {
            self.foreign.last_mut().expect("it was added").address = Some(self.blocks[at].address);
        }
        // The pool's view of the event stays open if the driver fails to destroy it.
        if !self.sim.model().failed.contains(&"cuEventDestroy") {
            self.sim.model().destroy_event(event).unwrap();
        }
    }

    /// Allocates or imports a block that has one page, and writes it.
    fn alloc_whole(
        &mut self,
        on: usize,
        size: u64,
        import: Option<(Export, i32)>,
    ) -> Option<usize> {
        let (stream, (lease, home)) = (self.streams[on].stream.clone(), self.lease(on));
        let (subject, request) = (
            &self.subject,
            Request { size, align: 1, on: home.id, stream: home.counted(), may_overflow: false },
        );
        let alloc = || -> Result<Block, Error> {
            match import {
                Some((export, descriptor)) => subject.import(&lease, export, descriptor),
                None => subject.alloc_exportable(&lease, size),
            }
        };
        let result = match stream.is_capturing() {
            true => self.oracle.never_waits("a refusal", alloc),
            false => self.oracle.request(subject, request, alloc),
        };
        let block = self.outside_capture(on, result)?;
        self.oracle.resized(block.address(), request, &[], Vec::new());
        let written = self.sim.model().create_event();
        stream.write(block.address(), size);
        self.sim.model().record(written, stream.on()).unwrap();
        let page = self.sim.model().memory.physical(block.address(), size.next_multiple_of(PAGE));
        self.shared_pages.push((block.address(), page[0].clone()));
        self.blocks.push(Live::dedicated(block, size, home, written, Form::Shared));
        self.allocations += 1;
        self.summary.shared_blocks += 1;
        Some(self.blocks.len() - 1)
    }

    /// The pages that the pool still has of shared blocks that have been freed.
    pub(super) fn freed_shared_bytes(&self) -> u64 {
        let memory = &self.sim.model().memory;
        let is_left = |(address, page): &&(u64, Range<u64>)| {
            memory.physical(*address, 1)[0].start == page.start
                && self.blocks.iter().all(|block| block.address != *address)
        };
        self.shared_pages.iter().filter(is_left).map(|(_, page)| page.end - page.start).sum()
    }

    fn add_foreign(&mut self, foreign: Foreign) {
        self.foreign.push(foreign);
        self.note_foreign_bytes();
    }

    /// The other process lets go of a block, or dies.
    pub(super) fn end_foreign(&mut self, which: u8) {
        if let Some(at) = pick(which, self.foreign.len()) {
            self.sim.model().memory.close(self.foreign.swap_remove(at).descriptor).unwrap();
            self.note_foreign_bytes();
        }
    }

    /// The pool is promised none of the memory that the other process holds.
    fn note_foreign_bytes(&mut self) {
        let model = self.sim.model();
        let pages = self.foreign.iter().filter_map(|it| model.memory.reach(it.descriptor));
        self.setup.foreign = pages.map(|page| page.end - page.start).sum();
        drop(model);
        self.oracle.steered(self.setup);
    }

    /// Checks that the other process can reach no byte of any block but the one that it was given.
    pub(super) fn check_foreign_reach(&mut self) {
        let model = self.sim.model();
        for Foreign { descriptor, address, .. } in &mut self.foreign {
            let is_given = |block: &Live, address: Option<u64>| {
                Some(block.address) == address && matches!(block.form, Form::Shared)
            };
            address.take_if(|address| !self.blocks.iter().any(|it| is_given(it, Some(*address))));
            let reach = model.memory.reach(*descriptor).expect("the descriptor is open");
            for block in self.blocks.iter().filter(|block| !is_given(block, *address)) {
                let parts = model.memory.physical(block.address, block.size);
                assert!(parts.iter().all(|it| it.end <= reach.start || reach.end <= it.start));
            }
        }
    }
}
