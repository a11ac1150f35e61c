//! Buffers that change their length in place.

use cudarc::driver::{DeviceRepr, ValidAsZeroBits};

use super::lengths::byte_count;
use super::{Buffer, StreamPool};
use crate::bridge::{Call, Memory};
use crate::error::Result;
use crate::pool::{growable, retrying};

impl StreamPool {
    /// An empty buffer that can grow to `max_len` elements with no copy and no change of address.
    ///
    /// It reserves only addresses, so `max_len` may exceed the limit and the device's memory. The buffer
    /// takes the pool's memory as it grows, in pages of 2 MiB. A graph that uses it stays valid, and
    /// keeps the pages that the buffer gives up.
    ///
    /// ```no_run
    /// # fn main() -> cuslab::Result<()> {
    /// # let pool = cuslab::Pool::open(0)?;
    /// # let gpu = pool.on(&pool.context().default_stream());
    /// let mut cache = gpu.growable::<f32>(1 << 30)?;
    /// cache.resize_zeros(4096)?;
    /// gpu.stream().memcpy_htod(&[1.0; 4096], &mut cache)?;
    /// cache.resize_zeros(1 << 20)?; // the first 4,096 elements stay where they are
    /// cache.truncate(4096)?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// It fails if the device cannot map pages or reserve that many addresses, during a capture on
    /// this stream, and while the pool sleeps.
    pub fn growable<T: DeviceRepr>(&self, max_len: usize) -> Result<Buffer<T>> {
        Ok(Buffer::new(Memory::in_place(growable::alloc(&self.0, byte_count::<T>(max_len)?)?), 0))
    }
}

impl<T> Buffer<T> {
    /// The most elements that it can have. That is its length, unless it is [growable](StreamPool::growable).
    pub fn max_len(&self) -> usize {
        self.memory.most().map_or(self.len(), |most| most as usize / size_of::<T>().max(1))
    }

    /// Shortens a [growable](StreamPool::growable) buffer to at most `len` elements. The pages that it no
    /// longer needs go back to the pool as after a drop, so they are reused only after the buffer's queued work.
    ///
    /// # Errors
    /// It fails, and changes nothing, if the buffer is not growable or its stream is capturing.
    #[track_caller]
    pub fn truncate(&mut self, len: usize) -> Result<()> {
        // SAFETY: it adds no element.
        unsafe { self.resize(len.min(self.len())) }
    }

    /// Gives a [growable](StreamPool::growable) buffer `len` elements, and zeroes the new ones on its stream.
    ///
    /// # Errors
    /// It fails as [`Self::resize`] does, and if the zeroing cannot be queued. The length then stays as it was.
    #[track_caller]
    pub fn resize_zeros(&mut self, len: usize) -> Result<()>
    where
        T: DeviceRepr + ValidAsZeroBits,
    {
        let gpu = self.gpu();
        retrying!(gpu.0.core, self.try_resize_zeros(&gpu, len))
    }

    #[track_caller]
    fn try_resize_zeros(&mut self, gpu: &StreamPool, len: usize) -> Result<()> {
        let (before, (_call, is_aside)) =
            (self.len(), Call::at_home(&*gpu.0.core.driver, gpu.0.name.handle)?);
        let _on_stream = (!is_aside).then(|| gpu.call()).transpose()?;
        // SAFETY: the new elements are zeroed below, or else cut off again.
        unsafe { self.resize(len) }?;
        if len <= before {
            return Ok(());
        }
        let first = before * size_of::<T>();
        let zeroed = match is_aside {
            true => self.memory.zero_aside(first as u64, (self.num_bytes() - first) as u64),
            false => gpu.zero_from(self, first),
        };
        zeroed.inspect_err(|_| {
            // If the pages cannot go now, they go with the next change or the drop.
            let _ = self.truncate(before);
            self.len = before;
        })
    }

    /// Gives a [growable](StreamPool::growable) buffer `len` elements. It shrinks as with [`Self::truncate`].
    ///
    /// Any stream may use the new elements at once. If you cut elements off and add them again, they may be
    /// the same memory, so order new work on them after the earlier work, as for any write. In a pool at its
    /// limit, growth makes the host wait for the work on freed memory.
    ///
    /// # Errors
    /// It fails, and changes nothing, if the buffer is not growable, if `len` exceeds [`Self::max_len`], if
    /// the pool has no memory for it or is asleep, and during a capture on the buffer's stream.
    ///
    /// # Safety
    /// The new elements are whatever their memory last held. Write them before reading them.
    #[track_caller]
    pub unsafe fn resize(&mut self, len: usize) -> Result<()> {
        let size = byte_count::<T>(len)?;
        if size != self.num_bytes() as u64 {
            self.memory.resize(size)?;
        }
        self.len = len;
        Ok(())
    }
}
