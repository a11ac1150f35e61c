//! While cudarc keeps an error, it skips its own records and waits. The pool's safety may not rest
//! on them, whether the program takes the error before its next step or after it.

use cudarc::driver::{CudaSlice, DevicePtr, DevicePtrMut};
use cuslab::{Error, ManagedPool, PinnedBuffer, PinnedPool, Pool};

use crate::corners::one_block;
use crate::graphs::{begin, end};
use crate::hooks;
use crate::rig::*;

tests! {
    anywhere: [],
    stand_in: [
        a_free_waits_for_a_copy_from_a_failing_slice,
        a_free_waits_for_a_copy_to_a_failing_slice,
        the_host_waits_for_a_managed_copy_from_a_failing_slice,
        the_host_waits_for_a_managed_copy_to_a_failing_slice,
        a_freed_managed_block_waits_for_a_copy_from_a_failing_slice,
        a_freed_managed_block_waits_for_a_copy_to_a_failing_slice,
        the_host_waits_for_a_pinned_copy_from_a_failing_slice,
        the_host_waits_for_a_pinned_copy_to_a_failing_slice,
        a_freed_pinned_block_waits_for_a_copy_from_a_failing_slice,
        a_freed_pinned_block_waits_for_a_copy_to_a_failing_slice,
        an_upload_whose_wait_fails_gives_an_error_or_the_right_bytes,
    ],
}

/// The part that the failing slice has in a copy.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Source,
    Destination,
}

/// A slice of ones that a graph wrote. cudarc cannot wait for its events, so a copy with it goes
/// ahead and leaves an error in the context.
struct Failing {
    slice: CudaSlice<u8>,
    role: Role,
    /// Whether the program takes the error right after the copy.
    takes_the_error: bool,
}

impl Failing {
    /// Runs `body` with the error left in place, and again with the error taken.
    fn each_way(rig: &Rig, role: Role, body: impl Fn(&mut Self) -> Outcome) -> Outcome {
        for takes_the_error in [false, true] {
            let [stream] = rig.streams();
            // SAFETY: the graph writes every byte.
            let mut slice = unsafe { stream.alloc::<u8>(KIB) }?;
            begin(&stream)?;
            rig.fill(&stream, &mut slice, 1)?;
            end(&stream)?.launch()?;
            rig.verify()?;
            drop(slice.device_ptr(&stream));
            assert!(rig.ctx.check_err().is_err(), "cudarc could wait for the slice");
            rig.stall(&stream)?;
            // The slice's own drop leaves an error too.
            let outcome = body(&mut Self { slice, role, takes_the_error });
            forget_error(rig);
            outcome?;
            rig.verify()?;
        }
        Ok(())
    }

    fn copy<B>(&mut self, rig: &Rig, buffer: &mut B) -> Outcome
    where
        B: DevicePtr<u8> + DevicePtrMut<u8>,
    {
        let stream = self.slice.stream().clone();
        match self.role {
            Role::Source => stream.memcpy_dtod(&self.slice, buffer)?,
            Role::Destination => stream.memcpy_dtod(buffer, &mut self.slice)?,
        }
        self.after_the_copy(rig);
        Ok(())
    }

    fn copy_pinned(&mut self, rig: &Rig, host: &mut PinnedBuffer<u8>) -> Outcome {
        let stream = self.slice.stream().clone();
        match self.role {
            Role::Source => stream.memcpy_dtoh(&self.slice, host)?,
            Role::Destination => stream.memcpy_htod(host, &mut self.slice)?,
        }
        self.after_the_copy(rig);
        Ok(())
    }

    fn after_the_copy(&self, rig: &Rig) {
        if self.takes_the_error {
            forget_error(rig);
        }
    }

    /// What a buffer of zeros holds after the copy.
    fn byte(&self) -> u8 {
        u8::from(self.role == Role::Source)
    }
}

fn forget_error(rig: &Rig) {
    let _ = rig.ctx.check_err();
}

/// Host access may fail while an error is kept, but it must work once the error is gone.
fn now_or_once_the_error_is_gone(
    rig: &Rig,
    mut access: impl FnMut() -> Result<(), Error>,
) -> Outcome {
    Ok(access().or_else(|_| {
        forget_error(rig);
        access()
    })?)
}

fn a_free_waits(rig: &Rig, role: Role) -> Outcome {
    Failing::each_way(rig, role, |failing| {
        let gpu = one_block(rig, &rig.ctx.new_stream()?)?;
        let mut buffer = gpu.alloc_zeros::<u8>(KIB)?;
        failing.copy(rig, &mut buffer)?;
        drop(buffer);
        forget_error(rig);
        Ok(rig.fill(gpu.stream(), &mut uninit(&gpu, KIB)?, 9)?)
    })
}

fn a_free_waits_for_a_copy_from_a_failing_slice(rig: &Rig) -> Outcome {
    a_free_waits(rig, Role::Source)
}

fn a_free_waits_for_a_copy_to_a_failing_slice(rig: &Rig) -> Outcome {
    a_free_waits(rig, Role::Destination)
}

fn managed_access_waits(rig: &Rig, role: Role) -> Outcome {
    Failing::each_way(rig, role, |failing| {
        let [home] = rig.streams();
        let mut buffer = ManagedPool::new(&rig.ctx)?.alloc_zeros::<u8>(&home, KIB)?;
        home.memset_zeros(&mut buffer)?;
        failing.copy(rig, &mut buffer)?;
        let byte = failing.byte();
        now_or_once_the_error_is_gone(rig, || {
            buffer.elements().map(|all| rig.host_check(all, byte))
        })?;
        now_or_once_the_error_is_gone(rig, || {
            buffer.elements_mut().map(|all| rig.host_fill(all, 9))
        })
    })
}

fn the_host_waits_for_a_managed_copy_from_a_failing_slice(rig: &Rig) -> Outcome {
    managed_access_waits(rig, Role::Source)
}

fn the_host_waits_for_a_managed_copy_to_a_failing_slice(rig: &Rig) -> Outcome {
    managed_access_waits(rig, Role::Destination)
}

fn a_managed_free_waits(rig: &Rig, role: Role) -> Outcome {
    Failing::each_way(rig, role, |failing| {
        let ([home], managed) =
            (rig.streams(), Pool::builder().limit(MIB).build_managed(&rig.ctx)?);
        let mut buffer = managed.alloc_zeros::<u8>(&home, MIB)?;
        failing.copy(rig, &mut buffer.slice_mut(..KIB))?;
        drop(buffer);
        forget_error(rig);
        rig.host_fill(managed.alloc_zeros::<u8>(&home, MIB)?.elements_mut()?, 9);
        Ok(())
    })
}

fn a_freed_managed_block_waits_for_a_copy_from_a_failing_slice(rig: &Rig) -> Outcome {
    a_managed_free_waits(rig, Role::Source)
}

fn a_freed_managed_block_waits_for_a_copy_to_a_failing_slice(rig: &Rig) -> Outcome {
    a_managed_free_waits(rig, Role::Destination)
}

fn pinned_access_waits(rig: &Rig, role: Role) -> Outcome {
    Failing::each_way(rig, role, |failing| {
        let mut host = PinnedPool::new(&rig.ctx)?.alloc_zeros::<u8>(KIB)?;
        failing.copy_pinned(rig, &mut host)?;
        let byte = failing.byte();
        now_or_once_the_error_is_gone(rig, || {
            host.as_slice().map(|all| rig.host_check(all, byte))
        })?;
        now_or_once_the_error_is_gone(rig, || host.as_mut_slice().map(|all| rig.host_fill(all, 9)))
    })
}

fn the_host_waits_for_a_pinned_copy_from_a_failing_slice(rig: &Rig) -> Outcome {
    pinned_access_waits(rig, Role::Source)
}

fn the_host_waits_for_a_pinned_copy_to_a_failing_slice(rig: &Rig) -> Outcome {
    pinned_access_waits(rig, Role::Destination)
}

fn a_pinned_free_waits(rig: &Rig, role: Role) -> Outcome {
    Failing::each_way(rig, role, |failing| {
        let pinned = Pool::builder().limit(KIB).build_pinned(&rig.ctx)?;
        failing.copy_pinned(rig, &mut pinned.alloc_zeros(KIB)?)?;
        forget_error(rig);
        rig.host_fill(pinned.alloc_zeros::<u8>(KIB)?.as_mut_slice()?, 9);
        Ok(())
    })
}

fn a_freed_pinned_block_waits_for_a_copy_from_a_failing_slice(rig: &Rig) -> Outcome {
    a_pinned_free_waits(rig, Role::Source)
}

fn a_freed_pinned_block_waits_for_a_copy_to_a_failing_slice(rig: &Rig) -> Outcome {
    a_pinned_free_waits(rig, Role::Destination)
}

/// The upload has to wait for the download that fills its source.
fn an_upload_whose_wait_fails_gives_an_error_or_the_right_bytes(rig: &Rig) -> Outcome {
    for stream in [rig.ctx.default_stream(), rig.ctx.new_stream()?] {
        for call in [c"cuEventSynchronize", c"cuEventQuery", c"cuStreamSynchronize"] {
            let gpu = Pool::new(&rig.ctx)?.on(&stream);
            let mut host = PinnedPool::new(&rig.ctx)?.alloc_zeros::<u8>(KIB)?;
            let ones = gpu.clone_htod(&[1u8; KIB])?;
            drop(gpu.clone_htod(&[9u8; KIB])?);
            host.copy_from_device(&stream, &ones)?;
            hooks::fail(call, 0, false);
            let uploaded = gpu.clone_htod(&host);
            hooks::heal();
            forget_error(rig);
            if let Ok(uploaded) = uploaded {
                assert_eq!(stream.clone_dtoh(&uploaded.slice(..4))?, [1; 4], "{call:?} failed");
            }
            rig.verify()?;
        }
    }
    Ok(())
}
