//! The oracle for rules 2 and 3. Every call of the pool goes through it.
//!
//! Rule 1, no wrong byte, is the model's own to check. Rule 2 is that no wait is needless. Rule 3,
//! no lost memory, has two parts. 3a: a request that fits beside the live and the unfinished pages
//! neither fails nor waits. In a pool of fixed slabs, it must fit beside those slabs or in a hole of one.
//! 3b: the finished bytes that the pool cannot prove finished stay within
//! the budget.
//!
//! With an overflow, a block gets host pages only for what does not fit on the device once all frees have
//! finished, and a request that fits in both together does not fail.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;

use cuslab::Error;
use cuslab::model::model::{Phase, Wait, WaitKind, Watch};
use cuslab::model::{Handle, Sim};

use super::ledger::{Ledger, Tie};
use super::setup::{PAGE, Setup};
use super::subject::Subject;

/// The budget is the room divided by this.
const BUDGETS_IN_ROOM: u64 = 64;

/// A request must be served at once while it fits in this share of the room.
const USABLE_PERCENT: u64 = 97;

/// Which rules are checked besides rule 1.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    no_needless_wait: bool,
    served_at_once: bool,
    within_budget: bool,
}

impl Rules {
    pub const ALL: Self =
        Self { no_needless_wait: true, served_at_once: true, within_budget: true };
    pub const FIRST: Self =
        Self { no_needless_wait: false, served_at_once: false, within_budget: false };
}

/// Reads a list such as `2,3b`.
impl FromStr for Rules {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.split(',').try_fold(Self::FIRST, |rules, name| match name {
            "1" => Ok(rules),
            "2" => Ok(Self { no_needless_wait: true, ..rules }),
            "3a" => Ok(Self { served_at_once: true, ..rules }),
            "3b" => Ok(Self { within_budget: true, ..rules }),
            _ => Err(format!("{name:?} is not one of the rules 1, 2, 3a and 3b")),
        })
    }
}

/// How often a run has come to where the rules matter.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reached {
    /// Requests that rule 3a promised to serve at once.
    pub promised: u64,
    /// Those of them that needed more than 80% of the room.
    pub near_the_edge: u64,
    /// Those that only a hole in a slab could serve.
    pub in_full_slabs: u64,
    /// Blocks that lie on a large page.
    pub on_large_pages: u64,
    /// Blocks that lie on host pages, and those of them that have device pages too.
    pub overflowed: u64,
    pub split: u64,
    /// Waits inside allocations.
    pub device_waits: u64,
    pub host_waits: u64,
    /// Steps after which some finished bytes could not be proved finished.
    pub unproven: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub size: u64,
    pub align: u64,
    /// The stream that the call names.
    pub on: u64,
    /// The stream that the pool counts the block on, if it can identify one.
    pub stream: Option<u64>,
    pub may_overflow: bool,
}

impl Request {
    fn pages(&self) -> u64 {
        self.size.next_multiple_of(PAGE) + if self.align > PAGE { self.align } else { 0 }
    }
}

/// Live bytes and their peaks. Streams share no counter, so the pool may miss the peak of their sum.
#[derive(Default)]
struct Tally {
    requests: BTreeMap<u64, Request>,
    live: u64,
    by_stream: BTreeMap<u64, u64>,
    /// The pool knows that the peak is at least this, the largest peak of one stream.
    least_peak: u64,
    /// The true peak, with the requests that failed.
    peak: u64,
}

impl Tally {
    fn add(&mut self, address: u64, request: Request) {
        self.requests.insert(address, request);
        self.live += request.size;
        if let Some(live) = request.stream.map(|stream| self.by_stream.entry(stream).or_default()) {
            *live += request.size;
            self.least_peak = self.least_peak.max(*live);
        }
    }

    fn remove(&mut self, address: u64) {
        let request = self.requests.remove(&address).expect("the block is live");
        self.live -= request.size;
        if let Some(live) = request.stream.and_then(|stream| self.by_stream.get_mut(&stream)) {
            *live -= request.size;
        }
    }
}

fn is_on_a_free(wait: &Wait) -> bool {
    matches!(wait.kind, WaitKind::Stream(Phase::Free) | WaitKind::Host(Phase::Free))
}

pub struct Oracle {
    pub reached: Reached,
    rules: Rules,
    setup: Setup,
    sim: Arc<Sim>,
    ledger: Ledger,
    tally: Tally,
    /// The largest room before the program last steered the pool. Large pages and unfenced frees
    /// from then may remain, so the share that rule 3 does not promise is a share of this.
    earlier_room: u64,
}

impl Oracle {
    /// The model has had no call yet.
    pub fn new(sim: &Arc<Sim>, setup: Setup, rules: Rules) -> Self {
        sim.model().watch = Some(Watch::default());
        let (reached, ledger, tally) = Default::default();
        Self { reached, rules, setup, sim: sim.clone(), ledger, tally, earlier_room: 0 }
    }

    fn watch<T>(&self, with: impl FnOnce(&mut Watch) -> T) -> T {
        with(self.sim.model().watch.as_mut().expect("the model is watched"))
    }

    /// Runs a call of the pool, and returns its waits too.
    fn observe<T>(&mut self, phase: Phase, call: impl FnOnce() -> T) -> (T, Vec<Wait>) {
        self.watch(|watch| {
            watch.phase = phase;
            watch.waits.clear();
            watch.touched.clear();
        });
        let result = call();
        let (waits, fences) = self.watch(|watch| {
            watch.phase = Phase::Program;
            (std::mem::take(&mut watch.waits), std::mem::take(&mut watch.fences))
        });
        fences.iter().for_each(|fence| self.ledger.fenced(fence));
        (result, waits)
    }

    #[track_caller]
    fn require_rule_2(&self, holds: bool, problem: std::fmt::Arguments) {
        assert!(holds || !self.rules.no_needless_wait, "rule 2: {problem}, with {:?}", self.setup);
    }

    /// Any other stream that the last call has touched may have been capturing on another thread.
    #[track_caller]
    fn require_touched_only(&self, named: impl Fn(u64) -> bool, what: &str) {
        let others = self.watch(|it| Vec::from_iter(it.touched.drain(..).filter(|&id| !named(id))));
        assert!(others.is_empty(), "{what} touched the streams {others:?}, with {:?}", self.setup);
    }

    /// Notes that the pool leases a created stream while it captures, and so cannot ask for its id.
    pub fn blur(&mut self, stream: u64) {
        self.ledger.blurred.push(stream);
    }

    /// Notes that the program will queue no more work on `stream`.
    pub fn abandon(&self, stream: u64) {
        self.watch(|watch| watch.abandoned.push(stream));
    }

    /// A call in which the program itself asks for a wait.
    pub fn may_wait<T>(&mut self, call: impl FnOnce() -> T) -> T {
        self.observe(Phase::Pool, call).0
    }

    /// The same for an export. Its event belongs to the other process, and is no fence of the pool's.
    pub fn export<T>(&mut self, call: impl FnOnce() -> T) -> T {
        let sim = self.sim.clone();
        self.may_wait(|| {
            let result = call();
            sim.model().watch.iter_mut().for_each(|watch| watch.fences.clear());
            result
        })
    }

    /// A call that may make nobody wait.
    pub fn never_waits<T>(&mut self, what: &str, call: impl FnOnce() -> T) -> T {
        let (result, waits) = self.observe(Phase::Pool, call);
        self.require_rule_2(waits.is_empty(), format_args!("{what} made the waits {waits:?}"));
        result
    }

    /// Synchronising the context is wrong even when it is idle, since that destroys captures.
    pub fn trim<T>(&mut self, call: impl FnOnce() -> T) -> T {
        let count = |sim: &Sim| sim.model().calls.get("cuCtxSynchronize").copied();
        let (before, result) = (count(&self.sim), self.never_waits("trimming", call));
        let is_same = count(&self.sim) == before;
        self.require_rule_2(is_same, format_args!("trimming synchronised the context"));
        result
    }

    /// The end of the capture of `graph`, which may put other pages under its scratch.
    pub fn share<T>(&mut self, graph: u64, call: impl FnOnce() -> T) -> T {
        let result = self.never_waits("the end of a capture", call);
        self.ledger.remapped(&self.sim.model().memory, graph);
        result
    }

    /// Lowering the limit from `held` to `limit` may wait as a request does.
    pub fn shrink<T>(
        &mut self,
        subject: &Subject,
        (held, limit): (u64, u64),
        call: impl FnOnce() -> T,
    ) -> T {
        self.ledger.update(&self.sim.model());
        let is_short = self.ledger.live_or_excepted(PAGE) + self.budget() + self.lost() > limit
            || !self.setup.is_plainly_mapped();
        let last_resorts = subject.last_resorts();
        let (result, waits) = self.observe(Phase::Pool, call);
        let holds = match subject.last_resorts() > last_resorts {
            _ if held <= limit => waits.is_empty(),
            true => is_short,
            false => waits.iter().all(is_on_a_free),
        };
        self.require_rule_2(holds, format_args!("a limit of {limit} made the waits {waits:?}"));
        result
    }

    /// Notes a new limit or reserve.
    pub fn steered(&mut self, setup: Setup) {
        self.earlier_room = self.earlier_room.max(self.setup.room(self.tally.peak));
        self.setup = setup;
    }

    pub fn reset_peaks(&mut self) {
        self.steered(self.setup);
        (self.tally.peak, self.tally.least_peak) = (self.tally.live, self.tally.live);
    }

    pub fn read_statistics<T>(&mut self, call: impl FnOnce() -> T) -> T {
        let before = self.sim.model().call_count();
        let result = self.observe(Phase::Pool, call).0;
        let calls = self.sim.model().call_count() - before;
        self.require_rule_2(calls == 0, format_args!("statistics made {calls} driver calls"));
        result
    }

    /// `graphs` own the block.
    pub fn free<T>(
        &mut self,
        address: u64,
        ties: &[Tie],
        graphs: Vec<u64>,
        call: impl FnOnce() -> T,
    ) -> T {
        self.tally.remove(address);
        self.ledger.freed(&self.sim.model(), address, ties, graphs);
        self.freeing(ties, call)
    }

    /// A call that gives memory up behind `ties`.
    pub fn freeing<T>(&mut self, ties: &[Tie], call: impl FnOnce() -> T) -> T {
        let (result, mut waits) = self.observe(Phase::Free, call);
        self.require_touched_only(|id| ties.iter().any(|tie| tie.stream == id), "a free");
        let on_null = ties.iter().any(|tie| tie.handle == Handle::NULL);
        waits.retain(|wait| !(on_null && wait.kind == WaitKind::NullRecord));
        self.require_rule_2(waits.is_empty(), format_args!("a free made the waits {waits:?}"));
        result
    }

    /// `call` returns the block's address, and whatever else the program needs.
    pub fn alloc<T>(
        &mut self,
        subject: &Subject,
        request: Request,
        call: impl FnOnce() -> Result<(u64, T), Error>,
    ) -> Result<(u64, T), Error> {
        let promises = self.reached.promised;
        self.ledger.update(&self.sim.model());
        let in_use = self.ledger.live_or_excepted(PAGE) + self.lost();
        // A capture also uses the rest of a host page that it has.
        let may_reuse = request.stream.is_none() && self.sim.model().memory.on_host > 0;
        let on_device =
            if may_reuse { 0 } else { self.setup.room_before_overflow().saturating_sub(in_use) };
        let host_pages = self.free_on_host();
        self.request(subject, request, call).inspect(|&(address, _)| {
            self.check_overflow(address, request, on_device, host_pages);
            // A capture reuses its own scratch, whatever pages that has.
            let is_scratch =
                self.ledger.is_scratch(&self.sim.model().memory, address, request.size);
            let padding = self.setup.padding(request.align);
            self.ledger.allocated(&self.sim.model().memory, address, request.size, padding);
            self.tally.add(address, request);
            // Rule 3 counts whole pages, so it holds only if those are small for the room and the block.
            let (page, len) =
                (self.ledger.large_page_under(address), request.size + padding.0 + padding.1);
            let room = self.setup.room(self.tally.peak).max(self.earlier_room);
            let had_no_choice = self.reached.promised == promises || is_scratch;
            assert!(
                !self.rules.served_at_once
                    || (page * self.setup.large_pages_in_room() <= room
                        && (page < 2 * len.next_multiple_of(256) || had_no_choice)),
                "rule 3: {request:?} lies on a page of {page} bytes, with {:?}",
                self.setup
            );
            self.reached.on_large_pages += u64::from(page > 0);
        })
    }

    /// The bytes of the whole host pages that a request could get, if it waited.
    fn free_on_host(&self) -> u64 {
        self.setup.overflow.saturating_sub(self.ledger.kept_on_host(PAGE))
    }

    /// The device had whole pages of `on_device` bytes for the new block, and the host of `host_pages`.
    fn check_overflow(&mut self, address: u64, request: Request, on_device: u64, host_pages: u64) {
        let on_host = self.sim.model().memory.bytes_on_host(address, request.size);
        let lacking = request.pages().saturating_sub(on_device);
        // Only a block in a window can be split, and a window needs whole pages on both sides.
        let is_whole = self.setup.guards || request.align > PAGE || host_pages < lacking;
        let most = if is_whole && lacking + u64::from(self.setup.guards) > 0 {
            request.size
        } else {
            lacking
        };
        assert!(
            on_host <= most || !self.rules.served_at_once,
            "overflow: {request:?} has {on_host} bytes on the host, but the device had {on_device}, with {:?}",
            self.setup
        );
        self.reached.overflowed += u64::from(on_host > 0);
        self.reached.split += u64::from((1..request.size).contains(&on_host));
    }

    /// Notes a dedicated block's first or new size. `graphs` own the pages that it has given up.
    pub fn resized(&mut self, address: u64, whole: Request, ties: &[Tie], graphs: Vec<u64>) {
        if self.tally.requests.contains_key(&address) {
            self.tally.remove(address);
        }
        self.tally.add(address, whole);
        self.ledger.resized(&self.sim.model(), address, whole.pages(), ties, graphs);
    }

    pub fn fell_asleep(&mut self) {
        self.ledger.fell_asleep();
    }

    pub fn woke(&mut self) {
        self.ledger.woke(&self.sim.model().memory);
    }

    /// A call that asks for memory.
    pub fn request<T>(
        &mut self,
        subject: &Subject,
        request: Request,
        call: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        // A wait lets work finish, so the premises are taken before the call.
        self.ledger.update(&self.sim.model());
        let live = self.tally.live + request.size;
        self.tally.peak = self.tally.peak.max(live);
        let room = self.setup.room(self.tally.least_peak.max(live));
        let (front, back) = self.setup.padding(request.align);
        let padded = Request { size: front + request.size + back, ..request };
        let (busy, longest_hole) = match self.setup.mapped {
            true => (self.ledger.busy(PAGE), 0),
            false => self.ledger.slabs(&self.sim.model(), PAGE),
        };
        // The driver promises a slab little alignment, so a new one has room for the block to move up.
        let new_slab = if self.setup.mapped { 0 } else { padded.size + request.align };
        let needed = busy + padded.pages().max(new_slab);
        let has_hole = longest_hole >= padded.size.next_multiple_of(256) + request.align.max(4096);
        let unpromised = room.max(self.earlier_room) * (100 - USABLE_PERCENT);
        let promised =
            !self.setup.pass_through && (has_hole || needed * 100 + unpromised <= room * 100);
        let after_waits = self.ledger.live_or_excepted(PAGE) + request.pages();

        let on_host = self.free_on_host();
        let fits_with_overflow = on_host > 0
            && request.may_overflow
            && self.setup.is_plainly_mapped()
            && request.align <= PAGE
            && after_waits + self.lost() <= self.setup.hard_room() + on_host;

        let last_resorts = subject.last_resorts();
        let (result, waits) = self.observe(Phase::Pool, call);
        let is_last_resort = subject.last_resorts() > last_resorts;

        assert!(
            result.is_ok() || !(self.rules.served_at_once && fits_with_overflow),
            "overflow: {request:?} fits with {on_host} bytes of the host, but failed, with {:?}\n{:#}",
            self.setup,
            subject.snapshot()
        );

        assert!(
            !(self.rules.served_at_once && promised) || (result.is_ok() && waits.is_empty()),
            "rule 3a: {request:?} and the busy pages need {needed} of {room} bytes, but it made the \
             waits {waits:?} and met the error {:?}, with {:?}\n{:#}",
            result.as_ref().err().map(Error::to_string),
            self.setup,
            subject.snapshot()
        );
        let is_short = after_waits + self.budget() > self.setup.room_before_overflow();
        if self.rules.no_needless_wait && !is_short && self.setup.is_plainly_mapped() {
            self.require_touched_only(|id| id == request.on, "a request");
        }
        if is_last_resort {
            self.require_rule_2(
                is_short || !self.setup.is_plainly_mapped(),
                format_args!("{request:?} took a last resort, but needs only {after_waits} bytes"),
            );
        } else {
            self.require_rule_2(
                waits.iter().all(is_on_a_free),
                format_args!("{request:?} made {waits:?}, not all on fences from frees"),
            );
        }

        let on_device =
            waits.iter().filter(|wait| matches!(wait.kind, WaitKind::Stream(_))).count();
        self.reached.device_waits += on_device as u64;
        self.reached.host_waits += (waits.len() - on_device) as u64;
        self.reached.promised += u64::from(promised);
        self.reached.in_full_slabs += u64::from(has_hole && needed > room);
        self.reached.near_the_edge += u64::from(promised && needed * 5 > room * 4);
        result
    }

    /// Whether the request fits once all freed memory has been waited for. The pool may lose the
    /// whole pages in the share of the room that rule 3 does not promise.
    pub fn fits_beside_live_blocks(&self, request: Request) -> bool {
        let room = self.setup.hard_room();
        let needed = self.ledger.live(PAGE) + (request.size + request.align).next_multiple_of(PAGE);
        self.setup.is_plainly_mapped() && needed + self.lost() <= room
    }

    /// Whether the pool can come down to `limit` in the same way.
    pub fn is_above_live_blocks(&self, limit: u64) -> bool {
        self.setup.is_plainly_mapped() && self.ledger.live(PAGE) + self.lost() <= limit
    }

    fn lost(&self) -> u64 {
        self.setup.hard_room().max(self.earlier_room) * (100 - USABLE_PERCENT) / 100 / PAGE * PAGE
    }

    fn budget(&self) -> u64 {
        self.setup.room(self.tally.peak).max(self.earlier_room) / BUDGETS_IN_ROOM
    }

    /// Checks rule 3b.
    pub fn check_budget(&mut self) {
        self.ledger.update(&self.sim.model());
        let unit = if self.setup.mapped { PAGE } else { 1 };
        let (unproven, budget) = (self.ledger.unproven(&self.sim.model(), unit), self.budget());
        self.reached.unproven += u64::from(unproven > 0);
        assert!(
            unproven <= budget || !self.rules.within_budget,
            "rule 3b: {unproven} finished bytes cannot be proved finished, and the budget is \
             {budget}, with {:?}",
            self.setup
        );
    }
}
