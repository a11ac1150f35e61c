//! How a program puts its pool to sleep and wakes it.

use cuslab::Error;
use cuslab::model::SimStream;

use super::Program;
use super::blocks::{Form, LABEL, Live};
use crate::check::pick;
use crate::check::setup::PAGE;

/// The host really copies what is saved, so a program sleeps only while it has no more live.
const MOST_SAVED: u64 = 40 << 20;

/// The bytes by which a block's contents are told: its first and its last.
fn marked(block: &Live) -> impl Iterator<Item = (u64, u8)> {
    let ends = (block.size > 0).then(|| [block.address, block.address + block.size - 1]);
    ends.into_iter().flatten().map(|address| (address, (address % 199) as u8 + 1))
}

impl Program {
    /// Sleeps, frees some blocks, and wakes.
    pub(super) fn sleep(&mut self, on: usize, which: u8, shape: u8) {
        let is_repeated = self.sim.model().fault.is_some();
        let live: u64 = self.blocks.iter().map(|block| block.size).sum();
        if self.capture.is_some() || live > MOST_SAVED / if is_repeated { 4 } else { 1 } {
            return;
        }
        for (address, mark) in self.blocks.iter().flat_map(marked) {
            self.sim.model().memory.write(address, &[mark]);
        }
        let discard = if shape & 1 == 0 { &[][..] } else { &[LABEL] };
        self.summary.has_slept = true;
        let result = self.oracle.may_wait(|| self.subject.sleep(discard));
        let is_done = self.tolerate(result).is_some();
        if !self.subject.stats().is_asleep {
            return assert!(!is_done);
        }
        self.oracle.fell_asleep();
        let is_shared = |block: &&Live| matches!(block.form, Form::Shared);
        let shared = self.blocks.iter().filter(is_shared).map(|it| it.size.next_multiple_of(PAGE));
        if !self.has_failed() && !self.is_stranded() {
            assert_eq!(self.sim.model().memory.held, shared.sum::<u64>(), "{:?}", self.setup);
        }

        let stream = self.streams[on].stream.clone();
        self.while_asleep(&stream, which, shape);
        self.wake(shape & 16 != 0);
        if !self.is_left_asleep {
            self.check_marks(!discard.is_empty());
        }
    }

    fn while_asleep(&mut self, stream: &SimStream, which: u8, shape: u8) {
        if shape & 2 != 0 {
            self.work_long(stream, which);
        }
        for _ in 0..shape >> 2 & 3 {
            if let Some(at) = pick(which, self.blocks.len()) {
                self.free(at, stream, shape & 32 != 0);
            }
        }
        let alloc = || self.subject.alloc_raw(stream, 1 << (which % 24), 1);
        let refusal = self.oracle.never_waits("a request to a sleeping pool", alloc);
        if !matches!(refusal, Err(Error::Asleep)) {
            assert!(self.tolerate(refusal).is_none(), "a sleeping pool has served a request");
        }
        self.check_statistics();
    }

    /// With `is_crowded`, another process first has all of the device's memory.
    fn wake(&mut self, is_crowded: bool) {
        let free = |memory: &cuslab::model::model::Memory| memory.capacity - memory.used;
        let free = free(&self.sim.model().memory) / PAGE * PAGE;
        let crowd = is_crowded.then(|| self.sim.model().memory.export_from_elsewhere(free).ok());
        let mut crowd = crowd.flatten();
        // The first try may meet the crowd, and another a fault.
        for _ in 0..3 {
            let result = self.oracle.may_wait(|| self.subject.wake());
            let is_full = matches!(result, Err(Error::OutOfMemory(_)));
            assert!(!is_full || crowd.is_some() || self.has_failed(), "{:?}", self.setup);
            self.summary.failed_wakes += u64::from(is_full);
            let is_awake = self.tolerate(result).is_some();
            assert_eq!(self.subject.stats().is_asleep, !is_awake);
            crowd.take().inspect(|&it| self.sim.model().memory.close(it).unwrap());
            if is_awake {
                self.summary.sleeps += 1;
                return self.oracle.woke();
            }
        }
        self.is_left_asleep = true;
    }

    fn check_marks(&self, has_discarded: bool) {
        for block in &self.blocks {
            let is_zeroed = has_discarded
                && self.setup.is_steered
                && block.is_from_lease()
                && !matches!(block.form, Form::Shared);
            for (address, mark) in marked(block) {
                let mut byte = [0];
                self.sim.model().memory.read(address, &mut byte);
                assert_eq!(byte, [if is_zeroed { 0 } else { mark }], "{:?}", self.setup);
            }
        }
    }
}
