//! What differs between the versions of cudarc that cuslab accepts.

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstream};
use cudarc::driver::{CudaContext, CudaStream};

use crate::driver::Handle;
use crate::sync::Arc;

/// Before cudarc 0.19.10 the flags are an enum with no variant for none. It gets the one that matters only to
/// a graph which leaks the driver's own memory. Since then they are a struct, whose constructor hides the function here.
pub const NO_FLAGS: CUgraphInstantiate_flags = {
    #[allow(dead_code, non_snake_case)]
    const fn CUgraphInstantiate_flags_enum(_: u32) -> CUgraphInstantiate_flags {
        CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH
    }
    {
        #[allow(unused_imports)]
        use cudarc::driver::sys::*;
        CUgraphInstantiate_flags_enum(0)
    }
};

/// `wrap_borrowed_stream` came with cudarc 0.19.10. A method of the type itself hides this one.
#[allow(dead_code, reason = "only an older cudarc needs it")]
trait CannotBorrow {
    unsafe fn wrap_borrowed_stream(self: &Arc<Self>, _: CUstream) -> Option<Arc<CudaStream>> {
        None
    }
}

impl CannotBorrow for CudaContext {}

/// A stream of the value `context` that does not own `handle`, if this version of cudarc can make one.
///
/// # Safety
/// `handle` must be a stream of that context, and be alive whenever the result is used.
pub unsafe fn borrowed(context: &Arc<CudaContext>, handle: CUstream) -> Option<Arc<CudaStream>> {
    match Handle::new(handle) {
        Handle::NULL if handle.is_null() => Some(context.default_stream()),
        Handle::PER_THREAD => Some(context.per_thread_stream()),
        // SAFETY: the caller's promise.
        _ => unsafe { context.wrap_borrowed_stream(handle) }.into(),
    }
}

/// Whether the drop of `stream` destroys it. A wrong no only makes the pool keep the stream for longer.
pub fn is_owner(stream: &CudaStream) -> bool {
    // SAFETY: the stream is alive, and the result is not used.
    let wrapper: Option<Arc<CudaStream>> =
        unsafe { stream.context().wrap_borrowed_stream(stream.cu_stream()) }.into();
    // cudarc shows this field nowhere else.
    wrapper.is_none() || format!("{stream:?}").ends_with("owned: true }")
}
