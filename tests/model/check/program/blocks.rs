//! How a program allocates, reads and frees its blocks.

use std::collections::BTreeMap;

use cuslab::Error;
use cuslab::model::model::Touch;
use cuslab::model::{Handle, Memory, SimStream};

use super::{Program, Stream};
use crate::check::ledger::Tie;
use crate::check::rules::Request;
use crate::check::subject::{Block, Lease};

/// In a steered program, each block from a lease has this label.
pub const LABEL: &str = "leased";

/// A stream that the pool has been told uses a block.
#[derive(Clone, Copy)]
pub struct User {
    pub id: u64,
    handle: Handle,
    /// Whether the block holds a lease of the stream.
    leased: bool,
    /// False if the pool met the stream while it was capturing, and so could not ask for its id.
    identified: bool,
}

impl User {
    /// The stream that the pool counts this user's blocks on, if it can identify one.
    pub fn counted(self) -> Option<u64> {
        self.identified.then_some(self.id)
    }
}

pub enum Form {
    Plain,
    /// `reached` is the most bytes that it has had, and `reads` has an event after each read.
    Growable {
        most: u64,
        reached: u64,
        reads: Vec<usize>,
    },
    /// Exportable or imported.
    Shared,
}

pub struct Live {
    pub address: u64,
    pub form: Form,
    pub size: u64,
    /// `None` for a raw block.
    pub owned: Option<Block>,
    /// The stream that allocated it. Pinned memory has none.
    pub home: Option<User>,
    /// Recorded right after the first write.
    pub written: usize,
    readers: Vec<User>,
    /// The per-thread streams of the other threads that have shrunk it.
    shrunk_on: Vec<User>,
    /// An event after each read that the pool was not told of.
    hidden_reads: Vec<usize>,
    capture: Option<u64>,
}

impl Live {
    pub fn dedicated(block: Block, size: u64, home: User, written: usize, form: Form) -> Self {
        let (address, owned, home) = (block.address(), Some(block), Some(home));
        let (readers, shrunk_on, hidden_reads) = Default::default();
        Self {
            address,
            form,
            size,
            owned,
            home,
            written,
            readers,
            shrunk_on,
            hidden_reads,
            capture: None,
        }
    }

    pub fn is_from_lease(&self) -> bool {
        self.home.is_some_and(|home| home.leased)
    }
}

impl Program {
    fn user(&self, stream: &SimStream, leased: bool) -> User {
        let (id, identified) = (self.id(stream), !stream.is_capturing());
        User { id, handle: stream.handle(), leased, identified }
    }

    fn note_lease(&mut self, user: User) {
        if user.leased && !user.identified && user.handle != Handle::PER_THREAD {
            self.oracle.blur(user.id);
        }
    }

    /// The program's lease of a stream, which it makes if it has none.
    pub(super) fn lease(&mut self, on: usize) -> (Lease, User) {
        let user = self.user(&self.streams[on].stream, true);
        if self.streams[on].lease.is_none() {
            self.note_lease(user);
        }
        let label = self.setup.is_steered.then_some(LABEL);
        let Stream { stream, lease } = &mut self.streams[on];
        let (lease, identified) = lease.get_or_insert_with(|| {
            (
                self.oracle.never_waits("a new lease", || self.subject.lease(stream, label)),
                user.identified,
            )
        });
        (lease.clone(), User { identified: *identified, ..user })
    }

    /// Returns whether there is a new block. It is raw if `which` is even.
    pub(super) fn alloc(&mut self, on: usize, size: u64, align: u64, which: u8) -> bool {
        let stream = self.streams[on].stream.clone();
        let (lease, home) = match self.setup.memory {
            Memory::Pinned => (None, None),
            Memory::Device if which.is_multiple_of(2) => (None, Some(self.user(&stream, false))),
            _ => Some(self.lease(on)).unzip(),
        };
        let capture = self.capture_of(&stream);
        let counted = home.filter(|_| capture.is_none()).and_then(User::counted);
        let request =
            Request { size, align, on: self.id(&stream), stream: counted, may_overflow: true };
        let (subject, typed) = (&self.subject, |block: Block| (block.address(), Some(block)));
        let result = self.oracle.alloc(subject, request, || match (lease, home) {
            (Some(lease), _) => subject.alloc(&lease, size, align).map(typed),
            (None, Some(_)) => subject.alloc_raw(&stream, size, align).map(|at| (at, None)),
            (None, None) => subject.alloc_on_host(&stream, size, align).map(typed),
        });
        if let Err(error @ Error::OutOfMemory(_)) = &result {
            assert!(!self.must_fit(request), "{error} with {:?}", self.setup);
        }
        let Some((address, mut owned)) = self.tolerate(result) else {
            return false;
        };
        assert_eq!(address % align.max(256), 0);
        let apart =
            |other: &Live| other.address + other.size <= address || address + size <= other.address;
        assert!(self.blocks.iter().all(apart), "{address:#x} overlaps a live block");

        if self.setup.memory != Memory::Device {
            self.sim.model().host_access(Touch::write(address, size));
        }
        let written = self.sim.model().create_event();
        let other = (owned.as_mut().filter(|_| capture.is_none()))
            .and_then(|owned| self.first_writer(owned, which));
        let readers = Vec::from_iter(other.map(|on| self.user(&self.streams[on].stream, true)));
        if self.setup.memory != Memory::Pinned {
            let writer = &self.streams[other.unwrap_or(on)].stream;
            writer.write(address, size);
            self.sim.model().record(written, writer.on()).unwrap();
        }
        self.blocks.push(Live {
            address,
            form: Form::Plain,
            size,
            owned,
            home,
            written,
            readers,
            shrunk_on: Vec::new(),
            hidden_reads: Vec::new(),
            capture,
        });
        self.allocations += 1;
        true
    }

    /// Sometimes gives another stream, which has waited for the block's earlier owners alone.
    fn first_writer(&mut self, block: &mut Block, which: u8) -> Option<usize> {
        let on = usize::from(which / 2 % 16);
        let other = self.streams.get(on).filter(|other| on > 1 && !other.stream.is_capturing())?;
        let stream = other.stream.clone();
        let waited = self.oracle.may_wait(|| self.subject.order_first_use(block, &stream));
        self.tolerate(waited)?.then_some(())?;
        let recorded =
            self.oracle.never_waits("recording a stream", || self.subject.record(block, &stream));
        self.tolerate(recorded).map(|()| on)
    }

    /// Whether the pool could have waited for enough memory, by a count that errs towards no.
    pub(super) fn must_fit(&self, request: Request) -> bool {
        self.may_need_only_waits() && self.oracle.fits_beside_live_blocks(request)
    }

    /// Whether the pool can get all freed memory back by waiting.
    pub(super) fn may_need_only_waits(&self) -> bool {
        let graphs = self.sim.model().graph_count() > 0
            || self.blocks.iter().any(|block| block.capture.is_some());
        !self.has_failed() && !graphs && !self.is_stranded()
    }

    /// Whether some freed memory may need a wait for the context, which the settings forbid.
    pub(super) fn is_stranded(&self) -> bool {
        self.summary.unfenced && self.setup.fence_every_free
    }

    /// Reads a block on any stream. A stream that reads a block of the open capture joins it. With
    /// `hidden`, the pool does not hear of a raw block's read, which the program orders by itself.
    pub(super) fn read(&mut self, at: usize, on: usize, hidden: bool) {
        let (stream, block) = (self.streams[on].stream.clone(), &self.blocks[at]);
        let legal = match block.capture {
            Some(graph) => on > 1 && self.capture.is_some_and(|(_, open)| open == graph),
            None => !stream.is_capturing(),
        };
        if !legal {
            return;
        }
        let (address, size, is_raw) = (block.address, block.size, block.owned.is_none());
        self.sim.model().stream_wait(stream.on(), block.written).unwrap();
        if hidden && is_raw && block.capture.is_none() {
            stream.read(address, size);
            let event = self.sim.model().create_event();
            self.sim.model().record(event, stream.on()).unwrap();
            return self.blocks[at].hidden_reads.push(event);
        }
        if !self.record_user(at, on) {
            return;
        }
        stream.read(address, size);
        if let Form::Growable { reads, .. } = &mut self.blocks[at].form {
            let event = self.sim.model().create_event();
            self.sim.model().record(event, stream.on()).unwrap();
            reads.push(event);
        }
    }

    /// Tells the pool that a stream uses a block, and returns whether that has worked.
    pub(super) fn record_user(&mut self, at: usize, on: usize) -> bool {
        let (stream, block) = (self.streams[on].stream.clone(), &self.blocks[at]);
        let (address, is_raw) = (block.address, block.owned.is_none());
        let user = self.user(&stream, !is_raw);
        self.note_lease(user);
        self.blocks[at].readers.push(user);
        self.summary.unfenced |= is_raw;
        let record = || match &mut self.blocks[at].owned {
            Some(owned) => self.subject.record(owned, &stream),
            None => self.subject.record_stream(address, &stream),
        };
        let recorded = self.oracle.never_waits("recording a stream", record);
        self.tolerate(recorded).is_some()
    }

    /// Whether the stream that a lease's handle means on this thread is capturing.
    pub(super) fn is_capturing_for(&self, user: User) -> bool {
        let is_per_thread = user.handle == Handle::PER_THREAD;
        let id = if is_per_thread { self.id(&self.streams[1].stream) } else { user.id };
        self.sim.model().capture_on(id).is_some()
    }

    /// The null stream may not be used beside a blocking capture.
    pub(super) fn can_ask(&self, user: User) -> bool {
        user.handle != Handle::NULL || self.can_use_null_stream()
    }

    /// The place of the block's stream in the program's list, if the program can still name it.
    pub(super) fn home_of(&self, at: usize) -> Option<usize> {
        let home = self.blocks[at].home?;
        self.streams.iter().position(|other| self.id(&other.stream) == home.id)
    }

    /// A raw block is freed on `stream`, and with the driver's contract if `is_async` and the
    /// program can order the block's first write before that stream.
    pub(super) fn free(&mut self, at: usize, stream: &SimStream, is_async: bool) {
        let capture = self.capture_of(stream);
        // A capturing stream cannot wait for work outside its capture.
        if capture.is_some() && !self.blocks[at].hidden_reads.is_empty() {
            return;
        }
        let block = self.blocks.swap_remove(at);
        let is_async = is_async && block.owned.is_none() && block.capture == capture;
        for &event in block.hidden_reads.iter().chain(is_async.then_some(&block.written)) {
            self.sim.model().stream_wait(stream.on(), event).unwrap();
        }
        let reads = if let Form::Growable { reads, .. } = &block.form { &reads[..] } else { &[] };
        for &event in block.hidden_reads.iter().chain(reads).chain([&block.written]) {
            self.sim.model().destroy_event(event).unwrap();
        }

        let (ties, graphs) = self.ties(&block, stream, is_async);
        let Live { address, owned, home, .. } = block;
        let is_at_home = capture.is_none() && home.is_some_and(|home| home.id == self.id(stream));
        self.summary.unfenced |= owned.is_none() && !is_at_home;
        let subject = &self.subject;
        let free_raw = || match is_async {
            true => subject.free_async(address, stream),
            false => subject.free_raw(address, stream),
        };
        let result = self.oracle.free(address, &ties, graphs, || match owned {
            Some(owned) => subject.free(owned),
            // A failed call may or may not have taken the block.
            None => free_raw().inspect_err(|_| drop(free_raw())),
        });
        self.tolerate(result);
    }

    /// The streams that the block's free waits for, and the graphs that own the block.
    pub(super) fn ties(
        &self,
        block: &Live,
        stream: &SimStream,
        is_async: bool,
    ) -> (Vec<Tie>, Vec<u64>) {
        let named = block.owned.is_none().then(|| self.user(stream, false));
        let home = block.home.filter(|_| !is_async);
        let users: Vec<User> = block.readers.iter().copied().chain(home).chain(named).collect();
        // A lease of the per-thread stream may also have been used on the thread that drops it.
        let here = self.user(&self.streams[1].stream, true);
        let has_moved = users
            .iter()
            .any(|user| user.leased && user.handle == here.handle && user.id != here.id);

        let (mut ties, mut graphs) = (Vec::new(), Vec::from_iter(block.capture));
        let optional = block.shrunk_on.iter().copied().chain(has_moved.then_some(here));
        let optional = optional.map(|user| (user, false));
        for (user, required) in users.into_iter().map(|user| (user, true)).chain(optional) {
            let capture = self.sim.model().capture_on(user.id);
            graphs.extend(capture);
            let is_named = named.is_some_and(|named| named.id == user.id);
            let is_in_reach = match user.handle {
                Handle::NULL => self.can_use_null_stream(),
                Handle::PER_THREAD => user.id == here.id,
                _ => user.leased || (user.identified && (is_named || self.is_leased(user.id))),
            };
            // Only its graph touches scratch, so the pool need not know the stream again. A raw block
            // becomes scratch only if no other stream has had it.
            let is_alone =
                block.readers.is_empty() && block.home.is_some_and(|it| it.id == user.id);
            let is_scratch = capture.is_some()
                && capture == block.capture
                && ((is_named && is_alone) || user.leased);
            ties.push(Tie {
                stream: user.id,
                handle: user.handle,
                required,
                fenceable: is_in_reach && capture.is_none(),
                identified: user.identified || is_scratch,
            });
        }
        // A block remembers only so many threads. For the rest it waits until all are idle together.
        let is_listed =
            |tie: &Tie| tie.required || block.shrunk_on.iter().any(|it| it.id == tie.stream);
        let threads = ties.iter().filter(|tie| is_listed(tie) && tie.handle == Handle::PER_THREAD);
        let threads = BTreeMap::from_iter(threads.map(|&tie| (tie.stream, tie)));
        let forgotten = threads.into_values().nth(self.setup.tuning().sweep_after);
        ties.extend(forgotten.map(|tie| Tie { fenceable: false, identified: false, ..tie }));
        (ties, graphs)
    }

    /// The pool takes a thread that shrinks another thread's block for a user of it from then on.
    pub(super) fn note_shrink(&mut self, at: usize) {
        let (here, block) = (self.user(&self.streams[1].stream, true), &mut self.blocks[at]);
        let is_elsewhere = |home: User| home.handle == here.handle && home.id != here.id;
        block.shrunk_on.extend(block.home.is_some_and(is_elsewhere).then_some(here));
    }

    /// Whether a lease that knows the stream's id keeps it alive. The pool may let go of a stream that
    /// only reads, once the program has.
    fn is_leased(&self, id: u64) -> bool {
        let own = self.streams.iter().find(|other| self.id(&other.stream) == id);
        let readers = self.blocks.iter().flat_map(|block| &block.readers).filter(|_| own.is_some());
        let mut users = self.blocks.iter().flat_map(|block| &block.home).chain(readers);
        users.any(|user| user.id == id && user.leased && user.identified)
            || own.is_some_and(|own| matches!(own.lease, Some((_, true))))
    }
}
