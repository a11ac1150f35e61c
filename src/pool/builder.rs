//! A pool's settings, and which of them go together.

use std::fmt;
use std::path::PathBuf;

use crate::driver::{Driver, Memory};
use crate::error::{Error, OutOfMemory, Result};
use crate::placement::Strategy;
use crate::size::Bytes;
use crate::space::{PAGE, TOO_LARGE};
use crate::sync::Arc;
use crate::tuning::Tuning;

/// How a pool gets device memory from the driver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backing {
    /// Mapped pages. The pool takes slabs instead if the device cannot map pages, if the driver refuses to
    /// reserve addresses, or if the limit is under 32 MiB and not a multiple of 2 MiB while the pool has no overflow.
    #[default]
    Auto,
    /// Pages mapped into reserved addresses (`cuMemCreate`). The pool then grows in place, and can
    /// map scattered free pages side by side for a large request.
    Mapped,
    /// Fixed slabs (`cuMemAlloc`). The pool then holds more memory, but legacy IPC works only on these.
    Slabs,
}

/// How [`StreamPool::alloc_zeros`](crate::StreamPool::alloc_zeros) zeroes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Zeroing {
    /// A memset: by far the fastest on a free GPU, but it waits behind a kernel that fills the GPU.
    #[default]
    Memset,
    /// A copy from pinned zeros, which runs beside any kernel. Inside a graph capture, a memset.
    CopyEngine,
}

type Callback = Arc<dyn Fn(&OutOfMemory) -> bool + Send + Sync>;

/// The settings of a pool. Set them with methods, or parse them from text in the form of the environment
/// variable `CUSLAB`.
///
/// ```no_run
/// # fn main() -> Result<(), cuslab::Error> {
/// use cuslab::{Pool, Strategy};
///
/// let pool = Pool::builder().strategy(Strategy::FirstFit).reserve(1 << 30).limit(8 << 30).open(0)?;
/// let same = "strategy=first-fit,reserve=1GiB,limit=8GiB".parse::<cuslab::Builder>()?.open(0)?;
/// # Ok(()) }
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Builder {
    pub(crate) strategy: Strategy,
    pub(crate) backing: Backing,
    pub(crate) has_only_small_pages: bool,
    pub(crate) reserve: usize,
    pub(crate) limit: Option<usize>,
    pub(crate) overflow: usize,
    pub(crate) slack: Option<f64>,
    pub(crate) alignment: Option<usize>,
    pub(crate) zeroing: Zeroing,
    pub(crate) child_launches: Option<usize>,
    pub(crate) fence_every_free: bool,
    pub(crate) exportable: bool,
    pub(crate) on_out_of_memory: Option<Callback>,
    pub(crate) record: Option<PathBuf>,
    pub(crate) track: bool,
    pub(crate) guards: bool,
    pub(crate) pass_through: bool,
    pub(crate) tuning: Tuning,
}

impl Builder {
    /// How addresses are chosen. The default is [`Strategy::Caching`].
    pub fn strategy(self, strategy: Strategy) -> Self {
        Self { strategy, ..self }
    }

    /// Where device memory comes from. Pinned and managed pools always use slabs.
    pub fn backing(self, backing: Backing) -> Self {
        Self { backing, ..self }
    }

    /// Whether large blocks get pages of up to 32 MiB, which is the default. Those map up to 16 times faster
    /// than 2 MiB pages, but a live block keeps all of the pages at its two ends from other uses.
    pub fn large_pages(self, on: bool) -> Self {
        Self { has_only_small_pages: !on, ..self }
    }

    /// Takes this many bytes from the driver when the pool is built, so that allocations need not.
    pub fn reserve(self, bytes: usize) -> Self {
        Self { reserve: bytes, ..self }
    }

    /// The most bytes that the pool may hold. Mapped pages round it down to a multiple of 2 MiB.
    ///
    /// A `CudaSlice` counts towards the limit and the statistics only under [`interpose!`](crate::interpose).
    pub fn limit(self, bytes: usize) -> Self {
        Self { limit: Some(bytes), ..self }
    }

    /// Lets a pool of device memory map up to this many bytes of host memory, so that it slows down where it would
    /// run out of memory. It rounds the number down to a multiple of 2 MiB. The default is 0.
    ///
    /// A request gets host pages only after every wait and after [`Self::on_out_of_memory`], and only for the part
    /// that the device has no room for. Kernels use them about 80 times more slowly than device memory, for as
    /// long as the block lives. The [limit](Self::limit) still bounds device memory alone.
    ///
    /// The pool then cannot be built on a device that cannot map host pages, with fixed slabs, with
    /// [`Self::pass_through`], or if the host has less memory than this.
    pub fn overflow(self, bytes: usize) -> Self {
        Self { overflow: bytes, ..self }
    }

    /// Keeps the pool within this fraction above its peak live bytes, where `0.05` is five per cent. At that
    /// bound it waits for freed memory and remaps free pages instead of growing. Unlike a limit, a slack never makes
    /// a request fail: the pool grows past it if it must.
    pub fn slack(self, share: f64) -> Self {
        Self { slack: Some(share), ..self }
    }

    /// Aligns every block to this power of two. Blocks are always aligned to 256 bytes.
    pub fn alignment(self, bytes: usize) -> Self {
        Self { alignment: Some(bytes), ..self }
    }

    /// How a device pool's `alloc_zeros` zeroes. The default is [`Zeroing::Memset`].
    pub fn zeroing(self, zeroing: Zeroing) -> Self {
        Self { zeroing, ..self }
    }

    /// Raises the context's limit on pending launches by kernels to `count`, before a device pool takes any
    /// memory. By default the driver allows 2,048, and refuses more.
    pub fn child_launches(self, count: usize) -> Self {
        Self { child_launches: Some(count), ..self }
    }

    /// Records an event at every free on a [raw](crate::Pool::alloc_raw) stream. In return, the pool never waits
    /// for the whole context to get memory back, which would invalidate a graph capture that it has not seen.
    ///
    /// If a freed block must also wait for a raw stream that its free did not name, it then stays pending until
    /// a call names that stream. If none does, the block is lost.
    pub fn fence_every_free(self, on: bool) -> Self {
        Self { fence_every_free: on, ..self }
    }

    /// Makes pages that other processes can map and, where the device allows it, that are fit for RDMA.
    /// [`alloc_exportable`](crate::StreamPool::alloc_exportable) needs this, and so does registering a
    /// buffer with NCCL.
    pub fn exportable(self, on: bool) -> Self {
        Self { exportable: on, ..self }
    }

    /// Sets a function that the pool calls, with none of its locks held, before a request fails for lack of
    /// memory. If it frees something and returns `true`, the request is tried again. `false` lets it fail,
    /// or [overflow](Self::overflow). It runs on the thread that allocates, so do not allocate while you hold a lock that it takes.
    ///
    /// The pool owns the callback, and every buffer keeps the pool alive. So a callback that evicts
    /// from a cache of buffers must hold that cache by a [`Weak`](std::sync::Weak), or neither is
    /// ever freed:
    ///
    /// ```no_run
    /// # fn main() -> Result<(), cuslab::Error> {
    /// use std::sync::{Arc, Mutex};
    ///
    /// let cache = Arc::new(Mutex::new(Vec::<cuslab::Buffer<f32>>::new()));
    /// let weak = Arc::downgrade(&cache);
    /// let evict = move |_: &_| weak.upgrade().is_some_and(|it| it.lock().unwrap().pop().is_some());
    /// let pool = cuslab::Pool::builder().limit(8 << 30).on_out_of_memory(evict).open(0)?;
    /// # Ok(()) }
    /// ```
    pub fn on_out_of_memory(
        self,
        callback: impl Fn(&OutOfMemory) -> bool + Send + Sync + 'static,
    ) -> Self {
        Self { on_out_of_memory: Some(Arc::new(callback)), ..self }
    }

    /// Writes every request to a new file in RMM's CSV format, for `cuslab replay` and `report`.
    pub fn record(self, path: impl Into<PathBuf>) -> Self {
        Self { record: Some(path.into()), ..self }
    }

    /// Remembers each live block's call site and label, for [`Pool::holders`](crate::Pool::holders)
    /// and the out-of-memory error.
    pub fn track(self, on: bool) -> Self {
        Self { track: on, ..self }
    }

    /// Puts guard bytes around each block. Once a freed block's work has finished, they are checked
    /// and the block is filled with `0xff`. See [`Pool::check`](crate::Pool::check).
    pub fn guards(self, on: bool) -> Self {
        Self { guards: on, ..self }
    }

    /// Gives each request a driver allocation of its own, so that `compute-sanitizer` sees its
    /// bounds. The pool then ignores `guards`, `backing` and `reserve`.
    pub fn pass_through(self, on: bool) -> Self {
        Self { pass_through: on, ..self }
    }

    pub(super) fn isolates_blocks(&self) -> bool {
        self.guards || self.pass_through
    }

    pub(crate) fn validate(&self) -> Result<()> {
        check_align(self.alignment.unwrap_or(1) as u64)?;
        if let Some(slack) = self.slack.filter(|slack| !(0.0..f64::INFINITY).contains(slack)) {
            return Err(Error::InvalidArgument(format!(
                "slack {slack} is not a share such as 0.05"
            )));
        }
        if self.exportable && self.backing == Backing::Slabs {
            return Err(Error::InvalidArgument("fixed slabs are not exportable".into()));
        }
        if self.overflow > 0 && (self.backing == Backing::Slabs || self.pass_through) {
            return Err(Error::InvalidArgument(
                "an overflow needs mapped pages, so it cannot go with fixed slabs or pass-through"
                    .into(),
            ));
        }
        if (1..PAGE as usize).contains(&self.overflow) {
            let overflow = Bytes(self.overflow as u64);
            return Err(Error::InvalidArgument(format!(
                "an overflow of {overflow} has no page of 2 MiB"
            )));
        }
        check_reserve(self.reserve, self.limit)
    }

    /// Fails if the pool is to have an overflow that it could not use.
    pub(super) fn check_overflow(&self, driver: &dyn Driver, memory: Memory) -> Result<()> {
        if self.overflow == 0 {
            return Ok(());
        } else if memory != Memory::Device || driver.properties().granularity.is_none() {
            return Err(Error::Unsupported(
                "only device memory can overflow, on a device that can map pages".into(),
            ));
        }
        self.check_host(driver.mappable_host_bytes()?)
    }

    /// Fails if the overflow is more than the `host`'s bytes of memory.
    pub(crate) fn check_host(&self, host: u64) -> Result<()> {
        let overflow = self.overflow as u64;
        if overflow > host {
            let (overflow, host) = (Bytes(overflow), Bytes(host));
            return Err(Error::InvalidArgument(format!(
                "an overflow of {overflow} is more than the host's {host} of memory"
            )));
        }
        Ok(())
    }

    /// Whether the pool is to map pages. `offered` is the device's unit of mapping.
    pub(super) fn maps_pages(&self, memory: Memory, offered: Option<u64>) -> Result<bool> {
        let suits = |&unit: &u64| {
            self.limit
                .is_none_or(|limit| (limit as u64).is_multiple_of(unit) || limit as u64 > 16 * unit)
        };
        match self.backing {
            _ if memory != Memory::Device || self.pass_through => Ok(false),
            Backing::Mapped if offered.is_none() => {
                Err(Error::Unsupported("the device cannot map pages".into()))
            }
            Backing::Mapped => Ok(true),
            Backing::Auto => {
                Ok(offered.is_some_and(|unit| self.exportable || self.overflow > 0 || suits(&unit)))
            }
            Backing::Slabs => Ok(false),
        }
    }
}

pub fn check_reserve(reserve: usize, limit: Option<usize>) -> Result<()> {
    let Some(limit) = limit.filter(|&limit| limit < reserve) else { return Ok(()) };
    let (reserve, limit) = (Bytes(reserve as u64), Bytes(limit as u64));
    Err(Error::InvalidArgument(format!("the reserve of {reserve} is above the limit of {limit}")))
}

pub fn check_align(align: u64) -> Result<()> {
    if !align.is_power_of_two() || align >= TOO_LARGE {
        return Err(Error::InvalidArgument(format!(
            "alignment {align} is not a power of two below {TOO_LARGE}"
        )));
    }
    Ok(())
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Builder")
            .field("strategy", &self.strategy)
            .field("backing", &self.backing))
        .field("reserve", &self.reserve)
        .field("limit", &self.limit)
        .field("overflow", &self.overflow)
        .field("slack", &self.slack)
        .finish_non_exhaustive()
    }
}
