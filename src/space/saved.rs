//! The host memory that holds a sleeping pool's bytes.
//!
//! Pinning memory takes several times longer than copying to it. So the first sleep copies to pageable
//! memory, the first wake pins that, and it stays for the next sleep.
//!
//! It comes in chunks. While one chunk is copied, the pages of its neighbour are unmapped or mapped,
//! which takes about as long.

use std::alloc::{Layout, alloc_zeroed};

use super::offset::{PAGE, address};
use super::units::Space;
use crate::driver::{Driver, Transfer};
use crate::error::Result;
use crate::placement::{Span, align_up, intersection};
use crate::sync::Arc;

struct Chunk {
    /// A page longer than the chunk, so that the chunk can start at a multiple of that.
    memory: Box<[u8]>,
    is_pinned: bool,
    /// The spans whose bytes it has, in order and with no gaps between their copies.
    spans: Vec<Span>,
}

impl Chunk {
    /// `None` if the host refuses the memory. The host maps its pages only when they are first written.
    fn new(len: u64) -> Option<Self> {
        let layout = Layout::array::<u8>((len + PAGE) as usize).ok()?;
        // SAFETY: the layout is not empty. It is that of the boxed slice, and zeros are valid bytes.
        let memory = unsafe {
            let start = std::ptr::NonNull::new(alloc_zeroed(layout))?.as_ptr();
            Box::from_raw(std::ptr::slice_from_raw_parts_mut(start, layout.size()))
        };
        let mut chunk = Self { memory, is_pinned: false, spans: Vec::new() };
        ask_for_huge_pages(chunk.bytes());
        Some(chunk)
    }

    fn len(&self) -> u64 {
        self.memory.len() as u64 - PAGE
    }

    fn bytes(&mut self) -> &mut [u8] {
        let (start, len) = (self.memory.as_ptr().addr(), self.len() as usize);
        &mut self.memory[start.next_multiple_of(PAGE as usize) - start..][..len]
    }

    /// The device address and the host bytes of each span.
    fn parts(&mut self) -> Vec<(u64, &mut [u8])> {
        let (spans, mut rest) = (self.spans.clone(), self.bytes());
        let part =
            |span: Span| Some((address(span.start), rest.split_off_mut(..span.len as usize)?));
        spans.into_iter().map_while(part).collect()
    }

    /// The copies that bring back those of its bytes that lie in `mapped`.
    fn uploads(&mut self, mapped: &[Span]) -> Vec<Transfer<'_>> {
        let mut uploads = Vec::new();
        for (span, (_, bytes)) in self.spans.clone().into_iter().zip(self.parts()) {
            let bytes = &*bytes;
            for part in intersection(&[span], mapped) {
                let bytes = &bytes[(part.start - span.start) as usize..][..part.len as usize];
                uploads.push(Transfer::Write(address(part.start), bytes));
            }
        }
        uploads
    }

    /// Memory that the driver refuses to pin is only slower.
    fn pin(&mut self, driver: &dyn Driver) {
        self.is_pinned = self.is_pinned || driver.pin(self.bytes()).is_ok();
    }

    /// The offset below which it and the chunks before it have all that is saved.
    fn end(&self) -> u64 {
        self.spans.last().map_or(0, |span| span.end())
    }
}

/// Huge pages are much quicker to fault in and to pin.
fn ask_for_huge_pages(_bytes: &mut [u8]) {
    #[cfg(target_os = "linux")]
    {
        use std::ffi::{c_int, c_void};
        const MADV_HUGEPAGE: c_int = 14;
        unsafe extern "C" {
            fn madvise(start: *mut c_void, len: usize, advice: c_int) -> c_int;
        }
        // SAFETY: the range is ours, and this advice changes no byte of it.
        unsafe { madvise(_bytes.as_mut_ptr().cast(), _bytes.len(), MADV_HUGEPAGE) };
    }
}

pub struct Saved {
    driver: Arc<dyn Driver>,
    chunks: Vec<Chunk>,
    /// How many of the chunks hold their spans' bytes.
    filled: usize,
}

impl Saved {
    pub fn new(driver: Arc<dyn Driver>) -> Self {
        Self { driver, chunks: Vec::new(), filled: 0 }
    }

    pub fn host_bytes(&self) -> u64 {
        self.chunks.iter().map(Chunk::len).sum()
    }

    /// Finds a place for each of the sorted `spans`, in new chunks of up to `chunk_len` bytes if need be.
    /// Returns false, and keeps no new chunk, if the host refuses the memory.
    pub fn lay_out(&mut self, spans: &[Span], chunk_len: u64) -> bool {
        let (before, total) = (self.chunks.len(), spans.iter().map(|span| span.len).sum::<u64>());
        while let lacking @ 1.. = total.saturating_sub(self.host_bytes()) {
            let Some(chunk) = Chunk::new(align_up(lacking.min(chunk_len), PAGE)) else {
                self.chunks.truncate(before);
                return false;
            };
            self.chunks.push(chunk);
        }
        let mut rest: Vec<Span> = spans.iter().rev().copied().collect();
        for chunk in &mut self.chunks {
            chunk.spans.clear();
            let mut room = chunk.len();
            while room > 0
                && let Some(span) = rest.pop()
            {
                let part = Span::new(span.start, span.len.min(room));
                rest.extend(span.without(part));
                chunk.spans.push(part);
                room -= part.len;
            }
        }
        self.filled = 0;
        true
    }

    /// Copies the spans to the host, and makes all sleepers of `space` dormant. No work may be using
    /// them. A page goes only after its bytes are on the host, so an error loses nothing.
    pub fn save(&mut self, space: &mut Space) -> Result<()> {
        let pageable = self.chunks.iter_mut().filter(|chunk| !chunk.is_pinned);
        self.driver.read_into_pageable(pageable.flat_map(Chunk::parts).collect())?;

        let mut sleepers = space.sleepers().into_iter().peekable();
        let mut unmap_below = |end: u64| {
            std::iter::from_fn(|| sleepers.next_if(|span| span.end() <= end))
                .try_for_each(|span| space.make_dormant(span))
        };
        let mut saved_below = 0;
        for chunk in self.chunks.iter_mut().filter(|chunk| !chunk.spans.is_empty()) {
            if chunk.is_pinned {
                let downloads = chunk.parts().into_iter().map(|(at, to)| Transfer::Read(at, to));
                self.driver.transfer(downloads.collect(), &mut || unmap_below(saved_below))?;
            }
            (saved_below, self.filled) = (chunk.end(), self.filled + 1);
        }
        unmap_below(u64::MAX)
    }

    /// Revives all dormant units of `space`, and copies the saved bytes back to those that remain.
    pub fn restore(&mut self, space: &mut Space, mapped: &[Span]) -> Result<()> {
        let (driver, mut rest) = (&*self.driver, &mut self.chunks[..self.filled]);
        let mut revived_below = 0;
        let mut prepare = |next: Option<&mut Chunk>| {
            let end = next.map_or(u64::MAX, |chunk| {
                chunk.pin(driver);
                chunk.end()
            });
            space.revive(std::mem::replace(&mut revived_below, end)..end)
        };
        prepare(rest.first_mut())?;
        while let Some(chunk) = rest.split_off_first_mut() {
            driver.transfer(chunk.uploads(mapped), &mut || prepare(rest.first_mut()))?;
        }
        Ok(())
    }
}

impl Drop for Saved {
    fn drop(&mut self) {
        for mut chunk in self.chunks.drain(..).filter(|chunk| chunk.is_pinned) {
            // If the driver still has it, a later copy to the same addresses would miss the host's pages.
            if let Err(error) = self.driver.unpin(chunk.bytes()) {
                std::mem::forget(chunk);
                self.driver.report(error);
            }
        }
    }
}
