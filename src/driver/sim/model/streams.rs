//! The model's streams and events.

use super::clock::has_seen;
use super::stream::{Event, Stream};
use super::{Clock, Code, Effect, Model, On, Outcome, Phase, Scope, Touch, WaitKind, join};

const NULL: usize = 0;
const PER_THREAD: usize = 2;

fn key(on: On) -> (usize, u64) {
    match on.handle {
        PER_THREAD => (PER_THREAD, on.thread),
        1 => (NULL, 0),
        handle => (handle, 0),
    }
}

/// What [`Model::open_event`] takes.
pub fn event_name(event: usize) -> [u8; 64] {
    let mut name = [0; 64];
    name[..8].copy_from_slice(&event.to_le_bytes());
    name
}

/// The streams that are idle when the stream `on`, whose id is `id`, is.
fn scope(on: On, id: u64) -> Scope {
    if key(on).0 == NULL { Scope::Blocking } else { Scope::Stream(id) }
}

impl Model {
    /// The handle is that of the stream that was destroyed last, if there is one.
    pub fn create_stream(&mut self, device: usize, blocking: bool) -> usize {
        let id = self.new_id();
        let handle = self.free_handles.pop().unwrap_or(0x1000 + 16 * id as usize);
        self.ids.insert((handle, 0), id);
        self.streams.insert(id, Stream { device, blocking, ..Stream::default() });
        self.blocking.extend(blocking.then_some(id));
        handle
    }

    /// Its work goes on. For the per-thread stream, this is the end of its thread.
    pub fn destroy_stream(&mut self, on: On) -> Outcome<()> {
        let id = self.id(on)?;
        self.ids.remove(&key(on));
        self.capturers.remove(&id);
        self.free_handles.extend((on.handle > PER_THREAD).then_some(on.handle));
        self.stream(id).destroyed = true;
        self.forget_if_over(id);
        Ok(())
    }

    /// A watch keeps every stream, since the pool may know less about it than the host does.
    fn forget_if_over(&mut self, id: u64) {
        let stream = &self.streams[&id];
        let idle =
            stream.queue.is_empty() && stream.known == stream.finished && stream.capture.is_none();
        let is_over = stream.destroyed && idle && self.watch.is_none();
        // The null stream still waits for what a blocking stream was made to wait for.
        if is_over
            && (!stream.blocking
                || stream.clock.iter().all(|(&other, &number)| self.is_known(other, number)))
        {
            self.streams.remove(&id);
            self.blocking.remove(&id);
        }
    }

    /// Whether a clock can do without this operation, since everybody knows that it has finished.
    fn is_known(&self, id: u64, number: u64) -> bool {
        match &self.watch {
            Some(watch) => has_seen(&watch.proven, id, number),
            None => self.streams.get(&id).is_none_or(|stream| stream.known >= number),
        }
    }

    pub(super) fn stream(&mut self, id: u64) -> &mut Stream {
        self.streams.get_mut(&id).expect("the id is from `id`")
    }

    /// The stream's identity. Unlike [`Self::stream_id`], this is no driver call and harms no capture.
    pub fn id(&mut self, on: On) -> Outcome<u64> {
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
        self.blocking.insert(id);
        Ok(id)
    }

    /// Says that the thread of `on` may begin to capture that stream at any moment from now on.
    pub fn may_capture(&mut self, on: On) -> Outcome<()> {
        self.id(on).map(|id| _ = self.capturers.insert(id, on.thread))
    }

    /// [`Self::id`] for a call that crashes the real driver if it races with the start or the end of a
    /// capture. Only asking whether a stream is capturing is safe from that.
    fn touch(&mut self, on: On) -> Outcome<u64> {
        let (id, is_null) = (self.id(on)?, key(on).0 == NULL);
        self.note_touch(id);
        let is_touched = |other| other == id || (is_null && self.blocking.contains(&other));
        if self.capturers.iter().any(|(&other, &thread)| thread != on.thread && is_touched(other)) {
            self.violations.push("the call races with another thread's capture".into());
        }
        Ok(id)
    }

    pub fn stream_id(&mut self, on: On) -> Outcome<u64> {
        let id = self.touch(on)?;
        if self.stream(id).capture.is_some() {
            return self.violate(Code::InvalidValue, "asking for the id of a capturing stream");
        }
        Ok(id)
    }

    pub fn stream_device(&mut self, on: On) -> Outcome<usize> {
        self.id(on).map(|id| self.stream(id).device)
    }

    fn blocking_capture(&self) -> bool {
        self.is_any_capturing() && self.blocking.iter().any(|id| self.streams[id].capture.is_some())
    }

    pub fn is_capturing(&mut self, on: On) -> Outcome<bool> {
        let id = self.id(on)?;
        if key(on).0 == NULL && self.blocking_capture() {
            return Err(Code::CaptureImplicit);
        }
        Ok(self.stream(id).capture.is_some())
    }

    /// All that is queued on the stream `id`, and all that it waits for.
    pub fn queued(&self, id: u64) -> Clock {
        self.streams.get(&id).map_or_else(Clock::new, |stream| stream.clock.clone())
    }

    /// What an event would come after if it were recorded on the stream `id` now.
    pub fn fenced(&self, id: u64) -> Clock {
        let mut clock = self.queued(id);
        self.add_implicit_order(id, &mut clock);
        clock
    }

    fn add_implicit_order(&self, id: u64, clock: &mut Clock) {
        match self.ids.get(&(NULL, 0)) {
            Some(&null) if null == id => {
                self.blocking.iter().for_each(|other| join(clock, &self.streams[other].clock));
            }
            Some(null) if self.blocking.contains(&id) => join(clock, &self.streams[null].clock),
            _ => {}
        }
    }

    /// Adds the null stream's implicit ordering to a stream that is about to be used.
    fn prepare(&mut self, on: On) -> Outcome<u64> {
        let id = self.touch(on)?;
        let mut clock = std::mem::take(&mut self.stream(id).clock);
        self.add_implicit_order(id, &mut clock);
        clock.retain(|&id, &mut number| !self.is_known(id, number));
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
            self.stream_access(touch, id, &clock);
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

    pub(super) fn has_run(&self, id: u64, number: u64) -> bool {
        self.streams.get(&id).is_none_or(|stream| stream.finished >= number)
    }

    /// Whether all of `clock` has truly finished. The host is not told.
    pub fn has_finished(&self, clock: &Clock) -> bool {
        clock.iter().all(|(&id, &number)| self.has_run(id, number))
    }

    /// The host learns that all of `clock` has finished.
    pub(super) fn learn(&mut self, clock: &Clock) {
        self.note_proof(clock);
        for (&id, &number) in clock {
            if let Some(stream) = self.streams.get_mut(&id) {
                self.accesses.stale |= stream.known < number;
                stream.known = stream.known.max(number);
            }
        }
        for &id in clock.keys() {
            if self.streams.contains_key(&id) {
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

    /// The work of the streams on `device`, and all that it waits for.
    fn all_on(&self, device: usize) -> Clock {
        let mut all = Clock::new();
        let streams = self.streams.values().filter(|stream| stream.device == device);
        streams.for_each(|stream| join(&mut all, &stream.clock));
        all
    }

    fn everything(&self) -> Clock {
        self.streams
            .iter()
            .map(|(&id, stream)| (id, stream.finished + stream.queue.len() as u64))
            .collect()
    }

    /// Whether all streams of `device` are idle, which the host then knows. It destroys captures as a wait does.
    pub fn query_context(&mut self, device: usize) -> Outcome<bool> {
        let is_idle = self.has_finished(&self.all_on(device));
        if is_idle || self.is_any_capturing() {
            self.synchronize(device).map(|()| true)
        } else {
            Ok(false)
        }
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

    /// Whether the stream is idle, which the host then knows. The null stream is idle only if all
    /// blocking streams are, ended ones too. Unlike a record on it, this orders nothing.
    pub fn query_stream(&mut self, on: On) -> Outcome<bool> {
        match self.is_capturing(on) {
            Ok(false) => {}
            Ok(true) => return self.violate(Code::InvalidValue, "querying a capturing stream"),
            Err(code @ Code::CaptureImplicit) => {
                return self
                    .violate(code, "querying the null stream while a blocking stream captures");
            }
            Err(code) => return Err(code),
        }
        let id = self.touch(on)?;
        let clock = if key(on).0 == NULL { self.fenced(id) } else { self.queued(id) };
        let idle = self.has_finished(&clock);
        if idle {
            self.note_fence(scope(on, id), &clock);
            self.learn(&clock);
        }
        Ok(idle)
    }

    fn wait_for(&mut self, kind: WaitKind, clock: &Clock) {
        self.note_wait(kind, clock, &Clock::new());
        self.finish(clock);
        self.learn(clock);
    }

    /// The wait of `cuMemFree`, which covers all work but leaves captures valid.
    pub fn wait_beside_captures(&mut self) {
        self.wait_for(WaitKind::ContextSynchronize, &self.everything());
    }

    pub fn synchronize(&mut self, device: usize) -> Outcome<()> {
        if self.is_any_capturing() {
            return self.violate(Code::InvalidValue, "synchronising the context during a capture");
        }
        let clock = self.all_on(device);
        self.note_fence(Scope::Context, &clock);
        self.wait_for(WaitKind::ContextSynchronize, &clock);
        Ok(())
    }

    pub fn synchronize_stream(&mut self, on: On) -> Outcome<()> {
        if self.is_capturing(on)? {
            return self.violate(Code::InvalidValue, "synchronising a capturing stream");
        }
        let (id, clock) = (self.id(on)?, self.clock_of(on)?);
        self.note_fence(scope(on, id), &clock);
        self.wait_for(WaitKind::StreamSynchronize, &clock);
        Ok(())
    }

    pub fn create_event(&mut self) -> usize {
        let event = self.new_id() as usize;
        self.events.insert(event, Event::Unrecorded);
        event
    }

    /// Another process's view of an event, as it was last recorded. That event must outlive it.
    pub fn open_event(&mut self, name: [u8; 64]) -> Outcome<usize> {
        let original = usize::from_le_bytes(name.as_chunks().0[0]);
        let (clock, event) = (self.clock_at(original)?, self.create_event());
        self.events.insert(event, Event::After(clock, Phase::Program));
        self.opened.insert(event, original);
        Ok(event)
    }

    pub fn destroy_event(&mut self, event: usize) -> Outcome<()> {
        self.opened.remove(&event);
        if self.opened.values().any(|&original| original == event) {
            self.violations.push("destroying an event that another process has open".into());
        }
        match self.events.remove(&event) {
            Some(_) => Ok(()),
            None => self.violate(Code::InvalidHandle, "using an event that is not alive"),
        }
    }

    pub fn record(&mut self, event: usize, on: On) -> Outcome<()> {
        if key(on).0 == NULL && self.watch.is_some() {
            let id = self.id(on)?;
            self.note_wait(WaitKind::NullRecord, &self.fenced(id), &self.queued(id));
        }
        let id = self.prepare(on)?;
        self.destroy_event(event)?;
        let state = match self.stream(id).capture.clone() {
            Some(position) => Event::Captured(position),
            None => {
                let clock = self.queued(id);
                self.note_fence(Scope::Stream(id), &clock);
                Event::After(clock, self.phase(id))
            }
        };
        self.events.insert(event, state);
        Ok(())
    }

    fn clock_at(&mut self, event: usize) -> Outcome<Clock> {
        match self.events.get(&event) {
            Some(Event::Unrecorded) => Ok(Clock::new()),
            Some(Event::After(clock, _)) => Ok(clock.clone()),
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
        let kind = WaitKind::Host(self.recorded_in(event).unwrap_or_default());
        self.clock_at(event).map(|clock| self.wait_for(kind, &clock))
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
        if self.watch.is_some() {
            let kind = WaitKind::Stream(self.recorded_in(event).unwrap_or_default());
            self.note_wait(kind, &clock, &self.queued(id));
        }
        self.order_after(id, &clock);
        Ok(())
    }

    pub(super) fn order_after(&mut self, id: u64, clock: &Clock) {
        join(&mut self.stream(id).clock, clock);
    }
}
