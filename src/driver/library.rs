//! The driver's library and the functions that cuslab takes from it.
//!
//! cudarc's bindings differ by the CUDA version that the application picks, and panic when the
//! library or a symbol is missing. These are looked up at run time under names whose signatures
//! have been fixed since CUDA 12.0, and what is missing gives an error.

use std::cell::Cell;
use std::ffi::{c_int, c_uint, c_void};
use std::mem::ManuallyDrop;

use crate::codes;
use crate::error::{Error, Result};
use crate::sync::OnceLock;

/// A `CUipcEventHandle`: the name by which another process opens an event.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct EventName(pub [u8; 64]);

/// `CUmemLocation`.
#[repr(C)]
pub struct Location {
    kind: c_uint,
    id: c_int,
}

impl Location {
    pub fn device(ordinal: usize) -> Self {
        Self { kind: 1, id: ordinal as c_int }
    }
}

/// `CUmemAllocationProp`.
#[repr(C)]
pub struct PageProperties {
    kind: c_uint,
    handle_types: c_uint,
    location: Location,
    win32_attributes: usize,
    compression: u8,
    is_for_rdma: u8,
    rest: [u16; 3],
}

/// `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR`.
pub const FILE_DESCRIPTOR: c_uint = 1;

impl PageProperties {
    pub fn device(ordinal: usize) -> Self {
        Self {
            kind: 1,
            handle_types: 0,
            location: Location::device(ordinal),
            win32_attributes: 0,
            compression: 0,
            is_for_rdma: 0,
            rest: [0; 3],
        }
    }

    /// Host memory on the NUMA node `node`.
    pub fn host(node: c_int) -> Self {
        const HOST_NUMA: c_uint = 3;
        Self { location: Location { kind: HOST_NUMA, id: node }, ..Self::device(0) }
    }

    pub fn exportable(self, is_for_rdma: bool) -> Self {
        Self { handle_types: FILE_DESCRIPTOR, is_for_rdma: is_for_rdma.into(), ..self }
    }
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub struct Access {
    location: Location,
    flags: c_uint,
}

impl Access {
    pub fn read_write(ordinal: usize) -> Self {
        Self { location: Location::device(ordinal), flags: 3 }
    }
}

/// `CUgraphEdgeData`.
pub type EdgeData = [u8; 8];

type Callback = unsafe extern "C" fn(*mut c_void);

macro_rules! functions {
    ($($method:ident = $symbol:ident($($name:ident: $type:ty),*);)*) => {
        /// Streams, events, contexts and graphs are passed as `usize`. A result is an integer,
        /// because the driver may return a code that is no variant of `CUresult`.
        pub struct Library {
            $($method: Option<unsafe extern "C" fn($($type),*) -> u32>,)*
        }

        #[expect(clippy::too_many_arguments, reason = "the driver's functions have them")]
        impl Library {
            fn resolve() -> Self {
                Self {
                    // SAFETY: each type is the signature that cuda.h gives the symbol, and the
                    // library is never unloaded.
                    $($method: driver_symbol(stringify!($symbol)).map(|address| unsafe {
                        std::mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> u32>(address)
                    }),)*
                }
            }

            $(
                /// # Safety
                /// The driver function's own contract applies.
                #[inline(always)]
                pub unsafe fn $method(&self, $($name: $type),*) -> Result<()> {
                    let code = match self.$method {
                        // SAFETY: the caller keeps the function's contract.
                        Some(function) => unsafe { function($($name),*) },
                        None => codes::CUDA_ERROR_NOT_FOUND,
                    };
                    match code {
                        0 => Ok(()),
                        code => Err(Error::driver(stringify!($symbol), code)),
                    }
                }
            )*
        }
    };
}

functions! {
    init = cuInit(flags: c_uint);
    version = cuDriverGetVersion(version: &mut c_int);
    attribute = cuDeviceGetAttribute(value: &mut c_int, attribute: c_uint, device: c_int);
    total_memory = cuDeviceTotalMem_v2(bytes: &mut usize, device: c_int);
    device_count = cuDeviceGetCount(count: &mut c_int);
    memory_info = cuMemGetInfo_v2(free: &mut usize, total: &mut usize);

    current_context = cuCtxGetCurrent(context: &mut usize);
    context_id = cuCtxGetId(context: usize, id: &mut u64);
    record_context = cuCtxRecordEvent(context: usize, event: usize);
    context_device = cuCtxGetDevice(device: &mut c_int);
    primary_state = cuDevicePrimaryCtxGetState(device: c_int, flags: &mut c_uint, active: &mut c_int);
    retain_primary = cuDevicePrimaryCtxRetain(context: &mut usize, device: c_int);
    release_primary = cuDevicePrimaryCtxRelease_v2(device: c_int);
    set_context = cuCtxSetCurrent(context: usize);
    push_context = cuCtxPushCurrent_v2(context: usize);
    pop_context = cuCtxPopCurrent_v2(context: &mut usize);
    synchronize = cuCtxSynchronize();
    enable_peer = cuCtxEnablePeerAccess(context: usize, flags: c_uint);
    exchange_capture_mode = cuThreadExchangeStreamCaptureMode(mode: &mut c_uint);

    alloc = cuMemAlloc_v2(address: &mut u64, len: usize);
    alloc_managed = cuMemAllocManaged(address: &mut u64, len: usize, flags: c_uint);
    alloc_pinned = cuMemHostAlloc(pointer: &mut *mut c_void, len: usize, flags: c_uint);
    free = cuMemFree_v2(address: u64);
    free_pinned = cuMemFreeHost(pointer: *mut c_void);
    pin = cuMemHostRegister_v2(pointer: *mut c_void, len: usize, flags: c_uint);
    unpin = cuMemHostUnregister(pointer: *mut c_void);
    pointer_attribute = cuPointerGetAttribute(value: *mut u64, attribute: c_uint, address: u64);
    pointer_attributes = cuPointerGetAttributes(count: c_uint, attributes: *const c_uint, values: *const *mut u64, address: u64);

    default_pool = cuDeviceGetDefaultMemPool(pool: &mut usize, device: c_int);
    current_pool = cuDeviceGetMemPool(pool: &mut usize, device: c_int);
    pool_attribute = cuMemPoolGetAttribute(pool: usize, attribute: c_uint, value: &mut u64);
    pool_access = cuMemPoolGetAccess(rights: &mut c_uint, pool: usize, location: &Location);
    trim_pool = cuMemPoolTrimTo(pool: usize, keep: usize);

    granularity = cuMemGetAllocationGranularity(bytes: &mut usize, properties: &PageProperties, option: c_uint);
    reserve_addresses = cuMemAddressReserve(address: &mut u64, len: usize, align: usize, hint: u64, flags: u64);
    free_addresses = cuMemAddressFree(address: u64, len: usize);
    create_page = cuMemCreate(page: &mut u64, len: usize, properties: &PageProperties, flags: u64);
    export_page = cuMemExportToShareableHandle(descriptor: &mut c_int, page: u64, kind: c_uint, flags: u64);
    import_page = cuMemImportFromShareableHandle(page: &mut u64, descriptor: usize, kind: c_uint);
    release_page = cuMemRelease(page: u64);
    map = cuMemMap(address: u64, len: usize, offset: usize, page: u64, flags: u64);
    unmap = cuMemUnmap(address: u64, len: usize);
    set_access = cuMemSetAccess(address: u64, len: usize, access: &Access, count: usize);

    copy = cuMemcpyAsync(to: u64, from: u64, len: usize, stream: usize);
    fill = cuMemsetD8Async(address: u64, byte: u8, len: usize, stream: usize);
    prefetch = cuMemPrefetchAsync(address: u64, len: usize, device: c_int, stream: usize);
    launch_host_function = cuLaunchHostFunc(stream: usize, function: Callback, data: *mut c_void);

    create_stream = cuStreamCreate(stream: &mut usize, flags: c_uint);
    destroy_stream = cuStreamDestroy_v2(stream: usize);
    synchronize_stream = cuStreamSynchronize(stream: usize);
    query_stream = cuStreamQuery(stream: usize);
    context_of_green = cuCtxFromGreenCtx(context: &mut usize, green: usize);
    green_context = cuStreamGetGreenCtx(stream: usize, context: &mut usize);
    stream_id = cuStreamGetId(stream: usize, id: &mut u64);
    stream_flags = cuStreamGetFlags(stream: usize, flags: &mut c_uint);
    stream_context = cuStreamGetCtx(stream: usize, context: &mut usize);
    stream_wait = cuStreamWaitEvent(stream: usize, event: usize, flags: c_uint);
    is_capturing = cuStreamIsCapturing(stream: usize, status: &mut c_uint);

    create_event = cuEventCreate(event: &mut usize, flags: c_uint);
    destroy_event = cuEventDestroy_v2(event: usize);
    name_event = cuIpcGetEventHandle(name: &mut EventName, event: usize);
    open_event = cuIpcOpenEventHandle(event: &mut usize, name: EventName);
    record = cuEventRecord(event: usize, stream: usize);
    query = cuEventQuery(event: usize);
    host_wait = cuEventSynchronize(event: usize);

    capture_info = cuStreamGetCaptureInfo_v2(
        stream: usize, status: &mut c_uint, id: &mut u64, graph: &mut usize, nodes: *mut *const usize, count: *mut usize
    );
    capture_info_with_edges = cuStreamGetCaptureInfo_v3(
        stream: usize, status: &mut c_uint, id: &mut u64, graph: &mut usize, nodes: *mut *const usize,
        edges: *mut *const EdgeData, count: *mut usize
    );
    end_capture = cuStreamEndCapture(stream: usize, graph: *mut usize);
    set_frontier = cuStreamUpdateCaptureDependencies(stream: usize, nodes: *const usize, count: usize, flags: c_uint);
    destroy_graph = cuGraphDestroy(graph: usize);
    graph_nodes = cuGraphGetNodes(graph: usize, nodes: *mut usize, count: &mut usize);
    node_parents = cuGraphNodeGetDependencies(node: usize, parents: *mut usize, count: &mut usize);
    node_parents_with_edges = cuGraphNodeGetDependencies_v2(node: usize, parents: *mut usize, edges: *mut EdgeData, count: &mut usize);
    add_edges = cuGraphAddDependencies(graph: usize, from: *const usize, to: *const usize, count: usize);
    add_wait_node = cuGraphAddEventWaitNode(node: &mut usize, graph: usize, parents: *const usize, count: usize, event: usize);
    add_record_node = cuGraphAddEventRecordNode(node: &mut usize, graph: usize, parents: *const usize, count: usize, event: usize);
    create_object = cuUserObjectCreate(
        object: &mut usize, data: *mut c_void, destroy: Callback, references: c_uint, flags: c_uint
    );
    release_object = cuUserObjectRelease(object: usize, count: c_uint);
    graph_retain_object = cuGraphRetainUserObject(graph: usize, object: usize, count: c_uint, flags: c_uint);
}

impl Library {
    /// The current context, or 0 for none, if the driver will say.
    #[inline]
    pub fn context(&self) -> Option<usize> {
        let mut context = 0;
        // SAFETY: the call only writes `context`.
        unsafe { self.current_context(&mut context) }.ok().map(|()| context)
    }

    /// The ordinal of the device of `context`, which is alive.
    pub fn device_of(&'static self, context: usize) -> Result<usize> {
        let mut device = 0;
        // SAFETY: the context is alive, and the call only writes `device`.
        unsafe {
            let _scope = Scope::enter(self, context)?;
            self.context_device(&mut device)?;
        }
        Ok(device as usize)
    }

    /// The primary context of `device`, if it is active.
    pub fn primary_context(&self, device: c_int) -> Option<usize> {
        let (mut context, mut active) = (0, 0);
        // SAFETY: the calls only write their outputs, and the reference that is released is our own.
        unsafe {
            self.primary_state(device, &mut 0, &mut active).ok().filter(|()| active != 0)?;
            self.retain_primary(&mut context, device)
                .and_then(|()| self.release_primary(device))
                .ok()?;
        }
        Some(context)
    }
}

static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();

/// A toolkit has a stub with the name `libcuda.so`, which is often on the library path.
const NAME: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

thread_local!(static IS_LOOKING_UP: Cell<bool> = const { Cell::new(false) });

/// Whether this thread is looking up one of the driver's functions, and so must not find the interposer's functions.
pub fn is_looking_up() -> bool {
    IS_LOOKING_UP.get()
}

/// As `get_or_init`, but no thread waits for another. That one could be waiting for the dynamic
/// loader's lock, which a caller from a library's initialiser holds.
#[inline]
fn first<T>(cell: &OnceLock<T>, make: impl FnOnce() -> T) -> &T {
    cell.get().unwrap_or_else(|| {
        let value = make();
        cell.get_or_init(|| value)
    })
}

/// The address of one of the driver's own functions. It loads the driver once.
fn driver_symbol(name: &str) -> Option<usize> {
    static LOADED: OnceLock<Option<libloading::Library>> = OnceLock::new();
    let was = IS_LOOKING_UP.replace(true);
    // SAFETY: loading runs the driver's initialisers, which any CUDA program does. A symbol is an address.
    let address = unsafe {
        let load = || libloading::Library::new(NAME).ok();
        first(&LOADED, load).as_ref().and_then(|loaded| Some(*loaded.get::<usize>(name).ok()?))
    };
    IS_LOOKING_UP.set(was);
    address
}

#[inline]
pub fn library() -> Result<&'static Library> {
    first(&LIBRARY, load).as_ref().map_err(Clone::clone)
}

#[cold]
fn load() -> Result<Library> {
    let library = Library::resolve();
    if library.version.is_none() {
        return Err(Error::Unsupported(format!("no CUDA driver: {NAME} could not be loaded")));
    }
    let mut version = 0;
    // SAFETY: the call only writes `version`.
    unsafe { library.version(&mut version) }?;
    if version < 12000 {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return Err(Error::Unsupported(format!(
            "cuslab needs CUDA 12.0, and the driver has {major}.{minor}"
        )));
    }
    Ok(library)
}

/// While it lives, a context is current on this thread. Then the caller's own is current again.
pub struct Scope {
    library: &'static Library,
    pushed: bool,
    /// The thread's own capture mode, while it is replaced.
    mode: Option<c_uint>,
    _this_thread: std::marker::PhantomData<*const ()>,
}

impl Scope {
    /// # Safety
    /// `context` must outlive the scope.
    #[inline]
    pub unsafe fn enter(library: &'static Library, context: usize) -> Result<Self> {
        let mut current = 0;
        // SAFETY: the call only writes `current`.
        unsafe { library.current_context(&mut current) }?;
        let pushed = current != context;
        if pushed {
            // SAFETY: the caller keeps the context alive.
            unsafe { library.push_context(context) }?;
        }
        Ok(Self { library, pushed, mode: None, _this_thread: std::marker::PhantomData })
    }

    /// Also allows the calls that would otherwise destroy a capture on any thread.
    pub fn relaxed(mut self) -> Result<Self> {
        let mut mode = 2;
        // SAFETY: 2 is `CU_STREAM_CAPTURE_MODE_RELAXED`.
        unsafe { self.library.exchange_capture_mode(&mut mode) }?;
        self.mode = Some(mode);
        Ok(self)
    }
}

impl Drop for Scope {
    #[inline]
    fn drop(&mut self) {
        // These fail only once the driver has shut down, when there is nothing to restore.
        if let Some(mut mode) = self.mode {
            // SAFETY: the driver gave us this mode.
            let _ = unsafe { self.library.exchange_capture_mode(&mut mode) };
        }
        if self.pushed {
            // SAFETY: `enter` pushed a context on this thread.
            let _ = unsafe { self.library.pop_context(&mut 0) };
        }
    }
}

/// Drops its value inside [`releasing`]. In a forked child it leaks the value.
#[derive(Clone)]
pub struct Quiet<T> {
    value: ManuallyDrop<T>,
    context: usize,
}

impl<T> Quiet<T> {
    /// `value` belongs to `context`.
    pub fn new(value: T, context: usize) -> Self {
        Self { value: ManuallyDrop::new(value), context }
    }
}

impl<T> std::ops::Deref for Quiet<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> std::ops::DerefMut for Quiet<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T> Drop for Quiet<T> {
    fn drop(&mut self) {
        if !super::forked() {
            // SAFETY: the value is not used again.
            releasing(self.context, || unsafe { ManuallyDrop::drop(&mut self.value) });
        }
    }
}

/// Runs cudarc code, which makes its own context current, and then puts the caller's back.
pub fn keeping_context<T>(body: impl FnOnce() -> T) -> T {
    let Some((library, before)) = current() else { return body() };
    // cudarc replaces the top of the thread's stack. The caller's entry stays below that, because a
    // context that another thread destroys could not be made current again.
    // SAFETY: the context is current.
    let is_pushed = before != 0 && unsafe { library.push_context(before) }.is_ok();
    let result = body();
    if is_pushed || (before == 0 && library.context() != Some(0)) {
        // SAFETY: the top of the stack is not the caller's.
        let _ = unsafe { library.pop_context(&mut 0) };
    }
    result
}

/// As [`keeping_context`], for a drop that may destroy `context`, and so pop it.
fn releasing(context: usize, body: impl FnOnce()) {
    let other = current().filter(|&(_, before)| before != context);
    // SAFETY: the value that `body` drops has kept the context alive until now.
    let pushed = other.filter(|(library, _)| unsafe { library.push_context(context) }.is_ok());
    body();
    if let Some((library, _)) = pushed.filter(|(library, _)| library.context() == Some(context)) {
        // SAFETY: the top of the stack is not the caller's.
        let _ = unsafe { library.pop_context(&mut 0) };
    }
}

/// The driver and the thread's context, if the driver is loaded and initialised.
fn current() -> Option<(&'static Library, usize)> {
    let library = LIBRARY.get()?.as_ref().ok()?;
    Some((library, library.context()?))
}
