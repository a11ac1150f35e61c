//! How a program captures, launches and destroys graphs.

use cuslab::model::{Handle, Sim, SimStream};

use super::Program;
use crate::check::{Step, pick, size};

pub struct Graph {
    id: u64,
    /// Only a graph whose end the pool has seen may run beside itself.
    executables: usize,
    is_end_seen: bool,
}

impl Program {
    /// Begins or ends a capture. It begins with an allocation, or the pool could not know of it.
    pub(super) fn capture(&mut self, on: usize, which: u8) {
        if self.capture.is_some() {
            return self.end_capture(which >= 64);
        }
        let origin = self.streams[on].stream.on();
        // A fault may hide the capture of a stream that the pool cannot ask.
        let is_seen =
            self.sim.model().fault.is_none() || on == 1 || self.streams[on].lease.is_some();
        if on > 0 && is_seen {
            self.summary.unfenced = true;
            self.sim.model().begin_capture(origin).unwrap();
            self.capture =
                self.sim.model().capture_info(origin).unwrap().map(|(graph, _)| (origin, graph));
            self.alloc(on, 4096, 1, which);
        }
    }

    /// A whole capture that has scratch on two streams, and then a launch. Short programs would seldom
    /// make two such graphs on one stream by chance, so it mostly takes the same stream.
    pub(super) fn capture_step(&mut self, on: usize, [_, which, _, scale, detail, shape]: Step) {
        let on = if shape % 4 > 0 { 2.min(self.streams.len() - 1) } else { on };
        if self.capture.is_some() {
            return;
        }
        let others = self.blocks.len();
        self.capture(on, which);
        if self.capture.is_none() {
            return;
        }
        let (origin, side) = (self.streams[on].stream.clone(), self.streams.len() - 1);
        let forked = self.streams[side].stream.clone();
        let has_fork = side > 1 && side != on && shape & 4 != 0;
        for round in 0..3u8 {
            if has_fork {
                forked.wait_for(origin.on());
                if self.alloc(side, size(scale ^ round, detail), 1, which % 2) {
                    self.free(self.blocks.len() - 1, &forked, true);
                }
            }
            if self.alloc(on, size(6 + (scale ^ round) % 2, detail), 1, which % 2)
                && shape >> 5 != round
            {
                self.free(self.blocks.len() - 1, &origin, true);
            }
            if has_fork && (round == 2 || shape & 8 != 0) {
                origin.wait_for(forked.on());
            }
        }
        if self.blocks.len() > others && shape & 16 != 0 {
            self.free(others, &origin, true);
        }
        self.end_capture(true);
        self.use_graph(&forked, self.graphs.len().saturating_sub(1) as u8, detail);
    }

    pub(super) fn end_capture(&mut self, shares: bool) {
        let Some((origin, id)) = self.capture.take() else { return };
        let held = self.sim.model().memory.held;
        let thread = self.sim.on(Handle::NULL).thread;
        Sim::pretend_thread(Some(origin.thread));
        let share = || self.subject.share_scratch(origin.handle);
        let result = if shares { self.oracle.share(id, share) } else { Ok(()) };
        self.summary.shared_graphs += u64::from(self.sim.model().memory.held < held);
        self.sim.model().end_capture(origin).unwrap();
        if shares && self.sim.model().fault.is_none() {
            self.subject.note_capture_ended(origin.handle);
        }
        Sim::pretend_thread(Some(thread));
        if self.tolerate(result).is_none() {
            return self.sim.model().destroy_graph(id).unwrap();
        }
        let executables = if shares { 2 } else { 1 };
        (1..executables).for_each(|_| self.sim.model().instantiate(id).unwrap());
        self.graphs.push(Graph { id, executables, is_end_seen: shares });
    }

    /// Beside a capture that may not have ended, a pool that is dropped cannot wait for tied blocks. So
    /// only the graphs whose end it has seen outlive it.
    pub(super) fn destroy_graphs_before_the_pool(&mut self) {
        let may_outlive = self.sim.model().fault.is_none() && !self.has_failed();
        for graph in self.graphs.extract_if(.., |graph| !(graph.is_end_seen && may_outlive)) {
            (0..graph.executables).for_each(|_| self.sim.model().destroy_graph(graph.id).unwrap());
        }
        if self.sim.model().graph_count() > self.graphs.len() {
            self.sim.model().advance_all();
        }
    }

    /// Launches or destroys one executable.
    pub(super) fn use_graph(&mut self, stream: &SimStream, which: u8, detail: u8) {
        let Some(at) = pick(which, self.graphs.len()) else { return };
        let Graph { id, executables, .. } = &mut self.graphs[at];
        if which > 160 {
            self.sim.model().destroy_graph(*id).unwrap();
            *executables -= 1;
            self.graphs.retain(|graph| graph.executables > 0);
        } else if !stream.is_capturing() {
            let executable = usize::from(detail) % *executables;
            self.sim.model().launch_executable(*id, executable, stream.on()).unwrap();
        }
    }
}
