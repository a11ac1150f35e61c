//! Plain slices in copies. cudarc waits for none of them, which is safe only if the driver takes them for
//! pageable memory.

use cudarc::driver::{CudaContext, DevicePtr, DevicePtrMut};
use cuslab::{DeviceHeap, Error, ManagedPool, PinnedBuffer, PinnedPool, Pool};

use crate::rig::*;

tests! {
    anywhere: [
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
        both_mappings_are_aligned_for_their_elements,
        own_copies_order_a_cuda_slice_of_another_context_value,
        a_kernel_can_use_the_pinned_address,
        a_copy_needs_a_slice_of_the_buffers_length,
        a_capture_refuses_to_copy_a_plain_slice,
        the_safe_accessors_of_managed_memory_wait_for_the_device,
    ],
    stand_in: [
        a_forked_child_has_no_pinned_memory,
        another_context_copies_a_pinned_buffer_but_cannot_capture_it,
        own_copies_order_a_cuda_slice_of_another_context,
    ],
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

fn a_kernel_can_use_the_pinned_address(rig: &Rig) -> Outcome {
    let ([stream], pinned) = (rig.streams(), PinnedPool::new(&rig.ctx)?);
    let mut host = pinned.alloc_zeros::<u8>(KIB)?;
    rig.fill_raw(&stream, host.slice_mut(1..).as_mut_ptr()? as u64, KIB - 1, 7)?;
    stream.synchronize()?;
    assert_eq!(host.as_slice()?[..2], [0, 7]);
    host.as_mut_slice()?.fill(8);
    rig.check_raw(&stream, host.as_ptr()? as u64, KIB, 8)?;
    rig.verify()
}

fn both_mappings_are_aligned_for_their_elements(rig: &Rig) -> Outcome {
    #[repr(align(65536))]
    #[derive(Clone, Copy)]
    struct Aligned(u8);
    // SAFETY: it is plain data.
    unsafe impl cudarc::driver::DeviceRepr for Aligned {}
    let pools =
        [PinnedPool::new(&rig.ctx)?, Pool::builder().limit(300 * KIB).build_pinned(&rig.ctx)?];
    for pinned in pools {
        let host = pinned.clone_from_slice(&[Aligned(7)])?;
        assert!(host.as_ptr()?.is_aligned() && host.as_slice()?.as_ptr().is_aligned());
        assert_eq!(host.as_slice()?[0].0, 7);
    }
    Ok(())
}

fn copy_cuda_slices_of(rig: &Rig, context: &std::sync::Arc<CudaContext>) -> Outcome {
    let (gpu, home) = (Pool::new(&rig.ctx)?.on(&rig.ctx.default_stream()), context.new_stream()?);
    let mut host = PinnedPool::new(&rig.ctx)?.clone_from_slice(&[1u8; KIB])?;
    host.copy_from_device(gpu.stream(), &home.alloc_zeros::<u8>(KIB)?)?;
    let (mut read, copy) = ([1u8; KIB], gpu.clone_dtod(&home.alloc_zeros::<u8>(KIB)?)?);
    gpu.download(&home.alloc_zeros::<u8>(KIB)?, &mut read)?;
    assert_eq!([host.to_vec()?, copy.to_vec()?, read.to_vec()], [[0; KIB]; 3]);
    Ok(())
}

fn own_copies_order_a_cuda_slice_of_another_context_value(rig: &Rig) -> Outcome {
    copy_cuda_slices_of(rig, &CudaContext::new(0)?)
}

fn own_copies_order_a_cuda_slice_of_another_context(rig: &Rig) -> Outcome {
    copy_cuda_slices_of(rig, &CudaContext::new(1)?)
}

fn another_context_copies_a_pinned_buffer_but_cannot_capture_it(rig: &Rig) -> Outcome {
    let ([stream], second) = (rig.streams(), CudaContext::new(1)?);
    let (gpu, far) =
        (Pool::new(&rig.ctx)?.on(&stream), Pool::new(&second)?.on(&second.new_stream()?));
    let (mut host, ones) =
        (PinnedPool::new(&rig.ctx)?.alloc_zeros::<u8>(KIB)?, gpu.clone_htod(&[1u8; KIB])?);
    let (graph, ()) = gpu.capture(|| host.copy_from_device(&stream, &ones))?;
    graph.launch()?;
    assert_eq!(far.stream().clone_dtoh(&far.stream().clone_htod(&host)?)?, [1; KIB]);
    let mut target = far.alloc_zeros::<u8>(KIB)?;
    assert!(far.capture(|| far.stream().memcpy_htod(&host, &mut target)).is_err());
    crate::strictness::assert_violation("cuStreamSynchronize");
    Ok(())
}

fn is_refused<T>(result: cuslab::Result<T>) -> bool {
    matches!(result, Err(Error::InvalidArgument(_)))
}

fn a_copy_needs_a_slice_of_the_buffers_length(rig: &Rig) -> Outcome {
    let gpu = Pool::new(&rig.ctx)?.on(&rig.ctx.default_stream());
    drop(gpu.clone_htod(&[9u8; 256])?);
    let (mut short, mut host) = (gpu.clone_htod(&[1u8; 2])?, [0u8; 8]);
    let mut pinned = PinnedPool::new(&rig.ctx)?.alloc_zeros::<u8>(2)?;
    let mut managed = ManagedPool::new(&rig.ctx)?.alloc_zeros::<u8>(gpu.stream(), 2)?;
    for slice in [0..0, 0..1, 0..8].map(|range| host[range].to_vec()).iter_mut() {
        assert!(
            is_refused(gpu.download(&short, slice)) && is_refused(gpu.upload(slice, &mut short))
        );
        assert!(
            is_refused(pinned.copy_to_slice(slice)) && is_refused(pinned.copy_from_slice(slice))
        );
        assert!(
            is_refused(managed.copy_to_slice(slice)) && is_refused(managed.copy_from_slice(slice))
        );
    }
    gpu.upload(&[2], &mut short.slice_mut(1..))?;
    gpu.download(&short, &mut host[..2])?;
    assert_eq!(host, [1, 2, 0, 0, 0, 0, 0, 0]);
    Ok(())
}

fn a_capture_refuses_to_copy_a_plain_slice(rig: &Rig) -> Outcome {
    let [stream] = rig.streams();
    let gpu = Pool::new(&rig.ctx)?.on(&stream);
    let (mut older, heap) = (gpu.clone_htod(&[1u8; KIB])?, DeviceHeap::new(&gpu, MIB)?);
    let (graph, copy) = gpu.capture(|| {
        assert!(is_refused(gpu.clone_htod(&vec![2u8; KIB])));
        assert!(is_refused(gpu.upload(&[2; KIB], &mut older)));
        assert!(is_refused(gpu.download(&older, &mut [0; KIB])));
        assert!(is_refused(older.to_vec()) && is_refused(Vec::try_from(older.clone())));
        assert!(is_refused(DeviceHeap::new(&gpu, MIB)) && is_refused(heap.failures()));
        older.try_clone()
    })?;
    graph.launch()?;
    assert_eq!(copy.to_vec()?, [1; KIB]);
    Ok(())
}

fn the_safe_accessors_of_managed_memory_wait_for_the_device(rig: &Rig) -> Outcome {
    let ([home, other], managed) = (rig.streams(), ManagedPool::new(&rig.ctx)?);
    let (mut host, mut read) = (managed.clone_from_slice(&home, &[1u8; KIB])?, [0; KIB]);
    rig.stall(&other)?;
    let copy = Pool::new(&rig.ctx)?.on(&other).clone_dtod(&host)?;
    host.copy_from_slice(&[2; KIB])?;
    assert!(!rig.is_busy(&other));
    rig.stall(&other)?;
    other.memcpy_dtod(&copy, &mut host)?;
    host.copy_to_slice(&mut read)?;
    assert!(!rig.is_busy(&other) && read == [1; KIB]);
    Ok(())
}

fn a_forked_child_has_no_pinned_memory(rig: &Rig) -> Outcome {
    let host = PinnedPool::new(&rig.ctx)?.alloc_zeros::<u8>(KIB)?;
    let maps = std::fs::read_to_string("/proc/self/smaps")?;
    for address in [host.as_slice()?.as_ptr().addr(), host.as_ptr()?.addr()] {
        let holds_it = |line: &str| {
            let range = line.split(' ').next().and_then(|range| range.split_once('-'));
            let parse = |bound| usize::from_str_radix(bound, 16).unwrap_or(0);
            range.is_some_and(|(start, end)| (parse(start)..parse(end)).contains(&address))
        };
        let flags =
            maps.lines().skip_while(|it| !holds_it(it)).find(|it| it.starts_with("VmFlags"));
        assert!(flags.is_some_and(|flags| flags.contains(" dc")), "{flags:?}");
    }
    Ok(())
}
