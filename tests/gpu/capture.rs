//! A capture in global mode is destroyed by many driver calls from any thread. It survives a pool's.

use std::slice;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUgraphInstantiate_flags_enum;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
use cuslab::{Backing, Error, Pool};

use crate::rig::{Block, KIB, MIB, Result, Rig, each, ensure};

const STALL: Duration = Duration::from_millis(30);

/// Runs each step of a test beside a capture of its own, and notes the steps that break theirs.
struct Bystander<'a> {
    rig: &'a Rig,
    stream: Arc<CudaStream>,
    broken: Vec<String>,
}

impl<'a> Bystander<'a> {
    fn watch(rig: &'a Rig, steps: impl FnOnce(&mut Self) -> Result) -> Result {
        let mut bystander = Self { rig, stream: rig.context.new_stream()?, broken: Vec::new() };
        let (result, broken) = (steps(&mut bystander), bystander.broken);
        ensure!(result.is_ok() && broken.is_empty(), "broke the capture: {broken:?}; {result:?}");
        Ok(())
    }

    fn step<T>(&mut self, name: &str, step: impl FnOnce() -> Result<T>) -> Result<T> {
        let (rig, stream) = (self.rig, &self.stream);
        let ((begun, has_begun), (stepping, has_stepped)) =
            (mpsc::channel(), mpsc::channel::<()>());
        let capture = move || -> Result {
            stream.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL)?;
            // Only captured: this graph is never launched.
            rig.stall(stream, Duration::ZERO)?;
            begun.send(())?;
            let _ = has_stepped.recv();
            let graph = stream.end_capture(CUgraphInstantiate_flags_enum(0))?;
            Ok(graph.map(drop).ok_or("there is no graph")?)
        };
        let (result, captured) = std::thread::scope(|scope| {
            let (capture, stepping) = (scope.spawn(capture), stepping);
            let result = has_begun.recv().map_err(Into::into).and_then(|()| step());
            // An error from a drop waits in the context, where the other thread would find it.
            let reported = rig.context.check_err();
            drop(stepping);
            let result = result.and_then(|value| Ok(reported.map(|()| value)?));
            (result, capture.join().expect("the thread does not panic"))
        });
        self.broken.extend(captured.err().map(|error| format!("{name} ({error})")));
        result.map_err(|error| format!("{name} failed: {error}").into())
    }
}

fn device_steps(beside: &mut Bystander, backing: Backing) -> Result {
    let rig = beside.rig;
    let (a, b) = (rig.context.new_stream()?, rig.context.new_stream()?);
    let settings = Pool::builder().backing(backing).reserve(4 * MIB).limit(64 * MIB);
    let pool = beside.step("building", || Ok(settings.build(&rig.context)?))?;
    let (on_a, on_b) = beside.step("meeting streams", || Ok((pool.on(&a), pool.on(&b))))?;
    let used = |gpu: &cuslab::StreamPool, bytes| -> Result<Block> {
        let mut block = Block::typed(gpu, bytes)?;
        rig.fill(gpu.stream(), slice::from_mut(&mut block), 1, Duration::ZERO)?;
        Ok(block)
    };

    let small = beside.step("allocating", || used(&on_a, KIB))?;
    beside.step("freeing", || small.free(&pool, &a))?;
    let large = beside.step("growing", || used(&on_a, 40 * MIB))?;
    beside.step("taking a busy stream's block", || {
        let _stall = rig.stall(&a, STALL)?;
        drop(large);
        used(&on_b, 40 * MIB).map(drop)
    })?;
    rig.context.synchronize()?;
    beside.step("taking an idle stream's block", || used(&on_a, 40 * MIB).map(drop))?;
    rig.context.synchronize()?;
    beside.step("trimming", || {
        ensure!(pool.trim()? >= 40 * MIB, "too little went back: {}", pool.stats());
        Ok(())
    })?;

    let mut blocks: Vec<_> = (0..12).map(|_| used(&on_a, 4 * MIB)).collect::<Result<_>>()?;
    if backing == Backing::Mapped {
        beside.step("waiting for pages and moving them", || {
            let (_stall, mut keep) = (rig.stall(&a, STALL)?, false);
            blocks.retain(|_| {
                keep = !keep;
                keep
            });
            used(&on_b, 36 * MIB)?;
            ensure!(pool.stats().page_moves > 0, "no page moved: {}", pool.stats());
            Ok(())
        })?;
    }
    beside.step("running out of memory", || {
        let refused = matches!(Block::typed(&on_b, 60 * MIB), Err(Error::OutOfMemory(_)));
        ensure!(refused, "the request was not refused");
        Ok(())
    })?;
    beside.step("reading statistics", || Ok((pool.stats(), pool.snapshot())))?;
    beside.step("dropping", || {
        let _stall = rig.stall(&a, STALL)?;
        drop((blocks, on_a, on_b, pool));
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_capture_survives_a_device_pool() -> Result {
    let rig = Rig::new()?;
    each([Backing::Mapped, Backing::Slabs], |&backing| {
        Bystander::watch(&rig, |beside| device_steps(beside, backing))
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_capture_survives_raw_streams_that_fence_every_free() -> Result {
    let rig = Rig::new()?;
    let stream = rig.context.new_stream()?;
    let pool = Pool::builder().fence_every_free(true).build(&rig.context)?;
    Bystander::watch(&rig, |beside| {
        let churn = |_| Block::raw(&pool, &stream, KIB)?.free(&pool, &stream);
        beside.step("allocating and freeing", || (0..1000).try_for_each(churn))?;
        stream.synchronize()?;
        beside.step("trimming", || Ok(pool.trim()?))?;
        ensure!(pool.stats().held_bytes == 0, "too little went back: {}", pool.stats());
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_capture_survives_a_pinned_pool() -> Result {
    let rig = Rig::new()?;
    let stream = rig.context.new_stream()?;
    let mut device = stream.alloc_zeros::<u8>(6 * MIB)?;
    Bystander::watch(&rig, |beside| {
        let settings = Pool::builder().limit(8 * MIB);
        let pool = beside.step("building", || Ok(settings.build_pinned(&rig.context)?))?;
        let mut host =
            beside.step("growing", || Ok(pool.clone_from_slice(&vec![7u8; 6 * MIB])?))?;
        beside.step("waiting for a copy", || {
            let _stall = rig.stall(&stream, STALL)?;
            host.copy_to_device(&stream, &mut device)?;
            Ok(host.as_mut_slice().map(drop)?)
        })?;
        let mut host = beside.step("freeing in mid-copy and allocating at the limit", || {
            let _stall = rig.stall(&stream, STALL)?;
            host.copy_to_device(&stream, &mut device)?;
            drop(host);
            Ok(pool.alloc_zeros::<u8>(6 * MIB)?)
        })?;
        beside.step("downloading", || {
            host.copy_from_device(&stream, &device)?;
            ensure!(host.as_slice()?.iter().all(|&byte| byte == 7), "the upload was overwritten");
            Ok(())
        })?;
        beside.step("trimming", || {
            drop(host);
            ensure!(pool.trim()? >= 6 * MIB, "too little went back: {}", pool.stats());
            Ok(())
        })?;
        beside.step("reading statistics", || Ok(pool.stats()))?;
        beside.step("dropping", || {
            let _stall = rig.stall(&stream, STALL)?;
            pool.upload(&stream, &[1; KIB], &mut device)?;
            drop(pool);
            Ok(())
        })
    })
}
