//! `Buffer` and cudarc on the stand-in `libcuda`.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream};
use cuslab::{Buffer, Error, PinnedPool, Pool, StreamPool};

use crate::child::{self, Driver};
use crate::{beside, hooks, interleave};

const PAGE: usize = 2 << 20;

/// Runs `test` with a pool's only block and two more streams, with cudarc's ordering on and off.
fn explore(name: &str, test: fn(&Pool, Buffer<u8>, [Arc<CudaStream>; 2])) {
    let program = move |is_ordered: bool| {
        let context = CudaContext::new(0).unwrap();
        if !is_ordered {
            // SAFETY: the buffer's first write has finished before another stream reads it.
            unsafe { context.disable_event_tracking() };
        }
        let [home, a, b] = [(); 3].map(|()| context.new_stream().unwrap());
        let pool = Pool::builder().limit(PAGE).build(&context).unwrap();
        let buffer = pool.on(&home).alloc_zeros(PAGE).unwrap();
        home.synchronize().unwrap();
        test(&pool, buffer, [a, b]);
        drop(pool);
        context.synchronize().unwrap();
        assert_eq!(hooks::take_violations(), "");
    };
    child::run(&format!("{}::{name}", module_path!()), Driver::StandIn, || {
        [true, false].into_iter().for_each(|is_ordered| interleave(move || program(is_ordered)));
    });
}

/// Queues a read that nobody waits for.
fn read(stream: &Arc<CudaStream>, buffer: &Buffer<u8>) {
    let mut copy = stream.alloc_zeros::<u8>(1).unwrap();
    stream.memcpy_dtod(&buffer.slice(..1), &mut copy).unwrap();
}

/// Allocates and writes, and says whether the block was free.
fn overwrite(gpu: &StreamPool) -> bool {
    match gpu.alloc_zeros::<u8>(PAGE) {
        Err(Error::OutOfMemory(_)) => false,
        buffer => !buffer.unwrap().is_empty(),
    }
}

#[test]
fn loom_a_buffers_drop_against_an_allocation() {
    explore("loom_a_buffers_drop_against_an_allocation", |pool, buffer, [reader, other]| {
        let gpu = pool.on(&other);
        read(&reader, &buffer);
        beside(|| drop(buffer), || _ = overwrite(&gpu));
        assert!(overwrite(&gpu));
    });
}

#[test]
fn loom_either_of_two_readers_drops_the_buffer() {
    explore("loom_either_of_two_readers_drops_the_buffer", |pool, buffer, [a, b]| {
        let (gpu, first) = (pool.on(buffer.stream()), Arc::new(buffer));
        let second = first.clone();
        let recording = move || second.record_stream(&b).map(|()| read(&b, &second)).unwrap();
        beside(move || read(&a, &first), recording);
        assert!(overwrite(&gpu));
    });
}

#[test]
fn loom_two_threads_upload_one_pinned_buffer() {
    let name = concat!(module_path!(), "::loom_two_threads_upload_one_pinned_buffer");
    let program = || {
        let context = CudaContext::new(0).unwrap();
        let stream = context.default_stream();
        let host = PinnedPool::new(&context).unwrap().alloc_zeros::<u8>(1).unwrap();
        let mut host = Arc::new(host);
        let uploads = |count| {
            let (host, stream) = (host.clone(), stream.clone());
            let mut device = stream.alloc_zeros::<u8>(1).unwrap();
            move || (0..count).for_each(|_| host.copy_to_device(&stream, &mut device).unwrap())
        };
        beside(uploads(1), uploads(2));
        hooks::host_access(Arc::get_mut(&mut host).unwrap().as_mut_slice().unwrap(), true);
        assert_eq!(hooks::take_violations(), "");
    };
    child::run(name, Driver::StandIn, || interleave(program));
}
