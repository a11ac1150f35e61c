//! The stream of a kernel launch, which cudarc does not tell the launch's arguments.

use std::fmt::{self, Write};

use cudarc::driver::LaunchArgs;

use crate::driver::Handle;

/// Keeps the start of a text, and stops the formatting at the first comma.
struct Start {
    bytes: [u8; 80],
    len: usize,
}

impl Write for Start {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let room = self.bytes.get_mut(self.len..self.len + text.len());
        room.filter(|_| !text.starts_with(',')).ok_or(fmt::Error)?.copy_from_slice(text.as_bytes());
        self.len += text.len();
        Ok(())
    }
}

/// cudarc shows the stream only in the `Debug` text. If it were missed there, a capture would wait for
/// the buffer's own events and fail, as it does with a `CudaSlice`.
pub fn stream_of(args: &LaunchArgs) -> Option<Handle> {
    let mut start = Start { bytes: [0; 80], len: 0 };
    let _ = write!(start, "{args:?}");
    let text = str::from_utf8(&start.bytes[..start.len]).ok()?;
    let digits = text.strip_prefix("LaunchArgs { stream: CudaStream { cu_stream: 0x")?;
    Some(Handle::new(usize::from_str_radix(digits, 16).ok()? as *mut ()))
}
