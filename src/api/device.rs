//! The buffer of device memory.

use std::marker::PhantomData;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaContext, DeviceRepr};

use super::view::{readable, writable};
use super::{View, ViewMut};
use crate::bridge::{Memory, Slot};
use crate::error::{Error, Result};
use crate::sync::{Arc, OnceLock};

/// Device memory from a [`Pool`](crate::Pool): cuslab's `CudaSlice`.
///
/// Allocate one from a [`StreamPool`](crate::StreamPool). It works as a kernel argument, and wherever cudarc takes a
/// `DevicePtr` or `DevicePtrMut`. Dropping it does not wait for the device: the pool orders the block's next
/// owner after the work that used it. Kernels on other streams may need [`record_stream`](Self::record_stream).
///
/// ```no_run
/// use cudarc::driver::{CudaFunction, LaunchConfig, PushKernelArg};
///
/// fn run(gpu: &cuslab::StreamPool, kernel: &CudaFunction) -> cuslab::Result<Vec<f32>> {
///     let (stream, grid) = (gpu.stream(), LaunchConfig::for_num_elems(1024));
///     let x = gpu.clone_htod(&[1.0f32; 1024])?;
///     let mut y = gpu.alloc_zeros::<f32>(1024)?;
///     // SAFETY: the kernel reads 1,024 floats from its first argument, and writes them to its second.
///     unsafe { stream.launch_builder(kernel).arg(&x).arg(&mut y).launch(grid) }?;
///     Ok(stream.clone_dtoh(&y.slice(..16))?)
/// }
/// ```
///
/// A [`Graph`](crate::Graph) keeps the blocks that it uses, so a buffer may be dropped before its graph. Using a
/// buffer in a capture makes the host wait for its work from before the capture.
///
/// # Mistakes that do not compile
///
/// A buffer cannot become a `CudaSlice`, whose drop would hand the pool's memory to the driver:
/// ```compile_fail,E0277
/// fn free(buffer: cuslab::Buffer<f32>) -> cudarc::driver::CudaSlice<f32> {
///     buffer.into()
/// }
/// ```
/// A view cannot outlive its buffer, and two mutable views cannot overlap:
/// ```compile_fail,E0505
/// fn dangle(buffer: cuslab::Buffer<f32>) -> usize {
///     let view = buffer.as_view();
///     drop(buffer);
///     view.len()
/// }
/// ```
/// ```compile_fail,E0499
/// fn alias(mut buffer: cuslab::Buffer<f32>) -> usize {
///     let (a, b) = (buffer.slice_mut(0..2), buffer.slice_mut(1..3));
///     a.len() + b.len()
/// }
/// ```
/// A shared view cannot be written, and a buffer cannot be dropped before the launch that names it:
/// ```compile_fail,E0277
/// fn write(buffer: &cuslab::Buffer<f32>) {
///     let _ = buffer.stream().memset_zeros(&mut buffer.as_view());
/// }
/// ```
/// ```compile_fail,E0505
/// use cudarc::driver::*;
/// fn early(stream: &CudaStream, kernel: &CudaFunction, buffer: cuslab::Buffer<f32>) {
///     let mut launch = stream.launch_builder(kernel);
///     launch.arg(&buffer);
///     drop(buffer);
///     let _ = unsafe { launch.launch(LaunchConfig::for_num_elems(1)) };
/// }
/// ```
/// Safe code cannot read what a block's last owner left:
/// ```compile_fail,E0133
/// fn peek(gpu: &cuslab::StreamPool) {
///     let _ = gpu.alloc::<f32>(1);
/// }
/// ```
pub struct Buffer<T> {
    pub(super) memory: Memory,
    /// A kernel argument points here.
    address: u64,
    pub(super) len: usize,
    slot: OnceLock<Box<Slot>>,
    elements: PhantomData<fn(T) -> T>,
}

impl<T> Buffer<T> {
    #[inline(always)]
    pub(super) fn new(memory: Memory, len: usize) -> Self {
        Self {
            address: memory.address(),
            memory,
            len,
            slot: OnceLock::new(),
            elements: PhantomData,
        }
    }

    /// The context of the buffer's stream.
    pub fn context(&self) -> &Arc<CudaContext> {
        self.stream().context()
    }

    /// The ordinal of the buffer's device.
    pub fn ordinal(&self) -> usize {
        self.context().ordinal()
    }

    /// Turns the buffer into a raw block, and returns its address. Free the block with
    /// [`Pool::free_raw`](crate::Pool::free_raw), or turn it back with [`StreamPool::from_raw`](crate::StreamPool::from_raw). Never pass it
    /// to the driver's free.
    ///
    /// The buffer's stream first waits for the work that cudarc has ordered on the buffer. If that stream cannot
    /// wait, as during a capture, the host does.
    ///
    /// # Errors
    /// It fails with [`Error::Driver`] if that wait fails. The buffer is then freed.
    pub fn into_raw(self) -> Result<CUdeviceptr> {
        self.memory.into_raw()
    }

    /// `len` bytes from byte `start`, both in bounds.
    pub(super) fn bytes_mut(&mut self, start: usize, len: usize) -> ViewMut<'_, u8> {
        self.memory.reunite();
        View::new(&self.memory, self.address + start as u64, len).exclusive()
    }

    #[inline(always)]
    pub(super) fn parts(&self) -> (&Memory, &u64, usize) {
        (&self.memory, &self.address, self.len)
    }

    pub(super) fn slot(&self) -> &Slot {
        self.slot.get_or_init(Box::default)
    }

    #[inline(always)]
    pub(super) fn parts_mut<'s>(
        &'s mut self,
    ) -> (&'s Memory, &'s u64, impl FnOnce() -> &'s mut Slot) {
        let Self { memory, address, slot, .. } = self;
        memory.reunite();
        let filled = |slot: &'s mut OnceLock<Box<Slot>>| {
            slot.get_or_init(Box::default);
            &mut **slot.get_mut().expect("it was just initialised")
        };
        (memory, address, move || filled(slot))
    }
}

/// # Panics
/// Like `CudaSlice` and `Vec`, it panics if there is no memory. [`Buffer::try_clone`] returns the error.
impl<T: DeviceRepr> Clone for Buffer<T> {
    #[track_caller]
    fn clone(&self) -> Self {
        self.try_clone().expect("a buffer could not be cloned")
    }
}

/// See [`Buffer::to_vec`].
impl<T: DeviceRepr> TryFrom<Buffer<T>> for Vec<T> {
    type Error = Error;

    fn try_from(buffer: Buffer<T>) -> Result<Self> {
        buffer.to_vec()
    }
}

readable!(Buffer, parts);
writable!(Buffer, parts);
