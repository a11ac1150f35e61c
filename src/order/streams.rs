//! Finds the [`Stream`] that a handle means, and forgets streams that nothing refers to.

use std::collections::BTreeMap;

use super::capture_lock::without_captures;
use super::identity::{Key, Name};
use super::stream::{Common, Stream};
use super::users::{Keeper, Kept, Users};
use super::waits::Ticket;
use crate::driver::{Driver, Handle, Peer};
use crate::error::{Error, Result};
use crate::sync::{Arc, AtomicU64, Mutex, Ordering, Weak};
use crate::tuning::Tuning;

/// The number of a thread that never exists.
const NO_THREAD: u64 = 0;

pub struct Streams {
    common: Arc<Common>,
    sweep_after: usize,
    serials: AtomicU64,
    /// Stands for the host.
    pub host: Arc<Stream>,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    /// For each name, the latest stream that was identified (`true`), and the latest that was not.
    by_name: BTreeMap<(Name, bool), Arc<Stream>>,
    /// By the serial number of their stream, and whether their keeper owns it.
    kept: BTreeMap<(u64, bool), Weak<Kept>>,
    /// How many entries of each were left by the last sweep.
    survivors: [usize; 2],
}

impl Streams {
    pub fn new(driver: Arc<dyn Driver>, tuning: &Tuning) -> Self {
        let fences_before_poll = tuning.fences_before_poll;
        let [fences, queries, idle_at] = [0; 3].map(AtomicU64::new);
        let common = Arc::new(Common { driver, fences_before_poll, fences, queries, idle_at });
        Self {
            host: Stream::new(&common, 0, (Key::Host, Name::NONE, None)),
            common,
            sweep_after: tuning.sweep_after,
            serials: AtomicU64::new(1),
            known: Mutex::default(),
        }
    }

    fn driver(&self) -> &dyn Driver {
        &*self.common.driver
    }

    /// How many fences have been recorded, which is also the rank that the next one will have.
    pub fn fences(&self) -> u64 {
        self.common.fences.load(Ordering::Relaxed)
    }

    fn create(&self, identity: (Key, Name, Option<Peer>)) -> Arc<Stream> {
        Stream::new(&self.common, self.serials.fetch_add(1, Ordering::Relaxed), identity)
    }

    /// A stream that nothing can fence, so that only a wait for the whole context covers its work:
    /// for that of `peer`, or else for the pool's.
    pub fn lost(&self, peer: Option<Peer>) -> Arc<Stream> {
        self.create((Key::Unknown, Name::NONE, peer))
    }

    /// A value of its own for the stream `handle`, of which the driver has failed to say more.
    pub fn unidentified(&self, handle: Handle) -> Arc<Stream> {
        self.create((Key::unasked(self.driver(), handle), Name::new(self.driver(), handle), None))
    }

    /// A value of its own for the null or per-thread stream of `peer`, for one call that names it.
    pub fn of_peer(&self, handle: Handle, peer: Peer) -> Arc<Stream> {
        self.create((Key::Unknown, Name::new(self.driver(), handle), Some(peer)))
    }

    /// The stream `handle`, whose key is `key`, if it is known already.
    pub fn known(&self, handle: Handle, key: Key) -> Option<Arc<Stream>> {
        let name = Name::new(self.driver(), handle);
        self.known.lock().by_name.get(&(name, true)).filter(|it| it.key == key).cloned()
    }

    /// The stream that the live `handle` means. `key` is what [`Key::of`] says of it.
    ///
    /// A stream that is capturing cannot be identified, so it is taken for the last one with its
    /// name. If that one has been destroyed, nothing will fence it again, and so no ticket that is
    /// drawn on it now can finish before a wait for the whole context.
    pub fn find(&self, handle: Handle, key: Option<Key>) -> Result<Arc<Stream>> {
        let is_it = |known: &Stream| key.is_none_or(|key| key == known.key);
        self.find_or_add(Name::new(self.driver(), handle), is_it, || match key {
            Some(key @ Key::Created(_)) => Ok((key, self.driver().peer_of(handle)?)),
            _ => Ok((Key::unasked(self.driver(), handle), None)),
        })
    }

    /// As [`Self::find`], for a caller that will lease the stream and knows its context. A lease lets
    /// anybody fence the stream, so it is never taken for one that may have been destroyed.
    pub fn find_to_lease(
        &self,
        handle: Handle,
        key: Option<Key>,
        peer: Option<Peer>,
    ) -> Result<Arc<Stream>> {
        let (name, key) = match peer {
            // The null stream comes after every per-thread stream, and means the same on all threads.
            Some(peer) if handle.0 <= Handle::PER_THREAD.0 => (Name::null_of(peer), Key::Null),
            _ => (
                Name::new(self.driver(), handle),
                key.unwrap_or(Key::unasked(self.driver(), handle)),
            ),
        };
        let is_it =
            |known: &Stream| if key == Key::Unknown { known.is_leased() } else { key == known.key };
        let identity = || match key {
            // A stream that wraps a borrowed handle can be in another context than it says.
            Key::Created(_) if peer.is_none() => Ok((key, self.driver().peer_of(handle)?)),
            _ => Ok((key, peer)),
        };
        self.find_or_add(name, is_it, identity)
    }

    fn find_or_add(
        &self,
        name: Name,
        is_it: impl Fn(&Stream) -> bool,
        identity: impl FnOnce() -> Result<(Key, Option<Peer>)>,
    ) -> Result<Arc<Stream>> {
        let known = &mut *self.known.lock();
        let both = [false, true].into_iter().filter_map(|it| known.by_name.get(&(name, it)));
        if let Some(stream) = both.filter(|it| is_it(it)).max_by_key(|it| it.is_leased()) {
            return Ok(stream.clone());
        }
        if known.by_name.len() >= 2 * known.survivors[0] + self.sweep_after {
            known.sweep();
        }
        let (key, peer) = identity()?;
        let stream = self.create((key, name, peer));
        known.by_name.insert((name, key != Key::Unknown), stream.clone());
        Ok(stream)
    }

    /// Adds `stream`, which is from [`Self::find_to_lease`], to `users`. If it can be destroyed, the
    /// pool keeps it alive with `keeper`. `capturing` says whether it is capturing now.
    pub fn add_user(
        &self,
        users: &mut Users,
        stream: &Arc<Stream>,
        capturing: bool,
        keeper: impl FnOnce() -> Arc<dyn Keeper>,
    ) -> Result<()> {
        if matches!(stream.key, Key::Thread(_)) && users.other_threads(stream) >= self.sweep_after {
            // One query of the null stream covers all per-thread streams, so a long-lived block
            // need not remember every thread.
            users.add_stream(&self.create((
                Key::Thread(NO_THREAD),
                Name::per_thread(NO_THREAD),
                None,
            )));
        } else if stream.is_implicit() {
            users.add_stream(stream);
        } else {
            users.add_kept(&self.keep(stream, keeper())?, capturing);
        }
        Ok(())
    }

    /// Keeps `stream` alive for as long as the result lives and the program has not abandoned it.
    fn keep(&self, stream: &Arc<Stream>, keeper: Arc<dyn Keeper>) -> Result<Arc<Kept>> {
        let (mut known, key) = (self.known.lock(), (stream.serial, keeper.is_owner()));
        if let Some(kept) = known.kept.get(&key).and_then(Weak::upgrade) {
            return Ok(kept);
        }
        let kept = Kept::new(stream, keeper);
        known.kept.insert(key, Arc::downgrade(&kept));
        let is_crowded = known.kept.len() >= 2 * known.survivors[1] + self.sweep_after;
        drop(known);
        if is_crowded { self.tend_kept().map(|()| kept) } else { Ok(kept) }
    }

    fn tend_kept(&self) -> Result<()> {
        let upgraded = |(&key, kept): (_, &Weak<Kept>)| Some((key, kept.upgrade()?));
        let mut all: Vec<_> = self.known.lock().kept.iter().filter_map(upgraded).collect();
        all.iter().try_for_each(|(_, kept)| kept.tend())?;
        all.retain(|(_, kept)| kept.is_over());
        let known = &mut *self.known.lock();
        all.iter().for_each(|(key, _)| drop(known.kept.remove(key)));
        known.kept.retain(|_, kept| kept.strong_count() > 0);
        known.survivors[1] = known.kept.len();
        Ok(())
    }

    /// Lets go of every stream that nothing needs.
    pub fn sweep(&self) -> Result<()> {
        self.tend_kept()?;
        self.known.lock().sweep();
        Ok(())
    }

    /// The latest stream of each name.
    pub fn all(&self) -> Vec<Arc<Stream>> {
        self.known.lock().by_name.values().cloned().collect()
    }

    /// Asks each stream that may be asked whether it is capturing, and returns the names of those
    /// that are not. `None` if one is. `named` is the stream that the current call names.
    pub fn outside_captures(&self, named: Option<&Stream>) -> Result<Option<Vec<Name>>> {
        // The null stream answers for all blocking streams, and per-thread streams are blocking.
        if self.driver().is_capturing(Handle::NULL)? {
            return Ok(None);
        }
        let mut outside = Vec::new();
        for stream in self.all() {
            let capturing = match named.is_some_and(|named| named.serial == stream.serial) {
                true => Some(self.driver().is_capturing(stream.name.handle)?),
                false => stream.is_known_to_capture()?,
            };
            match capturing {
                Some(true) => return Ok(None),
                Some(false) => outside.push(stream.name),
                None => {}
            }
        }
        Ok(Some(outside))
    }

    /// Waits for the whole context of each ticket's stream, which finishes the tickets. It destroys
    /// every capture that is in progress there, so it returns false instead if cuslab has begun one.
    pub fn wait_for_contexts(&self, tickets: &[Ticket]) -> Result<bool> {
        // A free that races with the wait draws a higher ticket than these, and so does not finish.
        let mut waits: Vec<_> =
            tickets.iter().map(|ticket| (&ticket.stream, ticket.stream.begin_wait())).collect();
        while let Some(peer) = waits.first().map(|(stream, _)| stream.peer) {
            if without_captures(|| self.driver().synchronize(peer)).transpose()?.is_none() {
                return Ok(false);
            }
            let covered = waits.extract_if(.., |(stream, _)| stream.peer == peer);
            covered.for_each(|(stream, number)| stream.finish(number));
        }
        Ok(true)
    }
}

impl Known {
    fn sweep(&mut self) {
        self.by_name.retain(|_, stream| Arc::strong_count(stream) > 1);
        self.survivors[0] = self.by_name.len();
    }
}

pub fn foreign_stream() -> Error {
    Error::InvalidArgument("the stream belongs to another context than the pool".into())
}
