//! cudarc's contexts, as the layers below know them.

use cudarc::driver::CudaContext;

use crate::driver::{Cuda, Quiet, check_device};
use crate::error::Result;
use crate::sync::Arc;

/// Opens a device's primary context and makes it current. Without a driver this is an error,
/// where cudarc would panic.
pub fn open_context(ordinal: usize) -> Result<Arc<CudaContext>> {
    check_device(ordinal)?;
    Ok(CudaContext::new(ordinal)?)
}

/// `value` belongs to `context`.
pub fn quiet<T>(value: T, context: &CudaContext) -> Quiet<T> {
    Quiet::new(value, context.cu_ctx() as usize)
}

pub fn driver_in(context: &Arc<CudaContext>) -> Result<Arc<Cuda>> {
    let (place, keeper) =
        ((context.ordinal(), context.cu_ctx() as usize), quiet(context.clone(), context));
    // SAFETY: a `CudaContext` keeps its context alive.
    unsafe { Cuda::new(place, context.is_primary(), keeper) }.map(Arc::new)
}
