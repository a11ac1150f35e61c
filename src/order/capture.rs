//! The memory of one graph capture.
//!
//! A graph can be launched at any time on any stream, so what it may touch stays out of the pool
//! until the graph is gone. Inside the capture, the graph's own edges order reuse: a freed block
//! remembers the nodes that its stream had reached, and goes to a stream that depends on them all.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::identity::Name;
use super::waits::Gate;
use crate::driver::{CaptureInfo, Driver, Handle};
use crate::error::Result;
use crate::placement::Span;
use crate::sync::{Arc, AtomicBool, Mutex, Ordering};

/// The nodes that one stream's next node depends on, directly or not.
#[derive(Default)]
struct Ancestors {
    nodes: HashSet<usize>,
    frontier: Vec<usize>,
}

impl Ancestors {
    /// Moves on to a new frontier, visiting each node once.
    fn advance(mut self, driver: &dyn Driver, frontier: &[usize]) -> Result<Self> {
        let mut unreached = std::mem::replace(&mut self.frontier, frontier.to_vec());
        let mut stack = frontier.to_vec();
        while let Some(node) = stack.pop() {
            unreached.retain(|&old| old != node);
            if self.nodes.insert(node) {
                stack.extend(driver.node_parents(node)?);
            }
        }
        // The handle may name a new stream, which does not come after the old one.
        if unreached.is_empty() { Ok(self) } else { Self::default().advance(driver, frontier) }
    }
}

#[derive(Default)]
struct Freed {
    /// By start: each span, with the nodes that must run before it is reused.
    spans: BTreeMap<u64, (Span, Vec<usize>)>,
    ancestors: HashMap<Name, Ancestors>,
}

pub struct Capture {
    id: u64,
    /// The stream on which the pool first saw it.
    origin: Name,
    gone: Arc<AtomicBool>,
    ended: AtomicBool,
    freed: Mutex<Freed>,
}

impl Capture {
    fn new(driver: &dyn Driver, origin: Name, info: &CaptureInfo) -> Result<Self> {
        let gone = Arc::new(AtomicBool::new(false));
        driver.watch_graph(info.graph, gone.clone())?;
        Ok(Self {
            id: info.id,
            origin,
            gone,
            ended: AtomicBool::new(false),
            freed: Mutex::default(),
        })
    }

    /// Whether the graph can never run again.
    fn is_gone(&self) -> bool {
        self.gone.load(Ordering::Acquire)
    }

    /// Keeps `span` for reuse if all its `users` are in this capture now.
    pub fn keep(&self, driver: &dyn Driver, span: Span, users: &[Name]) -> Result<bool> {
        let mut nodes = Vec::new();
        for &stream in users {
            let askable = stream.handle != Handle::NULL && stream.is_here(driver);
            match if askable { driver.capture(stream.handle)? } else { None } {
                Some(info) if info.id == self.id => nodes.extend(info.frontier),
                _ => return Ok(false),
            }
        }
        self.freed.lock().spans.insert(span.start, (span, nodes));
        Ok(true)
    }

    /// The tightest run of freed spans that `stream`, now at `frontier`, may reuse.
    pub fn reuse(
        &self,
        driver: &dyn Driver,
        (stream, frontier): (Name, &[usize]),
        len: u64,
        align: u64,
    ) -> Result<Option<Span>> {
        let Freed { spans, ancestors } = &mut *self.freed.lock();
        let known = ancestors.remove(&stream).unwrap_or_default().advance(driver, frontier)?;
        let ordered =
            spans.values().filter(|(_, nodes)| nodes.iter().all(|node| known.nodes.contains(node)));
        let runs = crate::placement::merged(ordered.map(|&(span, _)| span).collect());
        ancestors.insert(stream, known);

        let tightest =
            runs.into_iter().filter(|run| run.fit(len, align).is_some()).min_by_key(|run| run.len);
        let Some((run, block)) = tightest.and_then(|run| Some((run, run.fit(len, align)?))) else {
            return Ok(None);
        };
        let starts: Vec<u64> =
            spans.range(run.start..block.end()).map(|(&start, _)| start).collect();
        for start in starts {
            if let Some((span, nodes)) = spans.remove(&start) {
                spans.extend(span.without(block).map(|rest| (rest.start, (rest, nodes.clone()))));
            }
        }
        Ok(Some(block))
    }

    /// The spans that were freed inside the capture and not reused.
    fn spans(&self) -> Vec<Span> {
        self.freed.lock().spans.values().map(|&(span, _)| span).collect()
    }
}

/// It opens when the graph is gone.
impl Gate for Capture {
    fn is_open(&self) -> Result<bool> {
        Ok(self.is_gone())
    }
}

/// The captures that the pool has seen, until their graphs are gone.
#[derive(Default)]
pub struct Captures(Mutex<Vec<Arc<Capture>>>);

impl Captures {
    /// The capture that `stream` is in, unless it has none or a failed one.
    pub fn on(
        &self,
        driver: &dyn Driver,
        stream: Name,
    ) -> Result<Option<(Arc<Capture>, CaptureInfo)>> {
        let Some(info) = driver.capture(stream.handle)? else {
            return Ok(None);
        };
        let mut captures = self.0.lock();
        if let Some(known) = captures.iter().rfind(|known| known.id == info.id) {
            return Ok(Some((known.clone(), info)));
        }
        let capture = Arc::new(Capture::new(driver, stream, &info)?);
        captures.push(capture.clone());
        Ok(Some((capture, info)))
    }

    /// Notes that the streams for which `is_outside` holds have been seen outside any capture.
    /// Returns whether every capture is now known to have ended.
    pub fn note_ended(&self, is_outside: impl Fn(Name) -> bool) -> bool {
        let captures = self.0.lock();
        for capture in captures.iter().filter(|capture| is_outside(capture.origin)) {
            capture.ended.store(true, Ordering::Relaxed);
        }
        captures.iter().all(|capture| capture.ended.load(Ordering::Relaxed) || capture.is_gone())
    }

    /// The spans that captures have freed and not reused.
    pub fn spans(&self) -> Vec<Span> {
        self.0.lock().iter().flat_map(|capture| capture.spans()).collect()
    }

    /// Forgets the captures whose graphs are gone, and returns their spans.
    pub fn take_gone(&self) -> Vec<Span> {
        let mut captures = self.0.lock();
        let gone = captures.extract_if(.., |capture| capture.is_gone());
        gone.flat_map(|capture| capture.spans()).collect()
    }
}
