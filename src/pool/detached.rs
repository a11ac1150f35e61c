//! Blocks that no lane's heap knows of, and that no stream reuses at once: those of a graph capture,
//! of managed memory, and of the debug settings. They are cut from finished memory.

use cudarc::driver::sys::CUresult;

use super::growth::Growth;
use super::guard::Guarded;
use super::search::Search;
use super::{Core, Request};
use crate::driver::{CaptureInfo, Memory};
use crate::error::{Error, Result};
use crate::placement::{Block, GRAIN, Span, align_up};
use crate::slab::Zone;
use crate::stream::{Capture, Name, Parked};
use crate::sync::Arc;

/// The `node` of a detached block.
pub const DETACHED: u32 = u32::MAX;

/// The ticket of a block whose earlier owner is in the same capture.
pub const REUSED_IN_CAPTURE: u64 = u64::MAX;

/// What a detached block's free has to know, if anything.
pub enum Detached {
    /// With the stream that allocated it.
    Captured(Arc<Capture>, Name),
    Guarded(Guarded),
}

impl Core {
    pub(super) fn place_detached(
        &self,
        request: Request,
        len: u64,
        align: u64,
    ) -> Result<(Block, u64)> {
        let mut ticket = 0;
        let len = if self.memory == Memory::Managed { align_up(len, self.align) } else { len };
        // Slabs that end where their request did have no whole grains to serve another.
        let unused_span = || match self.settings.pass_through {
            true => self.own_slab(request.size, align),
            false => self.finished_span(request.size, len, align),
        };
        let (span, detail) = if request.capturing {
            let (capture, info) = self.capture_on(request.stream)?.ok_or(Error::Driver {
                call: "cuStreamGetCaptureInfo",
                code: CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
            })?;
            // What the host wrote to a reused block, the graph's earlier nodes would overwrite.
            let reused = match self.memory == Memory::Device && !self.settings.pass_through {
                true => {
                    capture.reuse(&*self.driver, (request.stream, &info.frontier), len, align)?
                }
                false => None,
            };
            ticket = reused.map_or(0, |_| REUSED_IN_CAPTURE);
            let span = reused.map_or_else(unused_span, Ok)?;
            (span, Some(Detached::Captured(capture, request.stream)))
        } else if self.settings.guards && !self.settings.pass_through {
            let (span, guarded) = self.place_guarded(request, len, align)?;
            (span, Some(Detached::Guarded(guarded)))
        } else {
            (unused_span()?, None)
        };
        self.detached.lock().extend(detail.map(|detail| (span.start, detail)));
        Ok((Block { span, node: DETACHED }, ticket))
    }

    /// Adds what a detached block has to wait for. True if its capture keeps it instead.
    pub(super) fn free_detached(
        &self,
        parked: &mut Parked,
        captured_users: Option<Vec<Name>>,
    ) -> Result<bool> {
        let span = parked.spans[0];
        let detail = self.detached.lock().remove(&span.start);
        match detail {
            Some(Detached::Captured(capture, origin)) => {
                parked.gates.push(capture.gate());
                let users = captured_users.filter(|users| users.contains(&origin));
                users.map_or(Ok(false), |users| capture.keep(&*self.driver, span, &users))
            }
            Some(Detached::Guarded(guarded)) => {
                parked.spans[0] = guarded.outer;
                parked.gates.push(Box::new(guarded));
                Ok(false)
            }
            None => Ok(false),
        }
    }

    /// Memory that no work can touch, and that no heap keeps a record of.
    pub(super) fn finished_span(&self, size: u64, len: u64, align: u64) -> Result<Span> {
        let (host, zone) = (&self.lanes.host, Zone::for_len(len));
        let at_hand = host.lock().shelf(zone).alloc(len, align);
        let block = at_hand
            .map_or_else(|| Search::run(self, host, size, len, align).map(|found| found.0), Ok)?;
        host.lock().shelf(zone).forget(block);
        Ok(block.span)
    }

    /// The capture that `stream` is in, unless it has none or a failed one.
    pub(super) fn capture_on(&self, stream: Name) -> Result<Option<(Arc<Capture>, CaptureInfo)>> {
        let Some(info) = self.driver.capture(stream.handle)? else {
            return Ok(None);
        };
        let mut captures = self.captures.lock();
        if let Some(known) = captures.iter().rfind(|known| known.id == info.id) {
            return Ok(Some((known.clone(), info)));
        }
        let capture = Arc::new(Capture::new(&*self.driver, stream, &info)?);
        captures.push(capture.clone());
        Ok(Some((capture, info)))
    }

    /// A driver allocation that ends where the request does, unless it needs more alignment.
    fn own_slab(&self, size: u64, align: u64) -> Result<Span> {
        let (len, zone) = (align_up(size, GRAIN), Zone::for_len(size));
        for last_try in [false, true] {
            if last_try {
                self.wait_for_frees()?;
            }
            let mut central = self.central.lock();
            central.settle(self, None, false)?;
            central.release_clean(0)?;
            let exact = size + align - GRAIN;
            let Some(slab) = Growth::new(self, zone, 0).exact_slab(&mut central, exact)? else {
                continue;
            };
            let span = Span::new(align_up(slab.start, align), len);
            central.add_clean(slab.without(span).collect());
            return Ok(span);
        }
        Err(self.central.lock().out_of_memory(self, size, len))
    }
}
