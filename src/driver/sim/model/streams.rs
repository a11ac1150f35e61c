//! The model's streams and events.

use std::collections::VecDeque;

use super::graphs::Position;
use super::{Clock, Code, Effect, Model, On, Outcome, Touch};

const NULL: usize = 0;
const PER_THREAD: usize = 2;

#[derive(Default)]
pub struct Stream {
    device: usize,
    /// The null stream waits for blocking streams, and they wait for it.
    blocking: bool,
    destroyed: bool,
    /// What the next operation comes after.
    clock: Clock,
    /// The clocks of the operations that have not finished.
    queue: VecDeque<Clock>,
    finished: u64,
    /// How many of them the host knows to have finished.
    pub known: u64,
    pub capture: Option<Position>,
}

pub enum Event {
    Unrecorded,
    After(Clock),
    Captured(Position),
}

fn join(into: &mut Clock, other: &Clock) {
    for (&id, &number) in other {
        let seen = into.entry(id).or_default();
        *seen = number.max(*seen);
    }
}

fn key(on: On) -> (usize, u64) {
    match on.handle {
        PER_THREAD => (PER_THREAD, on.thread),
        1 => (NULL, 0),
        handle => (handle, 0),
    }
}

impl Model {
    /// The handle is that of the stream that was destroyed last, if there is one.
    pub fn create_stream(&mut self, device: usize, blocking: bool) -> usize {
        let id = self.new_id();
        let handle = self.free_handles.pop().unwrap_or(0x1000 + 16 * id as usize);
        self.ids.insert((handle, 0), id);
        self.streams.insert(id, Stream { device, blocking, ..Stream::default() });
        handle
    }

    /// Its work goes on. For the per-thread stream, this is the end of its thread.
    pub fn destroy_stream(&mut self, on: On) -> Outcome<()> {
        let id = self.id(on)?;
        self.ids.remove(&key(on));
        self.free_handles.extend((on.handle > PER_THREAD).then_some(on.handle));
        self.stream(id).destroyed = true;
        self.forget_if_over(id);
        Ok(())
    }

    fn forget_if_over(&mut self, id: u64) {
        let stream = self.stream(id);
        let idle =
            stream.queue.is_empty() && stream.known == stream.finished && stream.capture.is_none();
        // The null stream still waits for what a blocking stream was made to wait for.
        if stream.destroyed
            && idle
            && (!stream.blocking || stream.clock.keys().all(|&other| other == id))
        {
            self.streams.remove(&id);
        }
    }

    pub(super) fn stream(&mut self, id: u64) -> &mut Stream {
        self.streams.get_mut(&id).expect("the id is from `id`")
    }

    pub(super) fn id(&mut self, on: On) -> Outcome<u64> {
        if let Some(&id) = self.ids.get(&key(on)) {
            return Ok(id);
        }
        if on.handle > PER_THREAD {
            return self
                .violate(Code::InvalidHandle, format!("stream {:#x} is not alive", on.handle));
        }
        let id = self.new_id();
        self.ids.insert(key(on), id);
        self.streams.insert(id, Stream { blocking: true, ..Stream::default() });
        Ok(id)
    }

    pub fn stream_id(&mut self, on: On) -> Outcome<u64> {
        let id = self.id(on)?;
        if self.stream(id).capture.is_some() {
            return self.violate(Code::InvalidValue, "asking for the id of a capturing stream");
        }
        Ok(id)
    }

    pub fn stream_device(&mut self, on: On) -> Outcome<usize> {
        self.id(on).map(|id| self.stream(id).device)
    }

    fn blocking_capture(&self) -> bool {
        self.is_any_capturing()
            && self.streams.values().any(|stream| stream.blocking && stream.capture.is_some())
    }

    pub fn is_capturing(&mut self, on: On) -> Outcome<bool> {
        let id = self.id(on)?;
        if key(on).0 == NULL && self.blocking_capture() {
            return Err(Code::CaptureImplicit);
        }
        Ok(self.stream(id).capture.is_some())
    }

    /// Adds the null stream's implicit ordering to a stream that is about to be used.
    fn prepare(&mut self, on: On) -> Outcome<u64> {
        let id = self.id(on)?;
        let mut clock = std::mem::take(&mut self.stream(id).clock);
        if key(on).0 == NULL {
            self.streams
                .values()
                .filter(|other| other.blocking)
                .for_each(|other| join(&mut clock, &other.clock));
        } else if let (true, Some(null)) = (self.stream(id).blocking, self.ids.get(&(NULL, 0))) {
            join(&mut clock, &self.streams[null].clock);
        }
        clock
            .retain(|id, number| self.streams.get(id).is_some_and(|stream| stream.known < *number));
        self.stream(id).clock = clock;
        if key(on).0 == NULL && self.blocking_capture() {
            return self.violate(
                Code::CaptureImplicit,
                "using the null stream while a blocking stream captures",
            );
        }
        Ok(id)
    }

    /// Queues a kernel or a copy, or adds it to the stream's capture.
    pub fn launch(&mut self, on: On, touches: &[Touch], effect: Option<Effect>) -> Outcome<()> {
        let id = self.prepare(on)?;
        if self.stream(id).capture.is_some() {
            self.add_node(id, touches, effect);
            return Ok(());
        }
        let stream = self.stream(id);
        let (number, device) = (stream.finished + stream.queue.len() as u64 + 1, stream.device);
        stream.clock.insert(id, number);
        let clock = stream.clock.clone();
        stream.queue.push_back(clock.clone());
        for &touch in touches {
            self.check_backed(touch, device);
            self.check_order(touch, &clock, &format!("stream {id}"));
            self.accesses.push((touch, id, number));
        }
        effect.inspect(|effect| effect(&mut self.memory));
        if self.eager {
            self.finish(&clock);
        }
        Ok(())
    }

    pub(super) fn clock_of(&mut self, on: On) -> Outcome<Clock> {
        self.prepare(on).map(|id| self.stream(id).clock.clone())
    }

    fn finish(&mut self, clock: &Clock) {
        for (id, &number) in clock {
            if let Some(stream) = self.streams.get_mut(id).filter(|stream| stream.finished < number)
            {
                stream.queue.drain(..(number - stream.finished) as usize);
                stream.finished = number;
            }
        }
        self.reap_graphs();
    }

    pub(super) fn has_finished(&self, clock: &Clock) -> bool {
        clock.iter().all(|(id, &number)| {
            self.streams.get(id).is_none_or(|stream| stream.finished >= number)
        })
    }

    /// The host learns that all of `clock` has finished.
    pub(super) fn learn(&mut self, clock: &Clock) {
        for (&id, &number) in clock {
            if let Some(stream) = self.streams.get_mut(&id) {
                stream.known = stream.known.max(number);
                self.forget_if_over(id);
            }
        }
    }

    /// Lets one of the busy streams finish an operation, and what that waits for. The host is not told.
    pub fn advance(&mut self, choice: usize) {
        let mut busy: Vec<_> = self
            .streams
            .iter()
            .filter_map(|(id, stream)| Some((id, stream.queue.front()?)))
            .collect();
        busy.sort_unstable_by_key(|&(id, _)| id);
        if let Some((_, clock)) = busy.get(choice % busy.len().max(1)) {
            self.finish(&(*clock).clone());
        }
    }

    fn everything(&self) -> Clock {
        self.streams
            .iter()
            .map(|(&id, stream)| (id, stream.finished + stream.queue.len() as u64))
            .collect()
    }

    /// Lets all work finish. The host is not told.
    pub fn advance_all(&mut self) {
        self.finish(&self.everything());
    }

    /// Whether the stream has unfinished work, or waits for some.
    pub fn is_busy(&mut self, on: On) -> Outcome<bool> {
        let id = self.id(on)?;
        Ok(!self.has_finished(&self.streams[&id].clock))
    }

    fn wait_for(&mut self, clock: &Clock) {
        self.finish(clock);
        self.learn(clock);
    }

    pub fn synchronize(&mut self) -> Outcome<()> {
        if self.is_any_capturing() {
            return self.violate(Code::InvalidValue, "synchronising the context during a capture");
        }
        self.wait_for(&self.everything());
        Ok(())
    }

    pub fn synchronize_stream(&mut self, on: On) -> Outcome<()> {
        if self.is_capturing(on)? {
            return self.violate(Code::InvalidValue, "synchronising a capturing stream");
        }
        self.clock_of(on).map(|clock| self.wait_for(&clock))
    }

    pub fn create_event(&mut self) -> usize {
        let event = self.new_id() as usize;
        self.events.insert(event, Event::Unrecorded);
        event
    }

    pub fn destroy_event(&mut self, event: usize) -> Outcome<()> {
        match self.events.remove(&event) {
            Some(_) => Ok(()),
            None => self.violate(Code::InvalidHandle, "using an event that is not alive"),
        }
    }

    pub fn record(&mut self, event: usize, on: On) -> Outcome<()> {
        let id = self.prepare(on)?;
        self.destroy_event(event)?;
        let stream = self.stream(id);
        let state = stream
            .capture
            .clone()
            .map_or_else(|| Event::After(stream.clock.clone()), Event::Captured);
        self.events.insert(event, state);
        Ok(())
    }

    fn clock_at(&mut self, event: usize) -> Outcome<Clock> {
        match self.events.get(&event) {
            Some(Event::Unrecorded) => Ok(Clock::new()),
            Some(Event::After(clock)) => Ok(clock.clone()),
            Some(Event::Captured(position)) if self.is_open(position) => {
                self.violate(Code::CapturedEvent, "asking for an event of a capture in progress")
            }
            Some(Event::Captured(_)) => Err(Code::InvalidValue),
            None => self.violate(Code::InvalidHandle, "using an event that is not alive"),
        }
    }

    pub fn query(&mut self, event: usize) -> Outcome<bool> {
        let clock = self.clock_at(event)?;
        let finished = self.has_finished(&clock);
        if finished {
            self.learn(&clock);
        }
        Ok(finished)
    }

    pub fn host_wait(&mut self, event: usize) -> Outcome<()> {
        self.clock_at(event).map(|clock| self.wait_for(&clock))
    }

    pub fn stream_wait(&mut self, on: On, event: usize) -> Outcome<()> {
        let id = self.prepare(on)?;
        if let Some(Event::Captured(position)) = self.events.get(&event)
            && self.is_open(position)
        {
            return self.join_capture(id, position.clone());
        }
        let clock = self.clock_at(event).inspect_err(|_| self.invalidate(id))?;
        if self.stream(id).capture.is_some() && !matches!(self.events[&event], Event::Unrecorded) {
            return self
                .violate(Code::InvalidValue, "a capturing stream waits for an event from outside");
        }
        self.order_after(id, &clock);
        Ok(())
    }

    pub(super) fn order_after(&mut self, id: u64, clock: &Clock) {
        join(&mut self.stream(id).clock, clock);
    }
}
