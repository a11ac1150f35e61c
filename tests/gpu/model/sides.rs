//! The same calls on the host model and on the driver.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use cudarc::driver::sys::{self, CUresult};
use cuslab::model::model::{Model, On, Outcome};

use crate::rig::{Rig, Stall, within};

pub const NULL: usize = 0;
pub const PER_THREAD: usize = 2;

/// What has not happened after this time is taken to be waiting for a stall.
const PATIENCE: Duration = Duration::from_millis(100);
const LONGEST_STALL: Duration = Duration::from_secs(1);

/// The error is a `CUresult`.
pub type Answer<T = ()> = Result<T, u32>;

/// Streams, events and graphs are numbers. The only work is stalls, which last until `finish`.
pub trait Side {
    fn create_stream(&mut self, blocking: bool) -> Answer<usize>;
    fn destroy_stream(&mut self, stream: usize) -> Answer;
    fn stream_id(&mut self, stream: usize) -> Answer<u64>;
    fn stall(&mut self, stream: usize) -> Answer;
    fn stall_a_thread_that_ends(&mut self) -> Answer;
    fn finish(&mut self) -> Answer;

    fn create_event(&mut self) -> Answer<usize>;
    fn record(&mut self, event: usize, stream: usize) -> Answer;
    fn completes(&mut self, event: usize) -> Answer<bool>;
    fn host_wait(&mut self, event: usize) -> Answer;
    fn wait(&mut self, stream: usize, event: usize) -> Answer;

    fn is_capturing(&mut self, stream: usize) -> Answer<bool>;
    fn begin_capture(&mut self, stream: usize) -> Answer;
    fn end_capture(&mut self, stream: usize) -> Answer<usize>;
    fn instantiate(&mut self, graph: usize) -> Answer<usize>;
    fn launch(&mut self, executable: usize, stream: usize) -> Answer;
    fn destroy_graph(&mut self, graph: usize) -> Answer;
    fn destroy_executable(&mut self, executable: usize) -> Answer;
    fn set_at_graph_end(&mut self, graph: usize, flag: Arc<AtomicBool>) -> Answer;

    fn becomes_set(&mut self, flag: &AtomicBool) -> bool {
        within(PATIENCE, || flag.load(SeqCst))
    }
}

fn on(handle: usize) -> On {
    On { handle, thread: 1 }
}

fn code<T>(outcome: Outcome<T>) -> Answer<T> {
    outcome.map_err(|code| code as u32)
}

impl Side for Model {
    fn create_stream(&mut self, blocking: bool) -> Answer<usize> {
        Ok(self.create_stream(0, blocking))
    }

    fn destroy_stream(&mut self, stream: usize) -> Answer {
        code(self.destroy_stream(on(stream)))
    }

    fn stream_id(&mut self, stream: usize) -> Answer<u64> {
        code(self.stream_id(on(stream)))
    }

    fn stall(&mut self, stream: usize) -> Answer {
        code(self.launch(on(stream), &[], None))
    }

    fn stall_a_thread_that_ends(&mut self) -> Answer {
        let stream = On { handle: PER_THREAD, thread: 2 };
        code(self.launch(stream, &[], None).and_then(|()| self.destroy_stream(stream)))
    }

    fn finish(&mut self) -> Answer {
        code(self.synchronize(0))
    }

    fn create_event(&mut self) -> Answer<usize> {
        Ok(self.create_event())
    }

    fn record(&mut self, event: usize, stream: usize) -> Answer {
        code(self.record(event, on(stream)))
    }

    fn completes(&mut self, event: usize) -> Answer<bool> {
        code(self.query(event))
    }

    fn host_wait(&mut self, event: usize) -> Answer {
        code(self.host_wait(event))
    }

    fn wait(&mut self, stream: usize, event: usize) -> Answer {
        code(self.stream_wait(on(stream), event))
    }

    fn is_capturing(&mut self, stream: usize) -> Answer<bool> {
        code(self.is_capturing(on(stream)))
    }

    fn begin_capture(&mut self, stream: usize) -> Answer {
        code(self.begin_capture(on(stream)))
    }

    fn end_capture(&mut self, stream: usize) -> Answer<usize> {
        code(self.end_capture(on(stream))).map(|graph| graph as usize)
    }

    fn instantiate(&mut self, graph: usize) -> Answer<usize> {
        code(self.instantiate(graph as u64)).map(|()| graph)
    }

    fn launch(&mut self, executable: usize, stream: usize) -> Answer {
        code(self.launch_graph(executable as u64, on(stream)))
    }

    fn destroy_graph(&mut self, graph: usize) -> Answer {
        code(self.destroy_graph(graph as u64))
    }

    fn destroy_executable(&mut self, executable: usize) -> Answer {
        code(self.destroy_graph(executable as u64))
    }

    fn set_at_graph_end(&mut self, graph: usize, flag: Arc<AtomicBool>) -> Answer {
        code(self.on_graph_end(graph as u64, Box::new(move || flag.store(true, SeqCst))))
    }
}

/// The context's end destroys the events and graphs that the rules leave.
pub struct Driver<'a> {
    rig: &'a Rig,
    stalls: Vec<Stall<'a>>,
}

impl<'a> Driver<'a> {
    pub fn new(rig: &'a Rig) -> Self {
        Self { rig, stalls: Vec::new() }
    }
}

/// Calls the driver. With `out =`, it returns what the call wrote through `out`.
macro_rules! call {
    ($out:ident = $initial:expr; $($call:tt)+) => {{
        let mut value = $initial;
        let $out = &raw mut value;
        call!($($call)+).map(|()| value)
    }};
    ($function:ident($($argument:expr),*)) => {{
        // SAFETY: the rules pass only live handles, and an out pointer is a local's.
        let result = unsafe { sys::$function($($argument),*) };
        if result == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(result as u32) }
    }};
}

fn failed(error: impl std::fmt::Display) -> u32 {
    println!("a stall could not be launched: {error}");
    CUresult::CUDA_ERROR_LAUNCH_FAILED as u32
}

impl Side for Driver<'_> {
    fn create_stream(&mut self, blocking: bool) -> Answer<usize> {
        call!(out = null_mut(); cuStreamCreate(out, u32::from(!blocking))).map(|s| s as usize)
    }

    fn destroy_stream(&mut self, stream: usize) -> Answer {
        call!(cuStreamDestroy_v2(stream as _))
    }

    fn stream_id(&mut self, stream: usize) -> Answer<u64> {
        call!(out = 0; cuStreamGetId(stream as _, out))
    }

    fn stall(&mut self, stream: usize) -> Answer {
        // SAFETY: the stream is alive during this call, and the wrapper does not outlive it.
        let stream = unsafe { self.rig.context.wrap_borrowed_stream(stream as _) };
        self.stalls.push(self.rig.stall(&stream, LONGEST_STALL).map_err(failed)?);
        Ok(())
    }

    fn stall_a_thread_that_ends(&mut self) -> Answer {
        let stall = || self.stall(PER_THREAD);
        std::thread::scope(|scope| scope.spawn(stall).join().expect("the thread does not panic"))
    }

    fn finish(&mut self) -> Answer {
        self.stalls.clear();
        call!(cuCtxSynchronize())
    }

    fn create_event(&mut self) -> Answer<usize> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        call!(out = null_mut(); cuEventCreate(out, flags)).map(|event| event as usize)
    }

    fn record(&mut self, event: usize, stream: usize) -> Answer {
        call!(cuEventRecord(event as _, stream as _))
    }

    fn completes(&mut self, event: usize) -> Answer<bool> {
        let pending = Err(CUresult::CUDA_ERROR_NOT_READY as u32);
        let mut answer = pending;
        within(PATIENCE, || {
            answer = call!(cuEventQuery(event as _));
            answer != pending
        });
        if answer == pending { Ok(false) } else { answer.map(|()| true) }
    }

    fn host_wait(&mut self, event: usize) -> Answer {
        call!(cuEventSynchronize(event as _))
    }

    fn wait(&mut self, stream: usize, event: usize) -> Answer {
        call!(cuStreamWaitEvent(stream as _, event as _, 0))
    }

    fn is_capturing(&mut self, stream: usize) -> Answer<bool> {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        call!(out = none; cuStreamIsCapturing(stream as _, out)).map(|status| status != none)
    }

    fn begin_capture(&mut self, stream: usize) -> Answer {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        call!(cuStreamBeginCapture_v2(stream as _, mode))
    }

    fn end_capture(&mut self, stream: usize) -> Answer<usize> {
        call!(out = null_mut(); cuStreamEndCapture(stream as _, out)).map(|graph| graph as usize)
    }

    fn instantiate(&mut self, graph: usize) -> Answer<usize> {
        call!(out = null_mut(); cuGraphInstantiateWithFlags(out, graph as _, 0)).map(|e| e as usize)
    }

    fn launch(&mut self, executable: usize, stream: usize) -> Answer {
        call!(cuGraphLaunch(executable as _, stream as _))
    }

    fn destroy_graph(&mut self, graph: usize) -> Answer {
        call!(cuGraphDestroy(graph as _))
    }

    fn destroy_executable(&mut self, executable: usize) -> Answer {
        call!(cuGraphExecDestroy(executable as _))
    }

    fn set_at_graph_end(&mut self, graph: usize, flag: Arc<AtomicBool>) -> Answer {
        unsafe extern "C" fn set(flag: *mut c_void) {
            // SAFETY: the pointer is from `into_raw` below, and the driver calls this once.
            unsafe { Arc::from_raw(flag.cast::<AtomicBool>()) }.store(true, SeqCst);
        }
        let flag = Arc::into_raw(flag).cast_mut().cast();
        let no_sync = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        let object = call!(out = null_mut(); cuUserObjectCreate(out, flag, Some(set), 1, no_sync))?;
        let transfer = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        call!(cuGraphRetainUserObject(graph as _, object, 1, transfer))
    }
}
