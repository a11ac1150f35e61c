//! The device and the settings that a program runs with.

use cuslab::model::{Memory, Sim, SimPool};
use cuslab::{Backing, Builder, Error, Strategy};

use super::Step;

pub const PAGE: u64 = 2 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub memory: Memory,
    pub mapped: bool,
    pub capacity: u64,
    pub limit: Option<u64>,
    pub guards: bool,
    pub pass_through: bool,
    strategy: Strategy,
    options: u8,
}

impl Setup {
    pub fn new(strategy: Strategy, [memory, backing, bound, pages, options, debug]: Step) -> Self {
        let memory = match memory % 8 {
            6 => Memory::Pinned,
            7 => Memory::Managed,
            _ => Memory::Device,
        };
        let (room, pass_through) = (PAGE * (6 + u64::from(pages % 32)), debug % 16 == 15);
        Self {
            memory,
            mapped: memory == Memory::Device && backing % 4 < 3 && !pass_through,
            capacity: if bound % 4 == 3 { room } else { 1 << 30 },
            limit: (bound % 4 < 2).then_some(room),
            guards: debug % 16 == 14,
            pass_through,
            strategy,
            options,
        }
    }

    pub fn fences_every_free(&self) -> bool {
        self.options >> 2 & 3 == 3
    }

    pub fn build(&self, sim: &std::sync::Arc<Sim>) -> Result<SimPool, Error> {
        let mut settings = (Builder::default().strategy(self.strategy))
            .backing(if self.mapped { Backing::Mapped } else { Backing::Slabs })
            .reserve(if self.options & 3 == 3 { 8 << 20 } else { 0 })
            .fence_every_free(self.fences_every_free())
            .guards(self.guards)
            .pass_through(self.pass_through)
            .track(self.options >> 4 == 0b1001);
        if self.options >> 4 & 3 == 3 {
            settings = settings.slack(0.05);
        }
        if let Some(limit) = self.limit {
            settings = settings.limit(limit as usize);
        }
        SimPool::new(sim, self.memory, settings)
    }
}
