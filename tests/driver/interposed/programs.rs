//! Random programs that know only the driver's functions, on the interposer. Each block is written as
//! soon as it is allocated and checked before its free, so the stand-in finds one that comes too early.

use rand_mt::Mt64;

use super::*;

tests! {
    anywhere: [a_roomy_pool_keeps_every_byte, a_tight_pool_keeps_every_byte, a_limited_pool_keeps_every_byte],
    stand_in: [],
}

struct Block {
    address: u64,
    len: usize,
    byte: u8,
    is_plain: bool,
    /// The stream that has written it. Any other waits for this one.
    stream: usize,
}

impl Block {
    /// The stand-in keeps the bytes, so only the ends are touched.
    fn ends(&self) -> [(u64, usize); 2] {
        let len = self.len.min(256);
        [(self.address, len), (self.address + (self.len - len) as u64, len)]
    }

    fn fill(&self, rig: &Rig, stream: &Seen) -> Outcome {
        Ok(self
            .ends()
            .iter()
            .try_for_each(|&(at, len)| rig.fill_raw(stream, at, len, self.byte))?)
    }

    fn check(&self, rig: &Rig, stream: &Seen) -> Outcome {
        Ok(self
            .ends()
            .iter()
            .try_for_each(|&(at, len)| rig.check_raw(stream, at, len, self.byte))?)
    }
}

fn play(rig: &Rig, settings: &str) -> Outcome {
    super::settings(settings);
    let mut numbers = Mt64::new(settings.len() as u64);
    let mut below = |bound: usize| numbers.next_u64() as usize % bound;
    let mut streams = (0..4).map(|_| Seen::new(&rig.ctx)).collect::<Outcome<Vec<_>>>()?;
    let (mut blocks, mut graphs) = (Vec::<Block>::new(), Vec::new());
    for step in 0..6000 {
        let (on, len, byte) = (below(4), (1 + below(4096)) << below(12), step as u8);
        let stream = &streams[on];
        match below(32) {
            kind @ 0..12 if blocks.len() < 12 => {
                // Plain sizes repeat, so that the cache has some.
                let (is_plain, len) =
                    if kind < 4 { (true, len.next_power_of_two()) } else { (false, len) };
                let address = if is_plain { plain(len)? } else { stream.alloc(len)? };
                blocks.push(Block { address, len, byte, is_plain, stream: on });
                blocks[blocks.len() - 1].fill(rig, stream)?;
            }
            kind @ 12..24 if !blocks.is_empty() => {
                let block = blocks.swap_remove(below(blocks.len()));
                stream.join(&streams[block.stream])?;
                block.check(rig, stream)?;
                if kind < 16 {
                    // Only the free of a plain block waits by itself.
                    if !block.is_plain {
                        stream.wait()?;
                    }
                    call!(cuMemFree_v2(block.address))
                } else {
                    stream.free(block.address)
                }?;
            }
            24 => {
                let new = Seen::new(&rig.ctx)?;
                new.join(stream)?;
                streams[on] = new;
            }
            25 if graphs.len() < 3 => graphs.push(stream.capture(|| {
                let scratch =
                    Block { address: stream.alloc(len)?, len, byte, is_plain: false, stream: on };
                scratch.fill(rig, stream).and_then(|()| scratch.check(rig, stream))?;
                Ok(stream.free(scratch.address)?)
            })?),
            25 => destroy(graphs.swap_remove(below(3)))?,
            26..28 if !graphs.is_empty() => {
                call!(cuGraphLaunch(graphs[below(graphs.len())], stream.0))?
            }
            28 if step % 8 == 0 => call!(cuMemPoolTrimTo(default_pool(0), 0))?,
            29 if step % 4 == 0 => stream.wait()?,
            30 if step % 16 == 0 => call!(cuCtxSynchronize())?,
            _ if rig.simulated => hooks::advance(below(256)),
            _ => {}
        }
        let ordered = blocks.iter().filter(|block| !block.is_plain);
        assert_eq!(figure(7), ordered.map(|block| block.len).sum::<usize>());
    }
    assert_eq!(cuslab::global(0)?.stats().last_resort_waits, 0);
    graphs.into_iter().try_for_each(destroy)
}

fn a_roomy_pool_keeps_every_byte(rig: &Rig) -> Outcome {
    play(rig, "")
}

fn a_tight_pool_keeps_every_byte(rig: &Rig) -> Outcome {
    play(rig, "slack=0,strategy=first-fit")
}

fn a_limited_pool_keeps_every_byte(rig: &Rig) -> Outcome {
    play(rig, "limit=256MiB")
}
