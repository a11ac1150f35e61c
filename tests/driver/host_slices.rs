//! Plain slices in cudarc's copies. cudarc waits for none of them, and a copy of one that points into
//! a pinned buffer goes on after the call has returned.

use cudarc::driver::{DevicePtr, DevicePtrMut};
use cuslab::{PinnedBuffer, PinnedPool, Pool};

use crate::rig::*;

/// These fail. `docs/guarantees.md` tells users how to avoid both faults.
mod beyond_reach {
    macro_rules! unseen_copies {
        ($($name:ident),* $(,)?) => {$(
            tests!(@one StandIn $name
                #[ignore = "cudarc 0.19.10 does not tell the owner of a plain slice that it copies it"]);
        )*};
    }

    unseen_copies! {
        a_write_waits_for_an_upload_of_a_plain_slice_to_a_buffer,
        a_write_waits_for_an_upload_of_a_plain_slice_to_a_cuda_slice,
        a_freed_block_waits_for_an_upload_of_a_plain_slice_to_a_buffer,
        a_freed_block_waits_for_an_upload_of_a_plain_slice_to_a_cuda_slice,
        a_read_waits_for_a_download_of_a_buffer_to_a_plain_slice,
        a_read_waits_for_a_download_of_a_cuda_slice_to_a_plain_slice,
        a_write_waits_for_a_download_of_a_buffer_to_a_plain_slice,
        a_write_waits_for_a_download_of_a_cuda_slice_to_a_plain_slice,
        a_freed_block_waits_for_a_download_of_a_buffer_to_a_plain_slice,
        a_freed_block_waits_for_a_download_of_a_cuda_slice_to_a_plain_slice,
    }

    tests!(@one StandIn a_download_into_a_longer_slice_reads_only_the_buffer
        #[ignore = "cudarc 0.19.10 copies the host slice's length, and does not tell the buffer"]);
}

/// What is on the device's side of a copy.
enum Device {
    Buffer,
    CudaSlice,
}

#[derive(Clone, Copy)]
enum Direction {
    Upload,
    Download,
}

/// What the host does next, with a buffer that holds ones once the copy has finished.
type Next = fn(&Rig, &PinnedPool, PinnedBuffer<u8>) -> Outcome;

fn read(rig: &Rig, _: &PinnedPool, host: PinnedBuffer<u8>) -> Outcome {
    rig.host_check(host.as_slice()?, 1);
    Ok(())
}

fn write(rig: &Rig, _: &PinnedPool, mut host: PinnedBuffer<u8>) -> Outcome {
    rig.host_fill(host.as_mut_slice()?, 9);
    Ok(())
}

fn reuse(rig: &Rig, pinned: &PinnedPool, host: PinnedBuffer<u8>) -> Outcome {
    drop(host);
    write(rig, pinned, pinned.alloc_zeros(KIB)?)
}

/// Copies ones behind a stall, between `device` and a plain slice of a pool's only block.
fn copy_then(
    rig: &Rig,
    mut device: impl DevicePtr<u8> + DevicePtrMut<u8>,
    direction: Direction,
    next: Next,
) -> Outcome {
    let (stream, pinned) =
        (device.stream().clone(), Pool::builder().limit(KIB).build_pinned(&rig.ctx)?);
    let byte = u8::from(matches!(direction, Direction::Upload));
    let mut host = pinned.clone_from_slice(&[byte; KIB])?;
    stream.memcpy_htod(&[1 - byte; KIB], &mut device)?;
    rig.stall(&stream)?;
    match direction {
        Direction::Upload => stream.memcpy_htod(host.as_slice()?, &mut device)?,
        Direction::Download => stream.memcpy_dtoh(&device, host.as_mut_slice()?)?,
    }
    next(rig, &pinned, host)?;
    rig.check_raw(&stream, address(&device), KIB, 1)?;
    rig.verify()
}

/// cudarc orders streams only once the last of these exists.
fn on_each_stream(rig: &Rig, device: Device, direction: Direction, next: Next) -> Outcome {
    let on = |stream: Stream| match device {
        Device::Buffer => {
            copy_then(rig, uninit(&Pool::new(&rig.ctx)?.on(&stream), KIB)?, direction, next)
        }
        Device::CudaSlice => copy_then(rig, stream.alloc_zeros(KIB)?, direction, next),
    };
    on(rig.ctx.default_stream())?;
    on(rig.ctx.per_thread_stream())?;
    on(rig.ctx.new_stream()?)
}

fn a_write_waits_for_an_upload_of_a_plain_slice_to_a_buffer(rig: &Rig) -> Outcome {
    on_each_stream(rig, Device::Buffer, Direction::Upload, write)
}

fn a_write_waits_for_an_upload_of_a_plain_slice_to_a_cuda_slice(rig: &Rig) -> Outcome {
    on_each_stream(rig, Device::CudaSlice, Direction::Upload, write)
}

fn a_freed_block_waits_for_an_upload_of_a_plain_slice_to_a_buffer(rig: &Rig) -> Outcome {
    on_each_stream(rig, Device::Buffer, Direction::Upload, reuse)
}

fn a_freed_block_waits_for_an_upload_of_a_plain_slice_to_a_cuda_slice(rig: &Rig) -> Outcome {
    on_each_stream(rig, Device::CudaSlice, Direction::Upload, reuse)
}

fn a_read_waits_for_a_download_of_a_buffer_to_a_plain_slice(rig: &Rig) -> Outcome {
    on_each_stream(rig, Device::Buffer, Direction::Download, read)
}

fn a_read_waits_for_a_download_of_a_cuda_slice_to_a_plain_slice(rig: &Rig) -> Outcome {
    on_each_stream(rig, Device::CudaSlice, Direction::Download, read)
}

fn a_write_waits_for_a_download_of_a_buffer_to_a_plain_slice(rig: &Rig) -> Outcome {
    on_each_stream(rig, Device::Buffer, Direction::Download, write)
}

fn a_write_waits_for_a_download_of_a_cuda_slice_to_a_plain_slice(rig: &Rig) -> Outcome {
    on_each_stream(rig, Device::CudaSlice, Direction::Download, write)
}

fn a_freed_block_waits_for_a_download_of_a_buffer_to_a_plain_slice(rig: &Rig) -> Outcome {
    on_each_stream(rig, Device::Buffer, Direction::Download, reuse)
}

fn a_freed_block_waits_for_a_download_of_a_cuda_slice_to_a_plain_slice(rig: &Rig) -> Outcome {
    on_each_stream(rig, Device::CudaSlice, Direction::Download, reuse)
}

fn a_download_into_a_longer_slice_reads_only_the_buffer(rig: &Rig) -> Outcome {
    let stream = rig.ctx.default_stream();
    let gpu = Pool::new(&rig.ctx)?.on(&stream);
    drop(gpu.clone_htod(&[9u8; 256])?);
    let (short, mut host) = (gpu.clone_htod(&[1u8])?, [0u8; 8]);
    let copied = stream.memcpy_dtoh(&short, &mut host).and_then(|()| stream.synchronize());
    assert_eq!(host[1..], [0; 7], "the copy gave {copied:?}");
    Ok(())
}
