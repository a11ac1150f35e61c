//! The type of every function and field. The compiler checks this file, and nothing in it runs.
//!
//! Each generic function has exactly the bounds of release 0.1, so a stricter bound fails here.

#![allow(dead_code, reason = "compiling these functions is the test")]
#![allow(clippy::type_complexity, reason = "the types are the subject")]

use std::ops::{Range, RangeBounds};
use std::panic::Location;
use std::path::PathBuf;
use std::sync::Arc;

use cudarc::driver::sys::{CUdeviceptr, CUresult, CUstream};
use cudarc::driver::{
    CudaContext, CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, HostSlice, ValidAsZeroBits,
};
#[allow(
    unused_imports,
    reason = "the macro can be expanded only where cudarc links the driver"
)]
use cuslab::interpose;
use cuslab::{
    Backing, Buffer, Builder, DeviceHeap, Error, Holder, Holders, ManagedBuffer, ManagedPool,
    OutOfMemory, PinnedBuffer, PinnedPool, Pool, Region, RegionState, Shortage, Snapshot, Stats,
    Strategy, StreamPool, StreamStats, View, ViewMut, Zeroing,
};

type Result<T = ()> = std::result::Result<T, Error>;
type Context = Arc<CudaContext>;
type Stream = Arc<CudaStream>;

fn builder<P, F>()
where
    P: Into<PathBuf>,
    F: Fn(&OutOfMemory) -> bool + Send + Sync + 'static,
{
    let _: fn(Builder, Strategy) -> Builder = Builder::strategy;
    let _: fn(Builder, Backing) -> Builder = Builder::backing;
    let _: fn(Builder, usize) -> Builder = Builder::reserve;
    let _: fn(Builder, usize) -> Builder = Builder::limit;
    let _: fn(Builder, f64) -> Builder = Builder::slack;
    let _: fn(Builder, usize) -> Builder = Builder::alignment;
    let _: fn(Builder, Zeroing) -> Builder = Builder::zeroing;
    let _: fn(Builder, usize) -> Builder = Builder::child_launches;
    let _: fn(Builder, bool) -> Builder = Builder::fence_every_free;
    let _: fn(Builder, F) -> Builder = Builder::on_out_of_memory;
    let _: fn(Builder, P) -> Builder = Builder::record;
    let _: fn(Builder, bool) -> Builder = Builder::track;
    let _: fn(Builder, bool) -> Builder = Builder::guards;
    let _: fn(Builder, bool) -> Builder = Builder::pass_through;
    let _: fn(Builder, &Context) -> Result<Pool> = Builder::build;
    let _: fn(Builder, usize) -> Result<Pool> = Builder::open;
    let _: fn(Builder, &Context) -> Result<PinnedPool> = Builder::build_pinned;
    let _: fn(Builder, &Context) -> Result<ManagedPool> = Builder::build_managed;
}

fn pool() {
    let _: fn(usize) -> Result<&'static Pool> = cuslab::global;
    let _: fn(&Context) -> Result<Pool> = Pool::new;
    let _: fn(usize) -> Result<Pool> = Pool::open;
    let _: fn() -> Builder = Pool::builder;
    let _: fn(&Pool) -> &Context = Pool::context;
    let _: fn(&Pool, &Stream) -> StreamPool = Pool::on;
    let _: fn(&Pool) -> Result<usize> = Pool::trim;
    let _: fn(&Pool, &Context) -> Result = Pool::share_with;
    let _: fn(&Pool) -> Stats = Pool::stats;
    let _: fn(&Pool) -> Snapshot = Pool::snapshot;
    let _: fn(&Pool) -> Holders = Pool::holders;
    let _: fn(&Pool) -> Result = Pool::check;
    let _: unsafe fn(&Pool, usize, usize, CUstream) -> Result<CUdeviceptr> = Pool::alloc_raw;
    let _: unsafe fn(&Pool, CUdeviceptr, CUstream) -> Result = Pool::free_raw;
    let _: unsafe fn(&Pool, CUdeviceptr, CUstream) -> Result = Pool::record_stream_raw;
}

fn stream_pool<Any, T, Z, H, D>()
where
    T: DeviceRepr,
    Z: DeviceRepr + ValidAsZeroBits,
    H: HostSlice<T> + ?Sized,
    D: DevicePtr<T>,
{
    let _: fn(&StreamPool) -> &Stream = StreamPool::stream;
    let _: fn(&StreamPool, &str) -> StreamPool = StreamPool::labeled;
    let _: unsafe fn(&StreamPool, usize) -> Result<Buffer<T>> = StreamPool::alloc::<T>;
    let _: unsafe fn(&StreamPool, usize, usize) -> Result<Buffer<T>> =
        StreamPool::alloc_aligned::<T>;
    let _: fn(&StreamPool, usize) -> Result<Buffer<Z>> = StreamPool::alloc_zeros::<Z>;
    let _: fn(&StreamPool, &H) -> Result<Buffer<T>> = StreamPool::clone_htod::<T, H>;
    let _: fn(&StreamPool, &D) -> Result<Buffer<T>> = StreamPool::clone_dtod::<T, D>;
    let _: unsafe fn(&StreamPool, CUdeviceptr, usize) -> Result<Buffer<Any>> =
        StreamPool::from_raw::<Any>;
}

/// The methods of everything that a device can read.
macro_rules! readable {
    ($type:ty) => {
        let _: fn(&$type) -> usize = <$type>::len;
        let _: fn(&$type) -> bool = <$type>::is_empty;
        let _: fn(&$type) -> usize = <$type>::num_bytes;
        let _: for<'s> fn(&'s $type) -> &'s Stream = <$type>::stream;
        let _: fn(&$type, &Stream) -> Result = <$type>::record_stream;
    };
}

/// The methods of everything that a device can write.
macro_rules! writable {
    ($type:ty) => {
        readable!($type);
        let _: for<'s> fn(&'s $type) -> View<'s, T> = <$type>::as_view;
        let _: for<'s> fn(&'s mut $type) -> ViewMut<'s, T> = <$type>::as_view_mut;
        let _: for<'s> fn(&'s $type, R) -> View<'s, T> = <$type>::slice;
        let _: for<'s> fn(&'s mut $type, R) -> ViewMut<'s, T> = <$type>::slice_mut;
        let _: for<'s> fn(&'s $type, R) -> Option<View<'s, T>> = <$type>::try_slice;
        let _: for<'s> fn(&'s mut $type, R) -> Option<ViewMut<'s, T>> = <$type>::try_slice_mut;
        let _: for<'s> fn(&'s $type, usize) -> Two<View<'s, T>> = <$type>::split_at;
        let _: for<'s> fn(&'s mut $type, usize) -> Two<ViewMut<'s, T>> = <$type>::split_at_mut;
        let _: for<'s> fn(&'s $type, usize) -> Option<Two<View<'s, T>>> = <$type>::try_split_at;
        let _: for<'s> fn(&'s mut $type, usize) -> Option<Two<ViewMut<'s, T>>> =
            <$type>::try_split_at_mut;
        let _: for<'s> unsafe fn(&'s $type, usize) -> Option<View<'s, S>> = <$type>::transmute::<S>;
        let _: for<'s> unsafe fn(&'s mut $type, usize) -> Option<ViewMut<'s, S>> =
            <$type>::transmute_mut::<S>;
    };
}

type Two<T> = (T, T);

fn buffer<T, S, R: RangeBounds<usize>, Plain: DeviceRepr>() {
    writable!(Buffer<T>);
    let _: fn(&Buffer<T>) -> &Context = Buffer::context;
    let _: fn(&Buffer<T>) -> usize = Buffer::ordinal;
    let _: fn(Buffer<T>) -> Result<CUdeviceptr> = Buffer::into_raw;
    let _: fn(&Buffer<Plain>) -> Result<Buffer<Plain>> = Buffer::try_clone;
}

/// The parts of a shared view live as long as the buffer's borrow, and not only as the view does.
fn views<'a, T, S, R: RangeBounds<usize>>(_: View<'a, T>) {
    writable!(ViewMut<'a, T>);
    readable!(View<'a, T>);
    let _: fn(&View<'a, T>, R) -> View<'a, T> = View::slice;
    let _: fn(&View<'a, T>, R) -> Option<View<'a, T>> = View::try_slice;
    let _: fn(&View<'a, T>, usize) -> Two<View<'a, T>> = View::split_at;
    let _: fn(&View<'a, T>, usize) -> Option<Two<View<'a, T>>> = View::try_split_at;
    let _: unsafe fn(&View<'a, T>, usize) -> Option<View<'a, S>> = View::transmute::<S>;
}

fn a_borrow_may_be_shortened<'short, 'long: 'short, T>(
    views: (View<'long, &'long T>, ViewMut<'long, T>),
    pinned: PinnedBuffer<&'long T>,
) -> ((View<'short, &'short T>, ViewMut<'short, T>), PinnedBuffer<&'short T>) {
    (views, pinned)
}

fn a_borrow_ends_at_the_last_use_of_its_view<T>(mut buffer: Buffer<T>) -> Buffer<T> {
    let _shared = buffer.as_view();
    let _exclusive = buffer.as_view_mut();
    buffer
}

fn pinned_pool<T, Z, C, D>()
where
    T: DeviceRepr,
    Z: DeviceRepr + ValidAsZeroBits,
    C: DeviceRepr + Copy,
    D: DevicePtrMut<C>,
{
    let _: fn(&Context) -> Result<PinnedPool> = PinnedPool::new;
    let _: unsafe fn(&PinnedPool, usize) -> Result<PinnedBuffer<T>> = PinnedPool::alloc::<T>;
    let _: fn(&PinnedPool, usize) -> Result<PinnedBuffer<Z>> = PinnedPool::alloc_zeros::<Z>;
    let _: fn(&PinnedPool, &[C]) -> Result<PinnedBuffer<C>> = PinnedPool::clone_from_slice::<C>;
    let _: fn(&PinnedPool, &Stream, &[C], &mut D) -> Result = PinnedPool::upload::<C>;
    let _: fn(&PinnedPool) -> Result<usize> = PinnedPool::trim;
    let _: fn(&PinnedPool) -> Stats = PinnedPool::stats;
}

fn pinned_buffer<T, From: DevicePtr<T>, To: DevicePtrMut<T>>() {
    let _: fn(&PinnedBuffer<T>) -> usize = PinnedBuffer::len;
    let _: fn(&PinnedBuffer<T>) -> bool = PinnedBuffer::is_empty;
    let _: fn(&PinnedBuffer<T>) -> usize = PinnedBuffer::num_bytes;
    let _: fn(&PinnedBuffer<T>) -> Result<&[T]> = PinnedBuffer::as_slice;
    let _: fn(&mut PinnedBuffer<T>) -> Result<&mut [T]> = PinnedBuffer::as_mut_slice;
    let _: fn(&PinnedBuffer<T>, &Stream, &mut To) -> Result = PinnedBuffer::copy_to_device;
    let _: fn(&mut PinnedBuffer<T>, &Stream, &From) -> Result = PinnedBuffer::copy_from_device;
}

fn managed_pool<T: DeviceRepr, Z: DeviceRepr + ValidAsZeroBits, C: DeviceRepr + Copy>() {
    let _: fn(&Context) -> Result<ManagedPool> = ManagedPool::new;
    let _: unsafe fn(&ManagedPool, &Stream, usize) -> Result<ManagedBuffer<T>> =
        ManagedPool::alloc::<T>;
    let _: fn(&ManagedPool, &Stream, usize) -> Result<ManagedBuffer<Z>> =
        ManagedPool::alloc_zeros::<Z>;
    let _: fn(&ManagedPool, &Stream, &[C]) -> Result<ManagedBuffer<C>> =
        ManagedPool::clone_from_slice::<C>;
    let _: fn(&ManagedPool) -> Result<usize> = ManagedPool::trim;
    let _: fn(&ManagedPool) -> Stats = ManagedPool::stats;
}

fn managed_buffer<T, S, R, Shared, Sent>()
where
    R: RangeBounds<usize>,
    Shared: DeviceRepr + Sync,
    Sent: DeviceRepr + Send,
{
    writable!(ManagedBuffer<T>);
    let _: fn(&ManagedBuffer<T>) -> Result = ManagedBuffer::prefetch_to_device;
    let _: fn(&ManagedBuffer<T>) -> Result = ManagedBuffer::prefetch_to_host;
    let _: unsafe fn(&ManagedBuffer<Shared>) -> Result<&[Shared]> = ManagedBuffer::as_slice;
    let _: unsafe fn(&mut ManagedBuffer<Sent>) -> Result<&mut [Sent]> = ManagedBuffer::as_mut_slice;
}

fn device_heap() {
    const _: &str = DeviceHeap::HEADER;
    let _: fn(&StreamPool, usize) -> Result<DeviceHeap> = DeviceHeap::new;
    let _: fn(&DeviceHeap) -> Result<u64> = DeviceHeap::failures;
    let _: fn(&DeviceHeap) -> Result<u64> = DeviceHeap::live_blocks;
    let _: fn(&DeviceHeap, &Stream) -> Result = DeviceHeap::record_stream;
}

/// Each field is moved out of its struct, which also shows that the struct has no `Drop`.
macro_rules! fields {
    ($($struct:ident { $($field:ident: $type:ty,)* })*) => {
        fn fields() {
            $($(let _: fn($struct) -> $type = |value| value.$field;)*)*
        }
    };
}

fields! {
    Stats {
        live_bytes: usize,
        peak_live_bytes: usize,
        pending_bytes: usize,
        peak_pending_bytes: usize,
        cached_bytes: usize,
        peak_cached_bytes: usize,
        held_bytes: usize,
        peak_held_bytes: usize,
        largest_free_block: usize,
        allocations: u64,
        driver_allocations: u64,
        driver_frees: u64,
        page_moves: u64,
        fences: u64,
    }
    StreamStats {
        stream: u64,
        stats: Stats,
    }
    Region {
        address: u64,
        len: usize,
        state: RegionState,
    }
    Snapshot {
        stats: Stats,
        streams: Vec<StreamStats>,
        slabs: Vec<Range<u64>>,
        regions: Vec<Region>,
    }
    OutOfMemory {
        cause: Shortage,
        requested_bytes: usize,
        live_bytes: usize,
        pending_bytes: usize,
        cached_bytes: usize,
        held_bytes: usize,
        largest_free_block: usize,
        limit: Option<usize>,
        device_free_bytes: Option<usize>,
        holders: Holders,
    }
    Holder {
        site: &'static Location<'static>,
        label: Option<String>,
        blocks: usize,
        bytes: usize,
    }
}

fn variants(error: Error) {
    const _: [Strategy; 3] = [Strategy::FirstFit, Strategy::Buddy, Strategy::Caching];
    const _: [Backing; 3] = [Backing::Auto, Backing::Mapped, Backing::Slabs];
    const _: [Zeroing; 2] = [Zeroing::Memset, Zeroing::CopyEngine];
    const _: [Shortage; 3] = [Shortage::Limit, Shortage::Device, Shortage::Fragmentation];
    const _: [RegionState; 3] = [RegionState::Live, RegionState::Pending, RegionState::Cached];

    let _: fn(Box<OutOfMemory>) -> Error = Error::OutOfMemory;
    let _: [fn(String) -> Error; 4] =
        [Error::InvalidArgument, Error::Unsupported, Error::Overrun, Error::Recording];
    if let Error::Driver { call, code, .. } = error {
        let _: (&'static str, CUresult) = (call, code);
    }
}
