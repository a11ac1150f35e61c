//! Why a request failed, in one sentence, and what to do about it.

use serde::Serialize;

use crate::size::Bytes;
use crate::trace::read::Failure;

/// A process's own context and libraries can take this much of a device.
const OWN_OVERHEAD: u64 = 2 << 30;
/// The modules that a program loads as it runs can take this much from its room.
const DRIFT: u64 = 512 << 20;
/// PyTorch rounds a request up by less than this before it asks the driver.
const ROUNDING: u64 = 32 << 20;

#[derive(Clone, Copy, PartialEq, Serialize)]
pub enum Cause {
    TooMuchLive,
    Fragmentation,
    Graphs,
    AnotherProcess,
    /// The recorded allocator had a cap that the trace does not show.
    Cap,
    Unknown,
}

/// The moment of a failure.
pub struct Situation<'a> {
    pub failure: &'a Failure,
    /// Without the memory of graphs.
    pub live: u64,
    pub graphs: u64,
    /// The most that the program could hold then, if that is known.
    pub room: Option<u64>,
    /// The most that it could hold at any time, if that is known.
    pub best_room: Option<u64>,
}

impl Situation<'_> {
    /// The memory within which the request would just fit.
    pub fn needed(&self) -> u64 {
        self.live.saturating_add(self.graphs).saturating_add(self.failure.size)
    }

    fn with_overflow(&self) -> Option<u64> {
        self.room.map(|room| room.saturating_add(self.failure.overflow_limit))
    }

    /// What the program could hold without other processes, if that is clearly more than its room.
    fn room_alone(&self, room: u64) -> Option<u64> {
        let by_size = self.failure.device_bytes.map(|bytes| bytes.saturating_sub(OWN_OVERHEAD));
        by_size
            .max(self.best_room)
            .filter(|&alone| !self.failure.is_limit && alone > room.saturating_add(DRIFT))
    }

    pub fn cause(&self) -> Cause {
        let (Failure { size, device_free_bytes, is_limit, .. }, needed) =
            (*self.failure, self.needed());
        let Some(room) = self.with_overflow() else { return Cause::Unknown };
        if needed <= room {
            let was_free =
                device_free_bytes.is_some_and(|free| free >= size.saturating_add(ROUNDING));
            if was_free && !is_limit { Cause::Cap } else { Cause::Fragmentation }
        } else if self.room_alone(room).is_some_and(|alone| needed <= alone) {
            Cause::AnotherProcess
        } else if self.live.saturating_add(size) <= room {
            Cause::Graphs
        } else {
            Cause::TooMuchLive
        }
    }

    pub fn sentence(&self) -> String {
        let room = self.room.unwrap_or(0);
        let [size, live, graphs, needed, free, most] = [
            self.failure.size,
            self.live,
            self.graphs,
            self.needed(),
            self.with_overflow().unwrap_or(0).saturating_sub(self.live).saturating_sub(self.graphs),
            room,
        ]
        .map(Bytes);
        let mut bound = match self.failure.is_limit {
            true => format!("the pool's limit was {most}"),
            false => format!("the program could have only {most}"),
        };
        if self.failure.overflow_limit > 0 {
            bound += &format!(" beside an overflow of {}", Bytes(self.failure.overflow_limit));
        }
        match self.cause() {
            Cause::Fragmentation if self.failure.room.is_none() => format!(
                "If the program really had {most}, the cause was fragmentation, since a request for {size} needs only {needed} in all."
            ),
            Cause::TooMuchLive if self.graphs > 0 => format!(
                "Too much was live: with {live} live and {graphs} in graphs, a request for {size} needs {needed}, and {bound}."
            ),
            Cause::TooMuchLive => {
                format!(
                    "Too much was live: with {live} live, a request for {size} needs {needed}, and {bound}."
                )
            }
            Cause::Fragmentation => {
                format!(
                    "The cause was fragmentation: {free} was not in use, but the allocator could not make a block of {size} from it."
                )
            }
            Cause::Graphs => format!(
                "Graphs held the memory: a request for {size} would have fitted beside the {live} that was live, \
                 but graphs held another {graphs}, and {bound}."
            ),
            Cause::AnotherProcess => format!(
                "Another process held the memory: a request for {size} needs {needed} in all, and {bound} of a device that has at least {}.",
                Bytes(self.failure.device_bytes.or(self.best_room).unwrap_or(0))
            ),
            Cause::Cap => format!(
                "A cap on the process's memory refused a request for {size}: the device had {} free.",
                Bytes(self.failure.device_free_bytes.unwrap_or(0))
            ),
            Cause::Unknown => format!(
                "The cause is unknown, because the log does not give the device's size: with {live} live, a request for {size} needs {needed}."
            ),
        }
    }

    pub fn remedy(&self, is_snapshot: bool) -> &'static str {
        match self.cause() {
            Cause::TooMuchLive if self.failure.is_limit => "Keep less live, or raise the limit.",
            Cause::TooMuchLive if self.failure.device_bytes.is_some() => "Keep less live.",
            Cause::TooMuchLive => {
                "Keep less live. If the device has much more memory than that, another process held the rest."
            }
            Cause::Fragmentation if self.failure.room.is_none() => {
                "If it had less, a limit or another process held the rest."
            }
            Cause::Fragmentation if is_snapshot => {
                "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or run the program under cuslab run with \
                 PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync."
            }
            Cause::Fragmentation => {
                "If the program did not run on cuslab, try that. Otherwise allow it a few per cent more memory."
            }
            Cause::Graphs => {
                "Capture fewer or smaller graphs, let them share their memory, or delete those that are no longer needed. \
                 Under cuslab run, only the requests outside graphs can overflow."
            }
            Cause::AnotherProcess => {
                "See what nvidia-smi lists. A library in the same process that takes its own memory has the same effect."
            }
            Cause::Cap => "Raise the cap, which in PyTorch is set_per_process_memory_fraction.",
            Cause::Unknown => {
                "Pass the pool's limit or the device's usable memory, as in --device-memory 24GiB."
            }
        }
    }
}
