//! Devices, contexts, and each thread's stack of them.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::{CAPACITY, Driver, Failure, Out, Result};

const DEVICES: usize = 2;
const NAME: &CStr = c"cuslab stand-in";

/// The handle of device 0's primary context. Device 1's follows, and then all other contexts.
pub const FIRST: usize = 0xc000;

struct Context {
    device: usize,
    references: usize,
    /// It changes whenever the context becomes active.
    id: u64,
}

pub struct Contexts {
    all: Vec<Context>,
    stacks: HashMap<u64, Vec<usize>>,
    /// The first of each pair may use the second's allocations.
    pub peers: HashSet<(usize, usize)>,
    limits: HashMap<(usize, u32), usize>,
    last_id: u64,
    pub version: i32,
    /// The attributes that are 0. All others are 1.
    pub lacking: HashSet<u32>,
}

impl Default for Contexts {
    fn default() -> Self {
        Self {
            all: (0..DEVICES).map(|device| Context { device, references: 0, id: 0 }).collect(),
            stacks: HashMap::new(),
            peers: HashSet::new(),
            limits: HashMap::new(),
            last_id: 0,
            version: 13000,
            lacking: HashSet::new(),
        }
    }
}

impl Contexts {
    pub fn alive(&self) -> usize {
        self.all.iter().filter(|context| context.references > 0).count()
    }

    pub fn device(&self, context: usize) -> usize {
        self.all[context - FIRST].device
    }

    fn stack(&mut self) -> &mut Vec<usize> {
        self.stacks.entry(this_thread()).or_default()
    }

    fn primary(&mut self, device: i32) -> Result<&mut Context> {
        self.all[..DEVICES].get_mut(device as usize).ok_or(Failure::INVALID_DEVICE)
    }
}

pub fn this_thread() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    thread_local!(static NAME: Cell<u64> = Cell::new(NEXT.fetch_add(1, Ordering::Relaxed)));
    NAME.get()
}

impl Driver {
    pub fn current(&mut self) -> Result<usize> {
        match self.contexts.stack().last() {
            Some(&context) => self.live_context(context),
            None => self.violate(Failure::INVALID_CONTEXT, "no context is current"),
        }
    }

    pub fn live_context(&mut self, handle: usize) -> Result<usize> {
        match self.contexts.all.get(handle.wrapping_sub(FIRST)) {
            Some(context) if context.references > 0 => Ok(handle),
            _ => self.violate(Failure::INVALID_CONTEXT, "the context is not alive"),
        }
    }

    fn retain_primary(&mut self, device: i32) -> Result<usize> {
        self.contexts.last_id += 1;
        let (id, primary) = (self.contexts.last_id, self.contexts.primary(device)?);
        if primary.references == 0 {
            primary.id = id;
        }
        primary.references += 1;
        Ok(FIRST + device as usize)
    }

    fn release_primary(&mut self, device: i32) -> Result {
        self.live_context(FIRST + device as usize)?;
        self.contexts.primary(device)?.references -= 1;
        if self.contexts.primary(device)?.references == 0 && self.is_lenient {
            self.free_context(FIRST + device as usize)?;
        }
        Ok(())
    }

    fn free_context(&mut self, context: usize) -> Result {
        self.model.synchronize(self.contexts.device(context))?;
        self.destroy_streams_and_events_of(context)?;
        self.free_all_of(context)
    }

    /// A primary context keeps its handle while it is released, and may be current then.
    fn push(&mut self, context: usize) -> Result {
        if !(FIRST..FIRST + DEVICES).contains(&context) {
            self.live_context(context)?;
        }
        self.contexts.stack().push(context);
        Ok(())
    }
}

export! {
    cuInit(_flags: u32) |_| {};
    cuDriverGetVersion(version: Out<i32>) |cu| version.set(cu.contexts.version);
    cuGetErrorName(_code: u32, text: Out<*const c_char>) |_| text.set(c"an error".as_ptr());
    cuGetErrorString(_code: u32, text: Out<*const c_char>) |_| text.set(c"an error".as_ptr());

    cuDeviceGetCount(count: Out<i32>) |_| count.set(DEVICES as i32);
    cuDeviceGet(device: Out<i32>, ordinal: i32) |cu| {
        cu.contexts.primary(ordinal)?;
        device.set(ordinal);
    };
    cuDeviceGetName(name: *mut c_char, len: i32, _device: i32) |_| {
        // SAFETY: the contract gives room for `len` bytes.
        unsafe { name.copy_from(NAME.as_ptr(), (NAME.count_bytes() + 1).min(len as usize)) }
    };
    cuDeviceTotalMem_v2(bytes: Out<u64>, _device: i32) |_| bytes.set(CAPACITY);
    cuDeviceGetAttribute(value: Out<i32>, attribute: u32, _device: i32) |cu| {
        value.set(i32::from(!cu.contexts.lacking.contains(&attribute)));
    };

    cuDevicePrimaryCtxRetain(context: Out<usize>, device: i32) |cu| context.set(cu.retain_primary(device)?);
    cuDevicePrimaryCtxRelease_v2(device: i32) |cu| cu.release_primary(device)?;
    // A green context is only a reference to the primary one here.
    cuGreenCtxCreate(green: Out<usize>, _resources: usize, device: i32, _flags: u32) |cu| {
        green.set(cu.retain_primary(device)?);
    };
    cuCtxFromGreenCtx(context: Out<usize>, green: usize) |_| context.set(green);
    cuGreenCtxDestroy(green: usize) |cu| cu.release_primary((green - FIRST) as i32)?;
    cuDevicePrimaryCtxReset_v2(device: i32) |cu| {
        cu.contexts.primary(device)?.references = 0;
        cu.free_context(FIRST + device as usize)?;
    };
    cuDevicePrimaryCtxGetState(device: i32, flags: Out<u32>, active: Out<i32>) |cu| {
        flags.set(0);
        active.set(i32::from(cu.contexts.primary(device)?.references > 0));
    };
    cuCtxCreate_v2(context: Out<usize>, _flags: u32, device: i32) |cu| {
        let (device, handle) = (cu.contexts.primary(device)?.device, FIRST + cu.contexts.all.len());
        cu.contexts.last_id += 1;
        cu.contexts.all.push(Context { device, references: 1, id: cu.contexts.last_id });
        cu.push(handle)?;
        context.set(handle);
    };
    cuCtxDestroy_v2(context: usize) |cu| {
        cu.live_context(context)?;
        cu.contexts.all[context - FIRST].references = 0;
        cu.contexts.stack().pop_if(|top| *top == context);
        if cu.is_lenient {
            cu.free_context(context)?;
        }
    };
    cuCtxGetId(context: usize, id: Out<u64>) |cu| {
        let handle = if context == 0 { cu.contexts.stack().last().copied().unwrap_or(0) } else { context };
        let known = cu.contexts.all.get(handle.wrapping_sub(FIRST)).ok_or(Failure::INVALID_CONTEXT)?;
        id.set(Some(known.id).filter(|_| known.references > 0).ok_or(Failure::CONTEXT_IS_DESTROYED)?);
    };

    cuCtxGetCurrent(context: Out<usize>) |cu| {
        context.set(cu.contexts.stack().last().copied().unwrap_or(0));
    };
    cuCtxSetCurrent(context: usize) |cu| {
        cu.contexts.stack().pop();
        if context != 0 {
            cu.push(context)?;
        }
    };
    cuCtxPushCurrent_v2(context: usize) |cu| cu.push(context)?;
    cuCtxPopCurrent_v2(context: Out<usize>) |cu| match cu.contexts.stack().pop() {
        Some(top) => context.set(top),
        None => cu.violate(Failure::INVALID_CONTEXT, "no context is current")?,
    };
    cuCtxGetDevice(device: Out<i32>) |cu| {
        let context = *cu.contexts.stack().last().ok_or(Failure::INVALID_CONTEXT)?;
        device.set(cu.contexts.device(context) as i32);
    };

    cuCtxSynchronize() |cu| {
        let context = cu.current()?;
        cu.model.synchronize(cu.contexts.device(context))?;
    };
    cuCtxSetLimit(limit: u32, value: usize) |cu| {
        let context = cu.current()?;
        cu.contexts.limits.insert((context, limit), value);
    };
    cuCtxGetLimit(value: Out<usize>, limit: u32) |cu| {
        let context = cu.current()?;
        value.set(cu.contexts.limits.get(&(context, limit)).copied().unwrap_or(0));
    };
    cuCtxEnablePeerAccess(peer: usize, _flags: u32) |cu| {
        let (context, peer) = (cu.current()?, cu.live_context(peer)?);
        if cu.contexts.device(context) == cu.contexts.device(peer) {
            return Err(Failure::INVALID_DEVICE);
        }
        if !cu.contexts.peers.insert((context, peer)) {
            return Err(Failure::PEER_ALREADY_ENABLED);
        }
    };
}
