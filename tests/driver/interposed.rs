//! The functions that `interpose!` puts in place of the driver's, called directly.
//! `tests/takeover/conformance.cpp` compares their answers with those of a real driver.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, result};

use crate::hooks;
use crate::rig::*;
use crate::shapes::assert_held_within_the_budget;

tests! {
    anywhere: [
        results_that_outlive_their_streams_hold_what_one_needs,
        a_stream_for_each_request_holds_what_one_request_needs,
        a_plain_free_waits_for_the_device,
        a_plain_free_beside_a_capture_leaves_it_valid,
        a_capture_cannot_free_an_older_block,
        graphs_share_their_scratch,
        plain_frees_wait_again_however_a_capture_has_ended,
        an_output_can_be_freed_after_each_launch,
        the_default_pool_shows_and_trims_the_global_one,
        queries_answer_for_the_block,
    ],
    stand_in: [
        a_trim_reaches_what_a_busy_stream_has_left_unfenced,
        free_memory_includes_what_the_pool_could_give_back,
        a_limit_bounds_the_free_memory,
        a_failed_allocation_of_the_driver_is_tried_again,
        large_plain_blocks_come_from_the_pool_once_one_was_freed,
        legacy_ipc_works_with_the_setting_that_the_refusal_names,
        a_pool_of_the_program_is_left_to_the_driver,
        a_request_for_most_of_the_device_is_left_to_the_driver,
        a_capture_on_another_device_gets_no_memory_of_this_one,
        the_last_release_of_a_context_ends_its_streams,
        peer_access_covers_the_pool,
        a_reset_leaves_the_pool_usable,
        a_reset_under_live_slabs_leaves_the_device_to_the_driver,
    ],
}

const GIB: usize = 1 << 30;
const RELAXED: u32 = 2;
/// `CUmemPool_attribute`.
const THRESHOLD: u32 = 4;
const RESERVED: u32 = 5;
const RESERVED_PEAK: u32 = 6;
const USED: u32 = 7;
const USED_PEAK: u32 = 8;

/// Calls a replacement, and gives its code as an error.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {{
        expect_leaks();
        // SAFETY: the tests keep the driver function's contract, or make a mistake that it reports.
        match unsafe { cuslab::__interpose::replacements::$name($($argument),*) } {
            0 => Ok(()),
            code => Err(crate::interposed::Code(code)),
        }
    }};
}
pub(crate) use call;

#[derive(Debug, PartialEq)]
pub struct Code(pub u32);

impl std::fmt::Display for Code {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "CUDA error {}", self.0)
    }
}

impl std::error::Error for Code {}

/// A stream whose creation and destruction the interposer sees.
pub struct Seen(pub usize, Stream);

impl Seen {
    pub fn new(context: &Arc<CudaContext>) -> Outcome<Self> {
        let mut handle = 0;
        call!(cuStreamCreate(&mut handle, 1))?;
        // SAFETY: the wrapper is dropped with `self`, and is not used after the stream is destroyed.
        Ok(Self(handle, unsafe { context.wrap_borrowed_stream(handle as _) }))
    }

    pub fn alloc(&self, len: usize) -> Result<u64, Code> {
        alloc(self, len)
    }

    pub fn free(&self, block: u64) -> Result<(), Code> {
        free(self, block)
    }

    /// Returns the executable of the graph that `body` captures.
    pub fn capture(&self, body: impl FnOnce() -> Outcome) -> Outcome<usize> {
        let mut graph = 0;
        call!(cuStreamBeginCapture_v2(self.0, RELAXED))?;
        body()?;
        call!(cuStreamEndCapture(self.0, &mut graph))?;
        // SAFETY: the graph is alive until it is destroyed here.
        unsafe {
            let flags = cudarc::driver::sys::CUgraphInstantiate_flags(0);
            let executable = result::graph::instantiate(graph as _, flags)?;
            Ok(result::graph::destroy(graph as _).map(|()| executable as usize)?)
        }
    }
}

impl std::ops::Deref for Seen {
    type Target = CudaStream;

    fn deref(&self) -> &CudaStream {
        &self.1
    }
}

impl Drop for Seen {
    fn drop(&mut self) {
        call!(cuStreamDestroy_v2(self.0)).unwrap();
    }
}

fn alloc(stream: &CudaStream, len: usize) -> Result<u64, Code> {
    let mut block = 0;
    call!(cuMemAllocAsync(&mut block, len, stream.cu_stream() as usize)).map(|()| block)
}

fn free(stream: &CudaStream, block: u64) -> Result<(), Code> {
    call!(cuMemFreeAsync(block, stream.cu_stream() as usize))
}

pub fn plain(len: usize) -> Result<u64, Code> {
    let mut block = 0;
    call!(cuMemAlloc_v2(&mut block, len)).map(|()| block)
}

pub fn destroy(executable: usize) -> Outcome {
    // SAFETY: the tests destroy each executable once.
    Ok(unsafe { result::graph::exec_destroy(executable as _) }?)
}

pub fn default_pool(device: i32) -> usize {
    // SAFETY: the device exists.
    unsafe { result::device::get_default_mem_pool(device) }.unwrap() as usize
}

pub fn figure(attribute: u32) -> usize {
    let mut value = 0;
    call!(cuMemPoolGetAttribute(default_pool(0), attribute, &mut value)).unwrap();
    value as usize
}

fn set(attribute: u32, value: u64) -> Result<(), Code> {
    call!(cuMemPoolSetAttribute(default_pool(0), attribute, &raw const value as usize))
}

fn free_bytes() -> usize {
    let (mut free, mut total) = (0, 0usize);
    call!(cuMemGetInfo_v2(&mut free, &raw mut total as usize)).unwrap();
    free
}

fn stats() -> cuslab::Stats {
    cuslab::global(0).unwrap().stats()
}

fn settings(text: &str) {
    // SAFETY: a test is alone in its process.
    unsafe { std::env::set_var("CUSLAB", text) };
}

fn results_that_outlive_their_streams_hold_what_one_needs(rig: &Rig) -> Outcome {
    let [main] = rig.streams();
    for byte in 0..200 {
        let [stream] = rig.streams();
        let result = alloc(&stream, 32 * MIB)?;
        rig.fill_raw(&stream, result, KIB, byte)?;
        main.join(&stream)?;
        drop(stream);
        rig.check_raw(&main, result, KIB, byte)?;
        free(&main, result)?;
        main.synchronize()?;
    }
    assert_held_within_the_budget(rig, cuslab::global(0)?, 32 * MIB)
}

fn a_stream_for_each_request_holds_what_one_request_needs(rig: &Rig) -> Outcome {
    for _ in 0..200 {
        let stream = Seen::new(&rig.ctx)?;
        for len in [64 * KIB; 300].into_iter().chain([32 * MIB]) {
            stream.free(stream.alloc(len)?)?;
        }
        stream.synchronize()?;
    }
    assert_held_within_the_budget(rig, cuslab::global(0)?, 32 * MIB)
}

fn a_plain_free_waits_for_the_device(rig: &Rig) -> Outcome {
    let ([a, b], block) = (rig.streams(), plain(MIB)?);
    rig.stall(&a)?;
    rig.fill_raw(&a, block, KIB, 1)?;
    call!(cuMemFree_v2(block))?;
    assert!(!rig.is_busy(&a));
    assert_eq!((plain(MIB)?, block % 512), (block, 0));
    rig.fill_raw(&b, block, KIB, 2)?;
    assert_eq!([call!(cuMemFree_v2(block + 512)), free(&b, block)], [Err(Code(1)), Ok(())]);
    assert_eq!(call!(cuMemFree_v2(block)), Err(Code(1)));
    Ok(())
}

fn a_plain_free_beside_a_capture_leaves_it_valid(rig: &Rig) -> Outcome {
    let (capturing, seen, [unseen]) = (Seen::new(&rig.ctx)?, Seen::new(&rig.ctx)?, rig.streams());
    let [block, next] = [plain(4 * MIB)?, plain(KIB)?];
    rig.stall(&seen)?;
    rig.stall(&unseen)?;
    rig.fill_raw(&unseen, block, KIB, 1)?;
    let graph = capturing.capture(|| {
        call!(cuMemFree_v2(block))?;
        Ok(rig.fill_raw(&capturing, capturing.alloc(KIB)?, KIB, 2)?)
    })?;
    assert_eq!((rig.is_busy(&seen), stats().tied_bytes), (false, 4 * MIB));
    rig.fill_raw(&seen, seen.alloc(4 * MIB)?, KIB, 3)?;
    call!(cuMemFree_v2(next))?;
    assert_eq!(stats().tied_bytes, 0);
    destroy(graph)
}

fn a_capture_cannot_free_an_older_block(rig: &Rig) -> Outcome {
    let stream = Seen::new(&rig.ctx)?;
    let older = stream.alloc(KIB)?;
    let graph = stream.capture(|| {
        rig.fill_raw(&stream, older, KIB, 1)?;
        assert_eq!(stream.free(older), Err(Code(1)));
        Ok(())
    })?;
    call!(cuGraphLaunch(graph, stream.0))?;
    rig.check_raw(&stream, older, KIB, 1)?;
    stream.free(older)?;
    destroy(graph)
}

fn graphs_share_their_scratch(rig: &Rig) -> Outcome {
    let (stream, others) = (Seen::new(&rig.ctx)?, rig.streams::<3>());
    let graph = |size: u8| {
        stream.capture(|| {
            let scratch = stream.alloc(usize::from(size) * MIB)?;
            rig.fill_raw(&stream, scratch, MIB, size)?;
            rig.check_raw(&stream, scratch, MIB, size)?;
            Ok(stream.free(scratch)?)
        })
    };
    let graphs = [graph(4)?, graph(16)?, graph(8)?];
    assert_eq!(stats().held_bytes, 16 * MIB);
    for (graph, other) in graphs.into_iter().zip(&others) {
        call!(cuGraphLaunch(graph, other.cu_stream() as usize))?;
    }
    graphs.into_iter().try_for_each(destroy)
}

fn an_output_can_be_freed_after_each_launch(rig: &Rig) -> Outcome {
    let (home, reader, mut output) = (Seen::new(&rig.ctx)?, Seen::new(&rig.ctx)?, 0);
    let graph = home.capture(|| {
        output = home.alloc(4 * MIB)?;
        Ok(rig.fill_raw(&home, output, KIB, 1)?)
    })?;
    for is_last in [false, false, true] {
        call!(cuGraphLaunch(graph, home.0))?;
        home.synchronize()?;
        rig.stall(&reader)?;
        rig.check_raw(&reader, output, KIB, 1)?;
        reader.free(output)?;
        if !is_last {
            reader.synchronize()?;
        }
    }
    destroy(graph)?;
    rig.fill_raw(&home, home.alloc(4 * MIB)?, KIB, 2)?;
    Ok(())
}

fn the_default_pool_shows_and_trims_the_global_one(rig: &Rig) -> Outcome {
    let ([a, b], _plain) = (rig.streams(), plain(8 * MIB)?);
    let blocks = [alloc(&a, 1000)?, alloc(&a, 32 * MIB)?, alloc(&b, 16 * MIB)?];
    free(&a, blocks[1]).and(free(&b, blocks[2]))?;
    assert_eq!([USED, USED_PEAK].map(figure), [1000, 48 * MIB + 1000]);
    let reserved = stats().held_bytes - 8 * MIB;
    assert_eq!([RESERVED, RESERVED_PEAK].map(figure), [reserved; 2]);
    rig.ctx.synchronize()?;
    call!(cuMemPoolTrimTo(default_pool(0), 40 * MIB))?;
    assert!((40 * MIB..=reserved).contains(&figure(RESERVED)));
    call!(cuMemPoolTrimTo(default_pool(0), 0))?;
    let left = figure(RESERVED);
    assert!(left < 32 * MIB && figure(RESERVED_PEAK) == reserved);
    assert_eq!(set(USED_PEAK, 1), Err(Code(1)));
    set(USED_PEAK, 0).and(set(RESERVED_PEAK, 0))?;
    assert_eq!([USED_PEAK, RESERVED_PEAK].map(figure), [1000, left]);
    Ok(())
}

fn queries_answer_for_the_block(rig: &Rig) -> Outcome {
    let ([stream], len) = (rig.streams(), 5 * MIB + 8);
    let (context, pool) = (rig.ctx.cu_ctx() as u64, default_pool(0) as u64);
    for (block, owners) in [(plain(len)?, [context, 0]), (alloc(&stream, len)?, [0, pool])] {
        let (last, mut range) = (block + len as u64 - 1, [0; 2]);
        call!(cuMemGetAddressRange_v2(&mut range[0], &mut range[1], last))?;
        let answers = [11, 12, 1, 17].map(|attribute| {
            let mut value = 1;
            call!(cuPointerGetAttribute(&mut value, attribute, last)).map(|()| value).unwrap()
        });
        assert_eq!([&range[..], &answers].concat(), [[block, len as u64], range, owners].concat());
        call!(cuMemFree_v2(block))?;
        assert_eq!(call!(cuMemGetAddressRange_v2(&mut 0, &mut 0, block)), Err(Code(500)));
    }
    Ok(())
}

/// The stream is older than the pool.
fn a_trim_reaches_what_a_busy_stream_has_left_unfenced(rig: &Rig) -> Outcome {
    let stream = Seen::new(&rig.ctx)?;
    for _ in 0..1000 {
        stream.free(stream.alloc(16 * MIB)?)?;
    }
    assert!(stats().fences < 500);
    hooks::advance_all();
    // The first trim records the fence, which the stand-in completes only when it is told to.
    call!(cuMemPoolTrimTo(default_pool(0), 0))?;
    hooks::advance_all();
    call!(cuMemPoolTrimTo(default_pool(0), 0))?;
    assert_eq!(stats().held_bytes, 0);
    Ok(())
}

fn free_memory_includes_what_the_pool_could_give_back(rig: &Rig) -> Outcome {
    let (stream, before) = (Seen::new(&rig.ctx)?, free_bytes());
    stream.free(stream.alloc(3 * GIB)?)?;
    stream.synchronize()?;
    assert_eq!((free_bytes(), stats().held_bytes), (before, 3 * GIB));
    for threshold in [GIB, usize::MAX] {
        set(THRESHOLD, threshold as u64)?;
        assert_eq!(free_bytes(), before - threshold.min(3 * GIB));
    }
    call!(cuMemPoolTrimTo(default_pool(0), 0))?;
    assert_eq!(free_bytes(), before);
    Ok(())
}

fn a_limit_bounds_the_free_memory(_: &Rig) -> Outcome {
    settings("limit=1GiB");
    assert_eq!(free_bytes(), GIB);
    let block = plain(768 * MIB)?;
    assert_eq!((free_bytes(), plain(512 * MIB)), (256 * MIB, Err(Code(2))));
    call!(cuMemFree_v2(block))?;
    assert_eq!(free_bytes(), GIB);
    Ok(())
}

fn a_failed_allocation_of_the_driver_is_tried_again(rig: &Rig) -> Outcome {
    let (stream, mut page) = (Seen::new(&rig.ctx)?, 0u64);
    stream.free(stream.alloc(3 * GIB)?)?;
    stream.synchronize()?;
    call!(cuMemCreate(&raw mut page as usize, 14 * GIB, 0, 0))?;
    assert_eq!(stats().held_bytes, 0);
    assert_eq!(call!(cuMemCreate(&raw mut page as usize, 10 * GIB, 0, 0)), Err(Code(2)));
    Ok(())
}

fn large_plain_blocks_come_from_the_pool_once_one_was_freed(_: &Rig) -> Outcome {
    let first = plain(GIB)?;
    assert_eq!(stats().live_bytes, 0);
    call!(cuMemFree_v2(first))?;
    plain(2 * GIB).and(plain(3 * GIB))?;
    assert_eq!(stats().live_bytes, 2 * GIB);
    Ok(())
}

fn legacy_ipc_works_with_the_setting_that_the_refusal_names(_: &Rig) -> Outcome {
    let mut handle = [0u8; 64];
    assert_eq!(call!(cuIpcGetMemHandle(&raw mut handle as usize, plain(KIB)?)), Err(Code(1)));
    settings("plain=driver");
    let _other_device = CudaContext::new(1)?;
    Ok(call!(cuIpcGetMemHandle(&raw mut handle as usize, plain(KIB)?))?)
}

fn a_pool_of_the_program_is_left_to_the_driver(rig: &Rig) -> Outcome {
    let [stream] = rig.streams();
    for (pool, live) in [(0x1234, 0), (default_pool(0), KIB), (0x1234, 0)] {
        call!(cuDeviceSetMemPool(0, pool))?;
        let block = alloc(&stream, KIB)?;
        assert_eq!(stats().live_bytes, live);
        free(&stream, block)?;
    }
    Ok(())
}

fn plain_frees_wait_again_however_a_capture_has_ended(rig: &Rig) -> Outcome {
    let ([unseen], main) = (rig.streams(), Seen::new(&rig.ctx)?);
    // The pool sees this capture only on a stream that it never sees again.
    let graph = main.capture(|| {
        let side = Seen::new(&rig.ctx).map(std::mem::ManuallyDrop::new)?;
        side.join(&main)?;
        rig.fill_raw(&side, side.alloc(KIB)?, KIB, 1)?;
        Ok(main.join(&side)?)
    })?;
    call!(cuStreamBeginCapture_v2(main.0, RELAXED))?;
    drop(crate::graphs::end(&main.1)?);
    let block = plain(KIB)?;
    rig.stall(&unseen)?;
    call!(cuMemFree_v2(block))?;
    assert_eq!((rig.is_busy(&unseen), stats().allocations, stats().tied_bytes), (false, 2, 0));
    destroy(graph)
}

fn a_request_for_most_of_the_device_is_left_to_the_driver(rig: &Rig) -> Outcome {
    let [stream] = rig.streams();
    let (_, calls) = hooks::calls_in(|| {
        assert_eq!(alloc(&stream, 17 * GIB), Err(Code(2)));
        free(&stream, alloc(&stream, 15 * GIB)?)
    });
    assert_eq!(
        (calls["cuMemAllocAsync"], calls["cuMemFreeAsync"], stats().peak_held_bytes),
        (1, 1, 0)
    );
    Ok(())
}

fn a_capture_on_another_device_gets_no_memory_of_this_one(rig: &Rig) -> Outcome {
    let far = Seen::new(&CudaContext::new(1)?)?;
    let graph = far.capture(|| {
        rig.ctx.bind_to_thread()?;
        Ok(far.alloc(KIB).map(drop)?)
    })?;
    assert_eq!(stats().allocations, 0);
    destroy(graph)
}

fn the_last_release_of_a_context_ends_its_streams(_: &Rig) -> Outcome {
    let context = std::mem::ManuallyDrop::new(CudaContext::new(1)?);
    let stream = std::mem::ManuallyDrop::new(Seen::new(&context)?);
    // SAFETY: this does what the release does in a real driver, and the stream is not used again.
    unsafe { result::stream::destroy(stream.0 as _) }?;
    call!(cuDevicePrimaryCtxRelease_v2(1))?;
    Ok(alloc(&CudaContext::new(1)?.default_stream(), KIB).map(drop)?)
}

fn peer_access_covers_the_pool(rig: &Rig) -> Outcome {
    let peer = Rig::new(CudaContext::new(1)?)?;
    let (_, calls) = hooks::calls_in(|| {
        call!(cuCtxEnablePeerAccess(rig.ctx.cu_ctx() as usize, 0))?;
        rig.ctx.bind_to_thread()?;
        Outcome::Ok(plain(KIB)?)
    });
    assert_eq!(calls["cuMemSetAccess"], 2, "the new page is opened to both devices");

    peer.ctx.bind_to_thread()?;
    plain(KIB)?;
    let (granted, calls) =
        hooks::calls_in(|| call!(cuMemPoolSetAccess(default_pool(1), &[1, 0, 3], 1)));
    assert_eq!((granted, calls["cuMemSetAccess"]), (Ok(()), 1));
    Ok(())
}

/// The tests of a reset use the second device, whose context the rig does not need.
fn reset_and_reopen() -> Outcome<Arc<CudaContext>> {
    call!(cuDevicePrimaryCtxReset_v2(1))?;
    let context = CudaContext::new(1)?;
    // A reset takes all references, so no older value may release one.
    std::mem::forget(context.clone());
    Ok(context)
}

fn a_reset_leaves_the_pool_usable(_: &Rig) -> Outcome {
    let mut context = reset_and_reopen()?;
    for _ in 0..3 {
        let (busy, null) = (Seen::new(&context)?, context.default_stream());
        let [lost, kept] = [plain(64 * MIB)?, busy.alloc(KIB)?];
        busy.free(busy.alloc(4 * MIB)?).and(free(&null, alloc(&null, KIB)?))?;
        std::mem::forget(busy);
        context = reset_and_reopen()?;
        let stats = cuslab::global(1)?.stats();
        assert_eq!((stats.live_bytes, stats.held_bytes), (KIB, 2 * MIB));
        assert!(!cuslab::global(1)?.snapshot().slabs.iter().any(|slab| slab.contains(&lost)));
        free(&context.default_stream(), kept)?;
    }
    Ok(())
}

fn a_reset_under_live_slabs_leaves_the_device_to_the_driver(_: &Rig) -> Outcome {
    settings("backing=slabs");
    let context = reset_and_reopen()?;
    plain(KIB)?;
    reset_and_reopen()?;
    let (_, calls) = hooks::calls_in(|| alloc(&context.default_stream(), KIB));
    assert!(!calls.contains_key("cuMemAllocAsync"), "only plain blocks were live");
    reset_and_reopen()?;
    let (_, calls) = hooks::calls_in(|| alloc(&context.default_stream(), KIB));
    assert_eq!(calls["cuMemAllocAsync"], 1);
    Ok(())
}
