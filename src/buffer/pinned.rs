//! Pinned host memory, which copies read and write while the host goes on.

use std::fmt;
use std::marker::PhantomData;

use cudarc::driver::{
    CudaContext, CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, HostSlice, SyncOnDrop,
    ValidAsZeroBits,
};

use super::managed::host_pointer;
use super::users::Access;
use super::{AnyPool, Home, byte_count};
use crate::driver::{Handle, Memory, forked, library, refuse_if_forked};
use crate::error::{Error, Result};
use crate::pool::{Builder, Hold, Owned, Payload, Stats, Users};
use crate::stream::{Key, Pin, Ticket, foreign_stream};
use crate::sync::{Arc, Mutex};

/// A pool of pinned host memory. A block is handed out only once all copies of it have finished.
#[derive(Clone)]
pub struct PinnedPool(Hold<Home>);

impl Builder {
    /// Builds a pool of pinned host memory, for copies on the streams of `context`.
    pub fn build_pinned(self, context: &Arc<CudaContext>) -> Result<PinnedPool> {
        let pool = AnyPool::new(context, Memory::Pinned, self, None)?;
        Ok(PinnedPool(Hold::host(&pool.core, Home::new(&context.default_stream(), &pool.common))))
    }
}

impl PinnedPool {
    /// A pool with the default settings.
    pub fn new(context: &Arc<CudaContext>) -> Result<Self> {
        Builder::default().build_pinned(context)
    }

    /// Allocates `len` elements.
    ///
    /// # Safety
    /// The contents are whatever the block last held. Write them before reading them.
    #[track_caller]
    pub unsafe fn alloc<T: DeviceRepr>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        let owned = self.0.alloc(byte_count::<T>(len)?, align_of::<T>() as u64)?;
        Ok(PinnedBuffer { owned, len, copies: Mutex::default(), elements: PhantomData })
    }

    /// Allocates `len` zeroed elements.
    #[track_caller]
    pub fn alloc_zeros<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        len: usize,
    ) -> Result<PinnedBuffer<T>> {
        // SAFETY: the block is new, so no copy touches it, and all of it is written here.
        unsafe { self.alloc::<T>(len).inspect(|buffer| buffer.pointer().write_bytes(0, len)) }
    }

    /// Allocates a copy of `src`.
    #[track_caller]
    pub fn clone_from_slice<T: DeviceRepr + Copy>(&self, src: &[T]) -> Result<PinnedBuffer<T>> {
        // SAFETY: as in `alloc_zeros`.
        unsafe {
            self.alloc::<T>(src.len())
                .inspect(|buffer| buffer.pointer().copy_from(src.as_ptr(), src.len()))
        }
    }

    /// Uploads `src` through a pinned block, and so does not wait for the stream.
    /// Inside a graph capture it is an error, since the block would not outlive the graph.
    #[track_caller]
    pub fn upload<T: DeviceRepr + Copy>(
        &self,
        stream: &Arc<CudaStream>,
        src: &[T],
        dst: &mut impl DevicePtrMut<T>,
    ) -> Result<()> {
        let staged = self.clone_from_slice(src)?;
        if staged.key_of(stream)?.is_none() {
            return Err(Error::InvalidArgument(
                "an upload cannot be staged inside a graph capture".into(),
            ));
        }
        staged.copy_to_device(stream, dst)
    }

    /// See [`Pool::trim`](crate::Pool::trim).
    pub fn trim(&self) -> Result<usize> {
        self.0.core.trim().map(|bytes| bytes as usize)
    }

    /// The pool's counts.
    pub fn stats(&self) -> Stats {
        self.0.core.stats()
    }
}

impl fmt::Debug for PinnedPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PinnedPool").field(&self.0.core.settings).finish()
    }
}

/// Pinned host memory from a [`PinnedPool`].
///
/// Its own copies return at once, host access waits for those copies alone, and dropping it waits
/// only if it is the last that keeps its pool alive. As a `HostSlice` in cudarc's copies it is safe too, but those wait for their stream.
/// An upload of cudarc's that leaves an error in the context does not, so synchronise after one.
///
/// A copy inside a graph capture is not tracked. Keep the buffer while the graph lives, and
/// synchronise between a launch and host access.
///
/// While the host has the elements, no copy can write them:
/// ```compile_fail,E0502
/// fn race(mut host: cuslab::PinnedBuffer<f32>, device: &cuslab::Buffer<f32>) -> Result<f32, cuslab::Error> {
///     let elements = host.as_slice()?;
///     host.copy_from_device(device.stream(), device)?;
///     Ok(elements[0])
/// }
/// ```
pub struct PinnedBuffer<T> {
    owned: Owned<Home>,
    len: usize,
    copies: Mutex<Copies>,
    elements: PhantomData<T>,
}

/// The copies that may be in flight.
#[derive(Default)]
struct Copies {
    own: Vec<(Access, Ticket)>,
    /// The streams of cudarc's copies that it has not waited for.
    unawaited: Vec<Pin>,
}

impl<T> PinnedBuffer<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The size in bytes.
    pub fn num_bytes(&self) -> usize {
        self.len * size_of::<T>()
    }

    /// The elements, once the copies that write them have finished.
    pub fn as_slice(&self) -> Result<&[T]> {
        self.finish(Access::Read)?;
        // SAFETY: the elements are initialised, every write has finished, and another needs `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(self.pointer(), self.len) })
    }

    /// The elements, once all copies have finished.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        self.finish(Access::Write)?;
        self.copies.lock().unawaited.clear();
        // SAFETY: the elements are initialised, all copies have finished, and more need a borrow of `self`.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.pointer(), self.len) })
    }

    /// Queues a copy of all elements to the start of `dst`, and returns at once.
    pub fn copy_to_device(
        &self,
        stream: &Arc<CudaStream>,
        dst: &mut impl DevicePtrMut<T>,
    ) -> Result<()> {
        self.copy_prefix_to(stream, self.len, dst)
    }

    /// `len` is at most the buffer's.
    pub(super) fn copy_prefix_to(
        &self,
        stream: &Arc<CudaStream>,
        len: usize,
        dst: &mut impl DevicePtrMut<T>,
    ) -> Result<()> {
        check_fit(len, dst.len())?;
        let (to, _record) = dst.device_ptr_mut(stream);
        self.copy(stream, Access::Read, (to, self.owned.address(), len))
    }

    /// Queues a copy of `src` to the first elements, and returns at once.
    pub fn copy_from_device(
        &mut self,
        stream: &Arc<CudaStream>,
        src: &impl DevicePtr<T>,
    ) -> Result<()> {
        check_fit(src.len(), self.len)?;
        let (from, _record) = src.device_ptr(stream);
        self.copy(stream, Access::Write, (self.owned.address(), from, src.len()))
    }

    fn copy(
        &self,
        stream: &CudaStream,
        access: Access,
        (to, from, len): (u64, u64, usize),
    ) -> Result<()> {
        let (core, handle, bytes) =
            (&self.owned.hold().core, Handle::new(stream.cu_stream()), len * size_of::<T>());
        let lane = self.key_of(stream)?.map(|key| core.lane(key, handle)).transpose()?;
        for earlier in
            self.conflicts(access).iter().filter(|earlier| !earlier.is_on(lane.as_deref()))
        {
            // A capture cannot wait for an event from outside, so the host does.
            if lane.is_none() || !earlier.wait_with(|event| event.stream_wait(handle))? {
                core.finish(earlier)?;
            }
        }
        stream.context().bind_to_thread()?;
        if bytes > 0 {
            // SAFETY: both ranges hold `len` elements, and the ticket below guards the host's.
            unsafe { library()?.copy(to, from, bytes, handle.0) }?;
        }
        let Some(lane) = lane else {
            return Ok(());
        };
        let ticket = Ticket::now(&lane);
        let copies = &mut self.copies.lock().own;
        let outdated = |(kind, earlier): &(Access, Ticket)| {
            access == Access::Write
                || earlier.is_done()
                || (*kind == Access::Read && earlier.is_on(Some(&lane)))
        };
        copies.retain(|copy| !outdated(copy));
        copies.push((access, ticket));
        lane.lock().record(&core.driver, true, true).map(drop)
    }

    /// `None` while the stream is capturing.
    fn key_of(&self, stream: &CudaStream) -> Result<Option<Key>> {
        refuse_if_forked()?;
        let hold = self.owned.hold();
        if stream.context() != hold.payload.stream.context() {
            return Err(foreign_stream());
        }
        Key::of(&*hold.core.driver, Handle::new(stream.cu_stream()))
    }

    /// The copies that `access` must come after.
    fn conflicts(&self, access: Access) -> Vec<Ticket> {
        let copies = self.copies.lock();
        let conflicting = copies.own.iter().filter(|(kind, ticket)| {
            (access == Access::Write || *kind == Access::Write) && !ticket.is_done()
        });
        let unawaited = copies.unawaited.iter().map(|lane| Ticket::now(lane));
        conflicting.map(|(_, ticket)| ticket.clone()).chain(unawaited).collect()
    }

    fn finish(&self, access: Access) -> Result<()> {
        refuse_if_forked()?;
        self.conflicts(access).iter().try_for_each(|ticket| self.owned.hold().core.finish(ticket))
    }

    fn pointer(&self) -> *mut T {
        host_pointer(self.owned.address())
    }

    /// cudarc records no event for a program on the null or per-thread stream, and lends the stream
    /// only for the call. So its copies are waited for, except in a capture, which that would destroy.
    /// If cudarc keeps an error by now it will skip that wait, which then falls to the next host access.
    fn guard<'a>(&self, stream: &'a CudaStream) -> SyncOnDrop<'a> {
        let (key, kept) = (self.key_of(stream), stream.context().check_err());
        if let (Ok(Some(key)), Err(_)) = (&key, kept) {
            let lane = self.owned.hold().core.lane(*key, Handle::new(stream.cu_stream()));
            self.copies.lock().unawaited.extend(lane.ok());
        }
        stream.context().record_err(kept);
        SyncOnDrop::Sync((!matches!(key, Ok(None))).then_some(stream))
    }
}

fn check_fit(source: usize, destination: usize) -> Result<()> {
    if source > destination {
        return Err(Error::InvalidArgument(format!(
            "{source} elements do not fit into {destination}"
        )));
    }
    Ok(())
}

/// If the earlier copies cannot be waited for, nothing is copied, and cudarc's next call fails.
impl<T> HostSlice<T> for PinnedBuffer<T> {
    fn len(&self) -> usize {
        self.len
    }

    unsafe fn stream_synced_slice<'a>(
        &'a self,
        stream: &'a CudaStream,
    ) -> (&'a [T], SyncOnDrop<'a>) {
        let elements =
            self.as_slice().map_err(|error| stream.context().record_err::<()>(Err(error.into())));
        (elements.unwrap_or_default(), self.guard(stream))
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        let elements = self.as_mut_slice().map(std::ptr::from_mut);
        let elements =
            elements.map_err(|error| stream.context().record_err::<()>(Err(error.into())));
        // SAFETY: `self` stays borrowed, and the guard does not touch the elements.
        (elements.map_or(&mut [], |elements| unsafe { &mut *elements }), self.guard(stream))
    }
}

impl<T> Drop for PinnedBuffer<T> {
    fn drop(&mut self) {
        let tickets = if forked() { Vec::new() } else { self.conflicts(Access::Write) };
        if !tickets.is_empty()
            && let Err(error) = self.owned.free(Users { tickets, ..Users::default() })
        {
            self.owned.hold().payload.report(error);
        }
    }
}

impl<T> fmt::Debug for PinnedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PinnedBuffer {{ address: {:#x}, len: {} }}", self.owned.address(), self.len)
    }
}
