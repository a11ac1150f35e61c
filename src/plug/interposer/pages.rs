//! The pages that the program creates and maps by itself. The driver serves them, and the interposer
//! counts each until it has neither a handle nor a mapping left.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::codes::{Call, Code, INVALID_VALUE, SUCCESS};
use super::context::Context;
use super::device::Device;
use super::{counted, kept, ordered};
use crate::driver::Handle;
use crate::error::Result;
use crate::pool::{Asked, Held, Live};

type Page = Arc<(Live, Held)>;

struct Pages {
    /// One entry for each reference to a handle. The driver may give a released handle to a new page
    /// before the release has got here, so the oldest comes first.
    handles: BTreeMap<u64, VecDeque<Page>>,
    /// By address.
    mapped: BTreeMap<u64, Page>,
}

fn pages() -> MutexGuard<'static, Pages> {
    static PAGES: Mutex<Pages> =
        Mutex::new(Pages { handles: BTreeMap::new(), mapped: BTreeMap::new() });
    PAGES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Calls the driver, and then `change` if that has succeeded.
fn after(driver: impl Call, change: impl FnOnce(&mut Pages)) -> Result<Code> {
    let code = driver();
    if code == SUCCESS {
        change(&mut pages());
    }
    Ok(code)
}

/// `properties` is the start of a `CUmemAllocationProp`, whose last two words here are the location.
pub unsafe fn create(
    handle: *mut u64,
    size: u64,
    properties: Option<&[u32; 4]>,
    driver: impl Call,
) -> Result<Code> {
    const DEVICE: u32 = 1;
    /// A page has no address, so a recording shows a number that no block can have.
    static NUMBERS: AtomicU64 = AtomicU64::new(1);
    let Some(&[_, _, DEVICE, ordinal]) = properties.filter(|_| size > 0 && !handle.is_null())
    else {
        return Ok(driver());
    };
    let Some(device) = Device::existing(ordinal as usize)? else { return Ok(driver()) };
    let asked = Asked { call: "cuMemCreate", size, stream: Handle::NULL };
    let held = counted::allocate(device, asked, driver)?;
    let live = Live::new(device.core, 2 * NUMBERS.fetch_add(1, Ordering::Relaxed) + 1, asked);
    // SAFETY: the driver has just written it.
    pages().handles.entry(unsafe { handle.read() }).or_default().push_back(Arc::new((live, held)));
    if let Some(context) = Context::current().filter(|it| it.ordinal() == Some(device.ordinal)) {
        kept::tend_cache(device, context, false);
    }
    Ok(SUCCESS)
}

pub fn release(handle: u64, driver: impl Call) -> Result<Code> {
    after(driver, |Pages { handles, .. }| {
        if handles.get_mut(&handle).is_some_and(|it| it.pop_front().is_some() && it.is_empty()) {
            handles.remove(&handle);
        }
    })
}

pub fn map(address: u64, handle: u64, driver: impl Call) -> Result<Code> {
    after(driver, |Pages { handles, mapped }| {
        mapped
            .extend(handles.get(&handle).and_then(VecDeque::back).map(|it| (address, it.clone())));
    })
}

pub fn unmap(address: u64, len: u64, driver: impl Call) -> Result<Code> {
    after(driver, |Pages { mapped, .. }| {
        while let Some((&start, _)) = mapped.range(address..address.saturating_add(len)).next() {
            mapped.remove(&start);
        }
    })
}

/// NCCL and UCX ask this to tell mapped memory from the driver's allocations. A block of the pool is
/// neither a whole page nor exportable.
pub unsafe fn retain(handle: *mut u64, address: u64, driver: impl Call) -> Result<Code> {
    if ordered::owner(address).is_some() {
        return Ok(INVALID_VALUE);
    }
    after(driver, |Pages { handles, mapped }| {
        let page = mapped.range(..=address).next_back();
        if let Some((_, page)) = page.filter(|(start, page)| address - *start < page.0.asked.size) {
            // SAFETY: the driver has just written it.
            handles.entry(unsafe { handle.read() }).or_default().push_back(page.clone());
        }
    })
}
