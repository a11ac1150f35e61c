//! Streams and events, and the context that each belongs to.

use std::collections::{HashMap, HashSet};

use crate::contexts::{FIRST, this_thread};
use crate::model::On;
use crate::{Driver, Failure, Out, Result};

pub const PER_THREAD: usize = 2;
const NON_BLOCKING: u32 = 1;

#[derive(Default)]
pub struct Streams {
    /// The context of each stream that was created, and of each event.
    created: HashMap<usize, usize>,
    events: HashMap<usize, usize>,
    /// The flags that each stream was created with.
    flags: HashMap<usize, u32>,
    /// The events that were recorded on a busy context. They never complete.
    of_busy_contexts: HashSet<usize>,
    /// What stands for the null stream (thread 0) or a per-thread stream of a context but the first.
    implicit: HashMap<(usize, u64), usize>,
}

impl Streams {
    pub fn alive(&self) -> usize {
        self.created.len()
    }
}

impl Driver {
    pub fn context_of(&mut self, stream: usize) -> Result<usize> {
        match self.streams.created.get(&stream) {
            Some(&context) => self.live_context(context),
            None if stream <= PER_THREAD => self.current(),
            None => self.violate(Failure::INVALID_HANDLE, "the stream is not alive"),
        }
    }

    /// For a reset.
    pub fn destroy_streams_and_events_of(&mut self, context: usize) -> Result {
        for (handle, _) in self.streams.created.extract_if(|_, its| *its == context) {
            self.model.destroy_stream(On { handle, thread: this_thread() })?;
        }
        for (event, _) in self.streams.events.extract_if(|_, its| *its == context) {
            self.model.destroy_event(event)?;
        }
        Ok(())
    }

    /// The model's name for what `stream` means on this thread.
    pub fn on(&mut self, stream: usize) -> Result<On> {
        let (context, thread) = (self.context_of(stream)?, this_thread());
        if stream > PER_THREAD || context == FIRST {
            return Ok(On { handle: stream, thread });
        }
        let key = (context, if stream == PER_THREAD { thread } else { 0 });
        let create = || self.model.create_stream(self.contexts.device(context), false);
        Ok(On { handle: *self.streams.implicit.entry(key).or_insert_with(create), thread })
    }

    /// As [`Self::on`], for a call that adds to the stream.
    pub fn queue_on(&mut self, stream: usize) -> Result<On> {
        let (on, context) = (self.on(stream)?, self.context_of(stream)?);
        let same_context = self.streams.implicit.iter().filter(|((other, _), _)| *other == context);
        for (_, &handle) in same_context.filter(|_| stream < PER_THREAD) {
            let event = self.model.create_event();
            self.model.record(event, On { handle, ..on })?;
            self.model.stream_wait(on, event)?;
            self.model.destroy_event(event)?;
        }
        match self.capture_of(on)? {
            Some(capture) if capture.invalidated => Err(Failure::CAPTURE_INVALIDATED),
            _ => Ok(on),
        }
    }
}

export! {
    cuStreamCreate(stream: Out<usize>, flags: u32) |cu| {
        let context = cu.current()?;
        let blocking = flags & NON_BLOCKING == 0 && context == FIRST;
        let handle = cu.model.create_stream(cu.contexts.device(context), blocking);
        cu.streams.created.insert(handle, context);
        cu.streams.flags.insert(handle, flags);
        stream.set(handle);
    };
    cuStreamDestroy_v2(stream: usize) |cu| {
        let on = cu.on(stream)?;
        cu.streams.created.remove(&stream).ok_or(Failure::INVALID_HANDLE)?;
        cu.model.destroy_stream(on)?;
    };
    cuStreamGetId(stream: usize, id: Out<u64>) |cu| {
        let on = cu.on(stream)?;
        id.set(cu.model.stream_id(on)?);
    };
    cuStreamGetFlags(stream: usize, flags: Out<u32>) |cu| flags.set(cu.streams.flags.get(&stream).copied().unwrap_or(0));
    cuStreamGetCtx(stream: usize, context: Out<usize>) |cu| context.set(cu.context_of(stream)?);
    cuStreamSynchronize(stream: usize) |cu| {
        let on = cu.on(stream)?;
        cu.forbid_beside_captures()?;
        cu.model.synchronize_stream(on)?;
    };
    cuStreamQuery(stream: usize) |cu| {
        let on = cu.on(stream)?;
        cu.forbid_beside_captures()?;
        // The null stream answers for the per-thread streams of its context too.
        let context = cu.context_of(stream)?;
        let implicit = cu.streams.implicit.iter().filter(|((its, _), _)| *its == context && stream < PER_THREAD);
        for handle in Vec::from_iter(implicit.map(|(_, &handle)| handle).chain([on.handle])) {
            if !cu.model.query_stream(On { handle, ..on })? {
                return Err(Failure::NOT_READY);
            }
        }
    };
    cuStreamWaitEvent(stream: usize, event: usize, _flags: u32) |cu| {
        let on = cu.queue_on(stream)?;
        cu.model.stream_wait(on, event)?;
    };

    cuEventCreate(event: Out<usize>, _flags: u32) |cu| {
        let (context, handle) = (cu.current()?, cu.model.create_event());
        cu.streams.events.insert(handle, context);
        event.set(handle);
    };
    cuEventDestroy_v2(event: usize) |cu| {
        cu.model.destroy_event(event)?;
        cu.streams.of_busy_contexts.remove(&event);
        cu.streams.events.remove(&event).map(|context| cu.live_context(context)).transpose()?;
    };
    cuEventRecord(event: usize, stream: usize) |cu| {
        let (on, context) = (cu.queue_on(stream)?, cu.context_of(stream)?);
        if cu.streams.events.get(&event) != Some(&context) {
            return cu.violate(Failure::INVALID_HANDLE, "the event is not of the stream's context");
        }
        cu.model.record(event, on)?;
    };
    cuCtxRecordEvent(context: usize, event: usize) |cu| {
        cu.live_context(context)?;
        if !cu.model.query_context(cu.contexts.device(context))? {
            cu.streams.of_busy_contexts.insert(event);
        }
    };
    cuEventQuery(event: usize) |cu| {
        cu.forbid_beside_captures()?;
        if !cu.model.query(event)? || cu.streams.of_busy_contexts.contains(&event) {
            return Err(Failure::NOT_READY);
        }
    };
    cuEventSynchronize(event: usize) |cu| {
        cu.forbid_beside_captures()?;
        cu.model.host_wait(event)?;
    };
}
