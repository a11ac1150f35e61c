//! The traits of every type. The compiler checks this file, and nothing in it runs.

#![allow(dead_code, reason = "compiling these functions is the test")]

use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::ops::Deref;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::str::FromStr;

use cudarc::driver::{
    DevicePtr, DevicePtrMut, DeviceSlice, DriverError, HostSlice, LaunchArgs, PushKernelArg,
};
use cuslab::{
    Backing, Buffer, Builder, DeviceHeap, Error, Holder, Holders, ManagedBuffer, ManagedPool,
    OutOfMemory, PinnedBuffer, PinnedPool, Pool, Region, RegionState, Shortage, Snapshot, Stats,
    Strategy, StreamPool, StreamStats, View, ViewMut, Zeroing,
};

/// Requires the bounds of each type in the list. They may name an element type `E`, which is `T`.
macro_rules! implement {
    ([$($type:ty),*] with T: $($bounds:tt)*) => {{
        fn check<E, X: $($bounds)*>() {}
        $(check::<T, $type>();)*
    }};
    ([$($type:ty),*]: $($bounds:tt)*) => {{
        fn check<X: $($bounds)*>() {}
        $(check::<$type>();)*
    }};
}

fn handles() {
    implement!([Pool, StreamPool, PinnedPool, ManagedPool, Builder]:
        Clone + Debug + Send + Sync + Unpin + 'static);
    implement!([DeviceHeap, cuslab::Finished]: Debug + Send + Sync + Unpin + 'static);
    implement!([Pool, StreamPool, PinnedPool, Buffer<f32>, PinnedBuffer<f32>]: UnwindSafe + RefUnwindSafe);
    implement!([Builder]: Default + FromStr<Err = Error>);
}

fn values() {
    implement!([
        Backing, Error, Holder, Holders, OutOfMemory, Region, RegionState, Shortage, Snapshot,
        Stats, Strategy, StreamStats, Zeroing
    ]: Clone + Debug + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + 'static);
    implement!([Backing, RegionState, Shortage, Strategy, Zeroing]: Copy + Eq);
    implement!([Backing, Holders, Snapshot, Stats, Strategy, Zeroing]: Default);
    implement!([Error, Holders, OutOfMemory, Snapshot, Stats, Strategy]: Display);
    implement!([Stats]: Eq);
    implement!([Strategy]: Hash + FromStr<Err = Error>);
    implement!([Holders]: Deref<Target = [Holder]>);
    implement!([Error]: std::error::Error + From<DriverError>);
    implement!([DriverError]: From<Error>);
}

/// These hold for every element type, even one that cannot leave its thread.
fn device_buffers<T>() {
    implement!([Buffer<T>, ManagedBuffer<T>, View<'_, T>, ViewMut<'_, T>] with T:
        DeviceSlice<E> + DevicePtr<E> + Debug + Send + Sync + Unpin);
    implement!([Buffer<T>, ManagedBuffer<T>, ViewMut<'_, T>] with T: DevicePtrMut<E>);
    implement!([View<'_, T>]: Clone);
}

fn pinned_buffers<T, Sent: Send, Shared: Sync, Movable: Unpin>() {
    implement!([PinnedBuffer<T>] with T: HostSlice<E> + Debug);
    implement!([PinnedBuffer<Sent>]: Send);
    implement!([PinnedBuffer<Shared>]: Sync);
    implement!([PinnedBuffer<Movable>]: Unpin);
}

fn kernel_arguments<'launch, 'borrow: 'launch, 'view: 'borrow, T: 'borrow>() {
    fn check<'a, Argument>()
    where
        LaunchArgs<'a>: PushKernelArg<Argument>,
    {
    }
    check::<'launch, &'borrow Buffer<T>>();
    check::<'launch, &'borrow mut Buffer<T>>();
    check::<'launch, &'borrow ManagedBuffer<T>>();
    check::<'launch, &'borrow mut ManagedBuffer<T>>();
    check::<'launch, &'borrow View<'view, T>>();
    check::<'launch, &'borrow ViewMut<'view, T>>();
    check::<'launch, &'borrow mut ViewMut<'view, T>>();
    check::<'launch, &'borrow DeviceHeap>();
}
