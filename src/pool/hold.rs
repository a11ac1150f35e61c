//! A handle on one stream's arena, for a stream that the pool may keep alive.
//!
//! A [`Binding`] keeps the pool and the stream alive, and leases the stream, so that anybody may
//! fence it at any time. Its handles ([`Hold`]) and blocks are counted under the arena's lock, which
//! an allocation and a free take anyway: an `Arc` would double their atomic operations.

use std::ptr::NonNull;

use super::arena::{Arena, ArenaState, Pin};
use super::core::Core;
use super::labels::Label;
use crate::driver::{Handle, forked, refuse_if_forked};
use crate::error::{Error, Result};
use crate::order::capture_lock::{after_a_capture, is_any_open, is_captured_elsewhere};
use crate::order::{HandleLease, Key, Name, Stream, Timing, foreign_stream};
use crate::space::Zone;
use crate::sync::{Arc, AtomicUsize, Ordering, SpinGuard};

/// What the layer above keeps in a binding. It keeps the stream alive.
pub trait Payload: Clone + Send + Sync + 'static {
    /// Takes an error from a drop.
    fn report(&self, error: Error);
}

/// On a cache line of its own, since `count` changes with every block.
#[repr(align(128))]
pub struct Binding<P> {
    count: AtomicUsize,
    /// Whether the warm path applies.
    pub(super) plain: bool,
    pub name: Name,
    pub(super) arena: Pin,
    /// A binding that refuses has none.
    lease: Option<HandleLease>,
    pub core: Arc<Core>,
    pub payload: P,
    pub(super) label: Option<Arc<Label>>,
    /// Why no block can be had through this binding.
    refusal: Option<Error>,
}

pub struct Hold<P: Payload>(pub(super) NonNull<Binding<P>>);

// SAFETY: a `Hold` is a counted reference to a binding, whose fields are all `Send` and `Sync`.
unsafe impl<P: Payload> Send for Hold<P> {}
// SAFETY: as above.
unsafe impl<P: Payload> Sync for Hold<P> {}

impl<P: Payload> std::ops::Deref for Hold<P> {
    type Target = Binding<P>;

    #[inline(always)]
    fn deref(&self) -> &Binding<P> {
        // SAFETY: the binding is freed only when its count, which includes `self`, is zero.
        unsafe { self.0.as_ref() }
    }
}

impl<P: Payload> Hold<P> {
    /// `payload` must keep the stream `handle` alive.
    pub fn new(core: &Arc<Core>, handle: Handle, payload: P, label: Option<Arc<str>>) -> Self {
        if let Err(error) = refuse_if_forked() {
            return Self::refusing(core, payload, error);
        }
        let key = match handle {
            Handle::PER_THREAD => None,
            // A stream that cannot be identified gets an arena of its own, which is always safe.
            _ => Key::of(&*core.driver, handle)
                .map_err(|error| payload.report(error))
                .unwrap_or(None),
        };
        match core.streams.find_to_lease(handle, key, None) {
            Ok(stream) if stream.peer.is_some() => Self::refusing(core, payload, foreign_stream()),
            Ok(stream) => Self::on(core, &stream, payload, label),
            Err(error) => {
                payload.report(error);
                Self::on(core, &core.streams.unidentified(handle), payload, label)
            }
        }
    }

    /// A handle on the host's arena.
    pub fn host(core: &Arc<Core>, payload: P) -> Self {
        Self::on(core, &core.streams.host, payload, None)
    }

    /// A handle whose allocations fail with `error`. It takes no lock that the pool has, so a forked
    /// child can make one.
    pub fn refusing(core: &Arc<Core>, payload: P, error: Error) -> Self {
        let arena = Arena::new(core.settings.strategy, &core.streams.host);
        let arena = Pin::new(arena.clone(), &mut arena.lock());
        let (count, name, core) = (AtomicUsize::new(1), Name::NONE, core.clone());
        let (lease, label, refusal) = (None, None, Some(error));
        Self::leak(Binding {
            count,
            plain: false,
            name,
            arena,
            lease,
            core,
            payload,
            label,
            refusal,
        })
    }

    fn on(core: &Arc<Core>, stream: &Arc<Stream>, payload: P, label: Option<Arc<str>>) -> Self {
        Self::leak(Binding {
            count: AtomicUsize::new(1),
            plain: core.is_plain(stream.key),
            // The host uses no stream, and the null stream is the one that needs no asking.
            name: if stream.key == Key::Host {
                Name::new(&*core.driver, Handle::NULL)
            } else {
                stream.name
            },
            arena: core.arenas.of(stream),
            lease: Some(HandleLease::new(stream)),
            core: core.clone(),
            payload,
            label: label.map(|name| core.labels.add(name)),
            refusal: None,
        })
    }

    fn leak(binding: Binding<P>) -> Self {
        Self(NonNull::from(Box::leak(Box::new(binding))))
    }

    pub fn stream(&self) -> &Arc<Stream> {
        &self.arena.stream
    }

    /// A new binding to the stream that this one's handle means on the calling thread.
    pub fn renew(&self, label: Option<Arc<str>>) -> Self {
        match &self.refusal {
            Some(error) => Self::refusing(&self.core, self.payload.clone(), error.clone()),
            None => Self::new(&self.core, self.name.handle, self.payload.clone(), label),
        }
    }

    pub(super) fn label_name(&self) -> Option<Arc<str>> {
        self.label.as_ref().map(|label| label.name.clone())
    }

    /// False for another thread's per-thread stream.
    #[inline(always)]
    pub fn is_here(&self) -> bool {
        self.name.is_here(&*self.core.driver)
    }

    pub fn check(&self) -> Result<()> {
        refuse_if_forked().and_then(|()| self.refusal.clone().map_or(Ok(()), Err))
    }

    /// The null stream cannot be captured.
    #[inline(always)]
    pub fn is_capturing(&self) -> Result<bool> {
        Ok(self.name.handle != Handle::NULL && self.core.driver.is_capturing(self.name.handle)?)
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

    /// Fences the stream's frees, which nobody can do once it is capturing.
    pub fn before_capture(&self) -> Result<()> {
        self.check()?;
        let stream = self.core.streams.find(self.name.handle, None)?;
        let stream = if self.is_here() { self.stream() } else { &stream };
        stream.fence(stream.now(), Timing::Late, true).map(drop)
    }

    /// Counts one more reference. The guard proves that the arena is locked.
    #[inline(always)]
    pub(super) fn duplicate(&self, _locked: &ArenaState) -> Self {
        self.count.store(self.count.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
        Self(self.0)
    }

    /// Gives up one reference, and unlocks the arena.
    ///
    /// # Safety
    /// The caller owns the reference and does not use it again, and `state` is the binding's arena.
    #[inline(always)]
    pub(super) unsafe fn release(binding: NonNull<Binding<P>>, state: SpinGuard<ArenaState>) {
        // SAFETY: the caller's reference keeps the binding alive until the arena is unlocked.
        let count = unsafe { &binding.as_ref().count };
        let left = count.load(Ordering::Relaxed) - 1;
        count.store(left, Ordering::Relaxed);
        if left == 0 {
            drop(state);
            // SAFETY: `leak` leaked this box. Everybody else gave up their reference under the lock,
            // and did not touch the binding after unlocking.
            unsafe { Box::from_raw(binding.as_ptr()) }.end_outside_captures();
        }
    }
}

impl<P: Payload> Binding<P> {
    /// A stream that is capturing cannot get its last fence, and a pool cannot make its last waits beside
    /// a capture. In those cases the binding lasts until the capture has ended.
    #[cold]
    fn end_outside_captures(mut self: Box<Self>) {
        let is_in_the_way = || {
            let handle = self.name.handle;
            Arc::strong_count(&self.core) == 1
                || is_captured_elsewhere(handle)
                || (!handle.is_default() && !self.core.driver.is_outside_capture(handle))
        };
        if self.lease.is_some() && is_any_open() && is_in_the_way() {
            after_a_capture(Box::new(move || self.end_outside_captures()));
        } else {
            self.end();
        }
    }

    /// Ends the lease while the payload still keeps the stream alive.
    fn end(&mut self) {
        let mut state = self.arena.lock();
        let last_free = state.last_free();
        // Raw calls may go on, and they earn an allowance on their own terms.
        if self.core.settings.fence_every_free {
            for zone in Zone::DEVICE {
                let (shelf, stream) = state.shelf_and_stream(zone);
                shelf.resize_allowance(&self.core.arenas.budget, 0, stream);
            }
        }
        drop(state);
        self.label.iter().for_each(|label| self.core.labels.remove(label));
        if let Some(Err(error)) = self.lease.take().map(|lease| lease.end(last_free)) {
            self.payload.report(error);
        }
        // A request may have taken the arena off its lists while there was no fence to poll.
        self.core.arenas.list_for_polls(&self.arena);
    }
}

impl<P: Payload> Clone for Hold<P> {
    fn clone(&self) -> Self {
        // A forked child counts nothing, since it frees nothing.
        if forked() { Self(self.0) } else { self.duplicate(&self.arena.lock()) }
    }
}

impl<P: Payload> Drop for Hold<P> {
    fn drop(&mut self) {
        if !forked() {
            // The arena must outlive its guard, and the binding may not.
            let arena = self.arena.arena.clone();
            // SAFETY: this is the reference's last use.
            unsafe { Self::release(self.0, arena.lock()) };
        }
    }
}
