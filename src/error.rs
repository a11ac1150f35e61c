//! What can go wrong, and how it reads.

use std::fmt;
use std::io::Write;

#[cfg(feature = "cudarc")]
use cudarc::driver::{DriverError, sys::CUresult};

use crate::codes;
use crate::size::Bytes;

/// A result whose error is an [`Error`] unless it says otherwise.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
///
/// It converts to and from cudarc's [`DriverError`], so `?` works both ways. A `DriverError` keeps only the
/// nearest `CUresult`, and loses the message.
///
/// ```no_run
/// # fn main() -> cuslab::Result<()> {
/// # let pool = cuslab::Pool::open(0)?;
/// # let stream = pool.context().new_stream()?;
/// # let gpu = pool.on(&stream);
/// match gpu.alloc_zeros::<u8>(1 << 40) {
///     Err(cuslab::Error::OutOfMemory(details)) => {
///         println!("{:?}, with {} bytes live", details.cause, details.live_bytes);
///     }
///     other => drop(other?),
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[non_exhaustive]
pub enum Error {
    /// The pool has no memory for the request. It still works, and may serve a smaller or later one.
    OutOfMemory(Box<OutOfMemory>),
    /// A call to the CUDA driver failed.
    #[non_exhaustive]
    Driver {
        /// The driver function, or `"cudarc"` if cudarc made the call.
        call: &'static str,
        /// What it returned, or `CUDA_ERROR_UNKNOWN` for a code that not all of cudarc's bindings have.
        #[cfg(feature = "cudarc")]
        code: CUresult,
        /// What it returned, as a number.
        number: u32,
    },
    /// An argument or a setting is not valid. Nothing was changed.
    InvalidArgument(String),
    /// There is no CUDA driver, or the driver or device lacks a feature, or the call is not possible during
    /// a graph capture or in the child of a `fork`.
    Unsupported(String),
    /// The guard bytes of a block were overwritten.
    Overrun(String),
    /// The recording could not be written.
    Recording(String),
    /// The pool is [asleep](crate::Pool::sleep), and must be woken first. Nothing was changed.
    Asleep,
    /// A buffer could not be passed between two processes.
    Sharing(String),
}

impl Error {
    /// The error of a driver call that returned `number`, which may be newer than the bindings.
    #[cold]
    pub(crate) fn driver(call: &'static str, number: u32) -> Self {
        Self::Driver {
            call,
            #[cfg(feature = "cudarc")]
            code: codes::variant(number),
            number,
        }
    }

    #[cfg(all(feature = "ipc", unix))]
    pub(crate) fn sharing(cause: &dyn fmt::Display) -> Self {
        Self::Sharing(format!("the buffer could not be passed between the processes: {cause}"))
    }

    /// The nearest `CUresult`, as a number.
    pub(crate) fn number(self) -> u32 {
        match self {
            Self::Driver { number, .. } => number,
            Self::OutOfMemory(_) => codes::CUDA_ERROR_OUT_OF_MEMORY,
            Self::InvalidArgument(_) => codes::CUDA_ERROR_INVALID_VALUE,
            Self::Unsupported(_) => codes::CUDA_ERROR_NOT_SUPPORTED,
            Self::Overrun(_) => codes::CUDA_ERROR_ILLEGAL_ADDRESS,
            Self::Recording(_) | Self::Sharing(_) => codes::CUDA_ERROR_OPERATING_SYSTEM,
            Self::Asleep => codes::CUDA_ERROR_ILLEGAL_STATE,
        }
    }

    /// Whether the driver said that it has no memory.
    pub(crate) fn is_refusal(&self) -> bool {
        self.is(codes::CUDA_ERROR_OUT_OF_MEMORY)
    }

    pub(crate) fn is(&self, wanted: u32) -> bool {
        matches!(self, Self::Driver { number, .. } if *number == wanted)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OutOfMemory(details) => details.fmt(f),
            Self::Driver { call, number, .. } => match codes::name(*number) {
                Some(name) => write!(f, "{call} failed: {name}"),
                None => write!(f, "{call} failed with CUDA error {number}"),
            },
            Self::Asleep => f.write_str("the pool is asleep: wake it first"),
            Self::InvalidArgument(text)
            | Self::Unsupported(text)
            | Self::Overrun(text)
            | Self::Recording(text)
            | Self::Sharing(text) => f.write_str(text),
        }
    }
}

/// The same as `Display`, because `main` and `unwrap` show errors this way.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

#[cfg(feature = "cudarc")]
impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::Driver { call: "cudarc", code: error.0, number: error.0 as u32 }
    }
}

#[cfg(feature = "cudarc")]
impl From<Error> for DriverError {
    fn from(error: Error) -> Self {
        Self(match error {
            Error::Driver { code, .. } => code,
            other => codes::variant(other.number()),
        })
    }
}

/// Tells the user of a problem that no call can return. Unlike `eprintln!`, it cannot panic.
pub fn warn(problem: impl fmt::Display) {
    let _ = writeln!(std::io::stderr(), "cuslab: {problem}");
}

/// The variable that is set if cuslab is to print nothing that nobody has asked for.
pub const QUIET: &str = "CUSLAB_QUIET";

/// The same, unless the user has asked for quiet.
pub fn inform(news: impl fmt::Display) {
    if std::env::var_os(QUIET).is_none() {
        warn(news);
    }
}

/// The state of a pool when it ran out of memory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// Why the request failed.
    pub cause: Shortage,
    /// The size of the request.
    pub requested_bytes: usize,
    /// Requested and not freed.
    pub live_bytes: usize,
    /// Freed, but not yet safe to use again.
    pub pending_bytes: usize,
    /// The pending bytes that graphs own.
    pub graph_bytes: usize,
    /// Free inside the pool.
    pub cached_bytes: usize,
    /// Taken from the driver, without the overflow.
    pub held_bytes: usize,
    /// The host memory that the pool has mapped as [overflow](crate::Builder::overflow).
    pub overflow_bytes: usize,
    /// The most that it may map, or 0 if it has no overflow.
    pub overflow_limit: usize,
    /// The longest free range inside the pool.
    pub largest_free_block: usize,
    /// The pool's limit, if it has one.
    pub limit: Option<usize>,
    /// What the driver says is free on the device, for a pool of device memory.
    pub device_free_bytes: Option<usize>,
    /// All the memory of that device. What the pool neither holds nor finds free belongs to others.
    pub device_bytes: Option<usize>,
    /// Who holds the live bytes. Empty unless [`Builder::track`](crate::Builder::track) is on.
    pub holders: Holders,
}

/// The cause of an [`OutOfMemory`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Shortage {
    /// The request does not fit under the pool's limit beside the blocks in use.
    Limit,
    /// The device has no more memory to give.
    Device,
    /// Enough bytes are free, but they share pages or slabs with live blocks.
    Fragmentation,
    /// The host has no more memory for a pinned or managed pool, or for the bytes that a sleep saves.
    Host,
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = |count: usize| Bytes(count as u64);
        let cause = match self.cause {
            Shortage::Limit => "the pool's limit is reached",
            Shortage::Device => "the device is full",
            Shortage::Host => "no more host memory can be had",
            Shortage::Fragmentation => "fragmentation has split the free memory",
        };
        write!(
            f,
            "out of memory: {cause} (requested {}, live {}, pending {}, cached {}, held {}, largest free block {}",
            bytes(self.requested_bytes),
            bytes(self.live_bytes),
            bytes(self.pending_bytes),
            bytes(self.cached_bytes),
            bytes(self.held_bytes),
            bytes(self.largest_free_block),
        )?;
        if self.graph_bytes > 0 {
            write!(f, ", pending in graphs {}", bytes(self.graph_bytes))?;
        }
        if self.overflow_limit > 0 {
            write!(
                f,
                ", overflow {} of {}",
                bytes(self.overflow_bytes),
                bytes(self.overflow_limit)
            )?;
        }
        if let Some((free, all)) = self.device_free_bytes.zip(self.device_bytes) {
            write!(f, ", free on the device {} of {}", bytes(free), bytes(all))?;
        }
        match self.limit {
            Some(limit) => write!(f, ", limit {})", bytes(limit))?,
            None => f.write_str(", no limit)")?,
        }
        if !self.holders.is_empty() {
            write!(f, "\n{}", self.holders)?;
        }
        Ok(())
    }
}

/// The live blocks that were allocated at one place with one label.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Holder {
    /// Where they were allocated.
    pub site: &'static std::panic::Location<'static>,
    /// Their [label](crate::StreamPool::labeled), if they have one.
    pub label: Option<String>,
    /// How many there are.
    pub blocks: usize,
    /// Their requested sizes, summed.
    pub bytes: usize,
}

/// Who holds a pool's live bytes, largest first. It derefs to a slice, and displays the first ten.
#[derive(Clone, Debug, Default)]
pub struct Holders(pub(crate) Vec<Holder>);

impl std::ops::Deref for Holders {
    type Target = [Holder];

    fn deref(&self) -> &[Holder] {
        &self.0
    }
}

impl fmt::Display for Holders {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 10;
        f.write_str(if self.is_empty() { "no tracked blocks" } else { "largest holders:" })?;
        for Holder { site, label, blocks, bytes } in self.iter().take(SHOWN) {
            let plural = if *blocks == 1 { "" } else { "s" };
            write!(f, "\n{:>12} in {blocks} block{plural} from {site}", Bytes(*bytes as u64))?;
            if let Some(label) = label {
                write!(f, " ({label})")?;
            }
        }
        if self.len() > SHOWN {
            write!(f, "\n  and {} more", self.len() - SHOWN)?;
        }
        Ok(())
    }
}
