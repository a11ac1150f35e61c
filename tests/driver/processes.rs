//! Passing a buffer through a socket. Two pools of one process play both parts, which only the stand-in
//! allows. `examples/share.rs` has two processes.

use std::io::{IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use cudarc::driver::DeviceRepr;
use cuslab::{Backing, Buffer, Error, Pool, Shortage, StreamPool};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use crate::hooks;
use crate::rig::*;

tests! {
    anywhere: [a_dropped_exportable_buffer_goes_back_to_the_driver, only_an_exportable_buffer_can_be_exported, what_is_no_export_is_refused],
    stand_in: [
        both_sides_have_the_same_bytes_and_either_may_go_first,
        the_importer_waits_for_the_work_before_the_export,
        the_importer_sees_nothing_of_earlier_buffers,
        an_import_needs_room_under_the_limit_and_none_on_the_device,
        other_elements_are_refused,
        a_buffer_that_is_shorter_than_its_block_keeps_its_length,
        a_length_beyond_the_block_is_refused,
        an_export_is_stale_if_its_process_ends_before_its_work,
        a_shared_buffer_stays_on_the_device_during_a_sleep,
        many_exports_leave_nothing_behind,
    ],
}

fn a_dropped_exportable_buffer_goes_back_to_the_driver(rig: &Rig) -> Outcome {
    let ([stream], pool) = (rig.streams(), Pool::builder().exportable(true).build(&rig.ctx)?);
    let gpu = pool.on(&stream);
    gpu.alloc_zeros::<u8>(KIB)?;
    stream.synchronize()?;
    let held = pool.stats().held_bytes;
    drop(gpu.alloc_exportable::<u8>(32 * MIB)?);
    // On a GPU, the fence of the drop may take a moment.
    eventually(|| uninit(&gpu, KIB).is_ok() && pool.stats().held_bytes == held);

    let busy = gpu.alloc_exportable::<u8>(32 * MIB)?;
    rig.stall(&stream)?;
    rig.check(&stream, &busy, 0)?;
    drop(busy);
    assert!(rig.is_busy(&stream) && pool.stats().held_bytes > held);
    stream.synchronize()?;
    uninit(&gpu, KIB)?;
    assert_eq!(pool.stats().held_bytes, held);
    Ok(())
}

struct Sides {
    exporter: StreamPool,
    importer: StreamPool,
    sockets: (UnixStream, UnixStream),
}

impl Sides {
    fn new(rig: &Rig) -> Outcome<Self> {
        let [a, b] = rig.streams();
        let exporter = Pool::builder().exportable(true).build(&rig.ctx)?.on(&a);
        Ok(Self { exporter, importer: Pool::new(&rig.ctx)?.on(&b), sockets: UnixStream::pair()? })
    }

    fn export<T>(&self, buffer: &Buffer<T>) -> cuslab::Result<()> {
        // SAFETY: the elements are integers, and the tests order the two sides.
        unsafe { buffer.export(&self.sockets.0) }
    }

    fn import<T: DeviceRepr>(&self) -> cuslab::Result<Buffer<T>> {
        // SAFETY: as above.
        unsafe { self.importer.import(&self.sockets.1) }
    }

    /// On the stand-in, work runs only when somebody waits for it.
    fn pass(&self, buffer: &Buffer<u8>) -> cuslab::Result<Buffer<u8>> {
        self.export(buffer)?;
        hooks::advance_all();
        self.import()
    }

    /// Takes the waiting message, lets `change` edit its bytes and its link, and sends it again.
    fn tamper(&self, change: impl FnOnce(&mut [u8], &mut OwnedFd)) -> Outcome {
        let (mut bytes, mut space) = ([0; 256], [MaybeUninit::uninit(); 64]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let parts = &mut [IoSliceMut::new(&mut bytes)];
        let len = recvmsg(&self.sockets.1, parts, &mut control, RecvFlags::empty())?.bytes;
        let mut owned: Vec<OwnedFd> = match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(rights)) => rights.collect(),
            _ => panic!("the message has no descriptors"),
        };
        change(&mut bytes, &mut owned[1]);

        let (borrowed, mut space) =
            ([0, 1].map(|at| owned[at].as_fd()), [MaybeUninit::uninit(); 64]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&borrowed));
        sendmsg(&self.sockets.0, &[IoSlice::new(&bytes[..len])], &mut control, SendFlags::empty())?;
        Ok(())
    }
}

#[track_caller]
fn assert_says<T>(result: cuslab::Result<T>, part: &str) {
    let text = result.map(drop).unwrap_err().to_string();
    assert!(text.contains(part), "{text}");
}

fn only_an_exportable_buffer_can_be_exported(rig: &Rig) -> Outcome {
    let sides = Sides::new(rig)?;
    let gpu = &sides.exporter;
    let mut growable = gpu.growable::<u8>(MIB)?;
    growable.resize_zeros(KIB)?;
    for buffer in [uninit(gpu, 2 * MIB)?, growable, gpu.alloc_exportable(0)?] {
        assert_says(sides.export(&buffer), "only a buffer from `alloc_exportable`");
    }
    let mut buffer = gpu.alloc_exportable::<u8>(KIB)?;
    assert_says(buffer.truncate(1), "only a buffer from `growable`");
    assert_says(sides.importer.alloc_exportable::<u8>(KIB), "the setting `exportable`");
    let slabs = Pool::builder().exportable(true).backing(Backing::Slabs);
    assert_says(slabs.build(&rig.ctx), "exportable");
    assert_says("exportable=on".parse::<cuslab::Builder>()?.build_pinned(&rig.ctx), "exportable");
    Ok(())
}

fn what_is_no_export_is_refused(rig: &Rig) -> Outcome {
    let mut sides = Sides::new(rig)?;
    sides.sockets.0.write_all(b"GET / HTTP/1.1\r\n\r\n")?;
    assert_says(sides.import::<u8>(), "the message is no export of cuslab's");
    sides.sockets.0.write_all(&[b"cuslab\0\x01".as_slice(), &[1; 88]].concat())?;
    assert_says(sides.import::<u8>(), "without its file descriptors");
    sides.sockets.0.shutdown(std::net::Shutdown::Both)?;
    assert_says(sides.import::<u8>(), "the socket was closed");
    let refusal = sides.export(&sides.exporter.alloc_exportable::<u8>(KIB)?);
    assert!(matches!(refusal, Err(Error::Sharing(_))), "{refusal:?}");
    assert_eq!(sides.importer.pool().stats().held_bytes, 0);
    Ok(())
}

fn both_sides_have_the_same_bytes_and_either_may_go_first(rig: &Rig) -> Outcome {
    for is_exporter_first in [true, false] {
        let sides = Sides::new(rig)?;
        let own = sides.exporter.alloc_exportable::<u8>(3 * MIB)?;
        let mut imported = sides.pass(&own)?;
        assert_eq!((imported.len(), sides.importer.pool().stats().live_bytes), (3 * MIB, 3 * MIB));
        rig.fill(sides.importer.stream(), &mut imported, 1)?;
        rig.verify()?;

        let (gone, kept, gpu) = match is_exporter_first {
            true => (own, imported, &sides.exporter),
            false => (imported, own, &sides.importer),
        };
        drop(gone);
        rig.verify()?;
        rig.fill(gpu.stream(), &mut uninit(gpu, 4 * MIB)?, 2)?;
        rig.fill(sides.exporter.stream(), &mut sides.exporter.alloc_exportable(3 * MIB)?, 3)?;
        rig.verify()?;
        drop(sides);
        rig.check(kept.stream(), &kept, 1)?;
    }
    Ok(())
}

fn the_importer_waits_for_the_work_before_the_export(rig: &Rig) -> Outcome {
    let (sides, [writer]) = (Sides::new(rig)?, rig.streams());
    let mut own = sides.exporter.alloc_exportable::<u8>(KIB)?;
    rig.fill(&writer, &mut own, 1)?;
    sides.export(&own)?;
    assert!(rig.is_busy(&writer), "the export has waited");
    std::thread::scope(|scope| {
        let importer = scope.spawn(|| sides.import::<u8>());
        eventually(|| sides.importer.pool().stats().live_bytes > 0);
        std::thread::sleep(std::time::Duration::from_millis(20));
        assert!(!importer.is_finished());
        hooks::advance_all();
        rig.check(sides.importer.stream(), &importer.join().unwrap()?, 1)?;
        rig.verify()
    })
}

fn the_importer_sees_nothing_of_earlier_buffers(rig: &Rig) -> Outcome {
    let sides = Sides::new(rig)?;
    let gpu = &sides.exporter;
    rig.fill(gpu.stream(), &mut uninit(gpu, 2 * MIB)?, 1)?;
    rig.fill(gpu.stream(), &mut gpu.alloc_exportable(2 * MIB)?, 1)?;
    rig.verify()?;
    let own = gpu.alloc_exportable::<u8>(100)?;
    let mut neighbour = uninit(gpu, 100)?;
    rig.fill(gpu.stream(), &mut neighbour, 1)?;
    let imported = sides.pass(&own)?;
    rig.check_raw(sides.importer.stream(), address(&imported), 2 * MIB, 0)?;
    rig.verify()
}

fn an_import_needs_room_under_the_limit_and_none_on_the_device(rig: &Rig) -> Outcome {
    let sides = Sides::new(rig)?;
    let own = sides.exporter.alloc_exportable::<u8>(8 * MIB)?;
    let free = rig.ctx.mem_get_info()?.0;
    let _tenant = Pool::builder().reserve(free - free % (2 * MIB)).build(&rig.ctx)?;
    sides.importer.pool().set_limit(Some(6 * MIB))?;
    let Err(Error::OutOfMemory(details)) = sides.pass(&own) else { panic!("it fits") };
    assert_eq!(details.cause, Shortage::Limit);
    sides.importer.pool().set_limit(None)?;
    assert_eq!(sides.pass(&own)?.len(), 8 * MIB);
    Ok(())
}

fn other_elements_are_refused(rig: &Rig) -> Outcome {
    let sides = Sides::new(rig)?;
    let own = sides.exporter.alloc_exportable::<u32>(10)?;
    sides.export(&own).and_then(|()| sides.export(&own))?;
    hooks::advance_all();
    assert_says(sides.import::<u64>(), "the export has elements of 4 bytes, not 8");
    assert_eq!(sides.import::<u32>()?.len(), 10);
    Ok(())
}

fn a_buffer_that_is_shorter_than_its_block_keeps_its_length(rig: &Rig) -> Outcome {
    let sides = Sides::new(rig)?;
    let block = sides.exporter.alloc_exportable::<u8>(6 * MIB)?.into_raw()?;
    // SAFETY: any bytes are valid, and the buffer is the block's only owner.
    let mut own = unsafe { sides.exporter.from_raw::<u8>(block, KIB) }?;
    rig.fill(sides.exporter.stream(), &mut own, 1)?;
    let imported = sides.pass(&own)?;
    assert_eq!(imported.len(), KIB);
    rig.check(sides.importer.stream(), &imported, 1)?;
    rig.verify()
}

fn a_length_beyond_the_block_is_refused(rig: &Rig) -> Outcome {
    let sides = Sides::new(rig)?;
    let own = sides.exporter.alloc_exportable::<u32>(10)?;
    for len in [11, 1 << 62, u64::MAX] {
        sides.export(&own)?;
        sides.tamper(|bytes, _| bytes[16..24].copy_from_slice(&len.to_le_bytes()))?;
        assert_says(sides.import::<u32>(), "more elements than fit");
    }
    Ok(())
}

/// An exporter's end shows as the end of its link.
fn an_export_is_stale_if_its_process_ends_before_its_work(rig: &Rig) -> Outcome {
    for is_importer_waiting in [false, true] {
        let sides = Sides::new(rig)?;
        let mut own = sides.exporter.alloc_exportable::<u8>(KIB)?;
        rig.fill(sides.exporter.stream(), &mut own, 1)?;
        sides.export(&own)?;
        let (theirs, ours) = UnixStream::pair()?;
        sides.tamper(|_, link| *link = ours.into())?;
        let theirs = is_importer_waiting.then_some(theirs);
        std::thread::scope(|scope| {
            let importer = scope.spawn(|| sides.import::<u8>());
            if theirs.is_some() {
                eventually(|| sides.importer.pool().stats().live_bytes > 0);
                std::thread::sleep(std::time::Duration::from_millis(20));
                assert!(!importer.is_finished());
            }
            drop(theirs);
            assert_says(importer.join().unwrap(), "the export is stale");
        });
        assert_eq!(sides.importer.pool().stats().live_bytes, 0);
        rig.verify()?;
    }
    Ok(())
}

fn a_shared_buffer_stays_on_the_device_during_a_sleep(rig: &Rig) -> Outcome {
    let sides = Sides::new(rig)?;
    let (own, _other) =
        (sides.exporter.alloc_exportable::<u8>(2 * MIB)?, uninit(&sides.exporter, 8 * MIB)?);
    let mut imported = sides.pass(&own)?;
    let pool = sides.exporter.pool();
    // SAFETY: only the shared buffer is used during the sleep.
    unsafe { pool.sleep(&[]) }?;
    assert_eq!(pool.stats().held_bytes, 2 * MIB);
    rig.fill(sides.importer.stream(), &mut imported, 1)?;
    rig.verify()?;
    pool.wake()?;
    Ok(rig.check(own.stream(), &own, 1)?)
}

fn many_exports_leave_nothing_behind(rig: &Rig) -> Outcome {
    let sides = Sides::new(rig)?;
    let after = |count: usize| -> Outcome<_> {
        for _ in 0..count {
            sides.pass(&sides.exporter.alloc_exportable(MIB)?)?;
        }
        Ok((hooks::alive(), std::fs::read_dir("/proc/self/fd")?.count()))
    };
    assert_eq!(after(10)?, after(100)?);
    Ok(())
}
