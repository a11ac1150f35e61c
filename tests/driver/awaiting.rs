//! Asking whether a pinned buffer's copies have finished, and awaiting them.

use std::pin::Pin;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use cuslab::{Finished, PinnedBuffer, PinnedPool, Pool};

use crate::hooks;
use crate::rig::*;

tests! {
    anywhere: [
        each_kind_of_copy_is_awaited,
        later_work_on_the_stream_is_not_awaited,
        a_later_launch_of_the_same_graph_is_not_awaited,
        a_future_outlives_its_buffer_and_its_pool,
        a_waker_may_drop_buffers_or_panic,
        only_the_latest_waker_is_woken,
    ],
    stand_in: [a_failed_query_completes_the_future],
}

/// A waker that runs a function.
struct Calls(Mutex<Box<dyn FnMut() + Send>>);

impl Wake for Calls {
    fn wake(self: Arc<Self>) {
        self.0.lock().unwrap()()
    }
}

fn poll_with(
    future: &mut Finished,
    woken: impl FnMut() + Send + 'static,
) -> Poll<cuslab::Result<()>> {
    let waker = Waker::from(Arc::new(Calls(Mutex::new(Box::new(woken)))));
    Pin::new(future).poll(&mut Context::from_waker(&waker))
}

/// Asserts that the future is pending, and is woken and ready once `finish` has run.
fn is_woken_after(mut future: Finished, finish: impl FnOnce() -> Outcome) -> Outcome {
    let (sender, woken) = mpsc::channel();
    assert!(poll_with(&mut future, move || _ = sender.send(())).is_pending());
    assert!(woken.recv_timeout(Duration::from_millis(5)).is_err());
    finish()?;
    woken.recv_timeout(Duration::from_secs(10))?;
    match poll_with(&mut future, || {}) {
        Poll::Ready(outcome) => Ok(outcome?),
        Poll::Pending => Err("it was woken too early".into()),
    }
}

/// A download that is held up on `stream`.
fn held_up_download(rig: &Rig, stream: &Stream) -> Outcome<PinnedBuffer<u8>> {
    let mut host = PinnedPool::new(&rig.ctx)?.alloc_zeros::<u8>(KIB)?;
    let device = stream.clone_htod(&[1u8; KIB])?;
    rig.stall(stream)?;
    host.copy_from_device(stream, &device)?;
    Ok(host)
}

fn each_kind_of_copy_is_awaited(rig: &Rig) -> Outcome {
    let [stream] = rig.streams();
    let gpu = Pool::new(&rig.ctx)?.on(&stream);
    let mut host = PinnedPool::new(&rig.ctx)?.clone_from_slice(&[1u8; KIB])?;
    let mut device = gpu.alloc_zeros::<u8>(KIB)?;
    let (graph, ()) = gpu.capture(|| host.copy_from_device(&stream, &device))?;
    for kind in 0..4 {
        assert!(host.is_finished()? && poll_with(&mut host.finished(), || {}).is_ready());
        rig.stall(&stream)?;
        match kind {
            0 => host.copy_to_device(&stream, &mut device)?,
            1 => host.copy_from_device(&stream, &device)?,
            2 => stream.memcpy_dtoh(&device, &mut host)?,
            _ => graph.launch()?,
        }
        assert!(!host.is_finished()?, "copy {kind}");
        is_woken_after(host.finished(), || Ok(stream.synchronize()?))?;
        assert_eq!(host.to_vec()?, [1; KIB]);
    }
    Ok(())
}

fn later_work_on_the_stream_is_not_awaited(rig: &Rig) -> Outcome {
    let [stream] = rig.streams();
    let host = held_up_download(rig, &stream)?;
    let copied = stream.record_event(None)?;
    rig.stall(&stream)?;
    is_woken_after(host.finished(), || Ok(copied.synchronize()?))?;
    rig.host_check(host.as_slice()?, 1);
    assert!(rig.is_busy(&stream));
    Ok(())
}

fn a_later_launch_of_the_same_graph_is_not_awaited(rig: &Rig) -> Outcome {
    let [stream] = rig.streams();
    let gpu = Pool::new(&rig.ctx)?.on(&stream);
    let host = PinnedPool::new(&rig.ctx)?.clone_from_slice(&[1u8; KIB])?;
    let mut device = gpu.alloc_zeros::<u8>(KIB)?;
    let (graph, ()) = gpu.capture(|| host.copy_to_device(&stream, &mut device))?;
    rig.stall(&stream)?;
    graph.launch()?;
    let (future, launched) = (host.finished(), stream.record_event(None)?);
    rig.stall(&stream)?;
    graph.launch()?;
    is_woken_after(future, || {
        launched.synchronize()?;
        Ok(())
    })?;
    assert!(!host.is_finished()?);
    Ok(())
}

fn a_future_outlives_its_buffer_and_its_pool(rig: &Rig) -> Outcome {
    let [stream] = rig.streams();
    let host = held_up_download(rig, &stream)?;
    let (future, mut abandoned) = (host.finished(), host.finished());
    assert!(poll_with(&mut abandoned, || {}).is_pending());
    drop(abandoned);
    // The end of the pool waits for the copy.
    is_woken_after(future, || {
        on_another_thread(|| {
            drop(host);
            Ok(())
        })
    })
}

fn a_waker_may_drop_buffers_or_panic(rig: &Rig) -> Outcome {
    let [stream] = rig.streams();
    let mut owned = Some(Pool::new(&rig.ctx)?.on(&stream).alloc_zeros::<u8>(KIB)?);
    let host = held_up_download(rig, &stream)?;
    let mut rude = host.finished();
    let drop_and_panic = move || {
        drop(owned.take());
        panic!("the executor is gone");
    };
    assert!(poll_with(&mut rude, drop_and_panic).is_pending());
    is_woken_after(host.finished(), || Ok(stream.synchronize()?))
}

fn only_the_latest_waker_is_woken(rig: &Rig) -> Outcome {
    let ([stream], (sender, woken)) = (rig.streams(), mpsc::channel());
    let host = held_up_download(rig, &stream)?;
    let mut future = host.finished();
    assert!(poll_with(&mut future, move || _ = sender.send(())).is_pending());
    is_woken_after(future, || Ok(stream.synchronize()?))?;
    assert!(woken.recv().is_err());
    Ok(())
}

fn a_failed_query_completes_the_future(rig: &Rig) -> Outcome {
    let [stream] = rig.streams();
    let host = held_up_download(rig, &stream)?;
    let outcome = is_woken_after(host.finished(), || {
        hooks::fail(c"cuEventQuery", 0, false);
        Ok(())
    });
    assert!(outcome.is_err_and(|error| error.to_string().contains("cuEventQuery")));
    rig.host_check(host.as_slice()?, 1);
    Ok(())
}
