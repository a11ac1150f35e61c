//! Passing a buffer to another process through a Unix socket.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use cudarc::driver::{DevicePtr, DeviceRepr};
use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use super::{Buffer, StreamPool};
use crate::bridge::Memory;
use crate::driver::EventName;
use crate::error::{Error, Result};
use crate::pool::exports::{self, Export};

/// A message is this mark, three little-endian `u64`s and the event's name. The numbers are the size of an
/// element, the buffer's length, and the size of its block, which is larger after a short `from_raw`. The
/// message carries two file descriptors: the page's and the link's.
const MARK: &[u8; 8] = b"cuslab\0\x01";
const NAME_START: usize = 4 * 8;
const MESSAGE_BYTES: usize = NAME_START + 64;
const DESCRIPTOR_BYTES: usize = rustix::cmsg_space!(ScmRights(2));

impl<T> Buffer<T> {
    /// Sends the buffer to the process at the other end of `socket`, which calls [`StreamPool::import`].
    /// Both then have the same bytes, with no copy, and each may drop its buffer or end at any time.
    ///
    /// The importer sees the work that is on the buffer's stream now, and the writes that cudarc has
    /// ordered. This call does not wait for that work. It needs the feature `ipc`, and Linux.
    ///
    /// # Errors
    /// It fails if the buffer is not from [`StreamPool::alloc_exportable`] or is empty, during a capture
    /// on its stream, and if the socket fails.
    ///
    /// # Safety
    /// The importer can read and write the buffer. It must write only values that are valid for `T`, and
    /// the two processes must order all later uses between themselves.
    pub unsafe fn export(&self, socket: &UnixStream) -> Result<()> {
        let _call = self.memory.call()?;
        self.memory.hold().check_outside_capture()?;
        drop(self.device_ptr(self.stream()));
        self.context().check_err()?;
        let (Export { size, event, link }, page) = self.memory.export()?;
        // SAFETY: the driver has just made this descriptor, for us to close.
        let page = unsafe { OwnedFd::from_raw_fd(page) };

        let sizes = [size_of::<T>() as u64, self.len() as u64, size].map(u64::to_le_bytes);
        let message = [MARK, sizes.as_flattened(), &event.0].concat();
        let (descriptors, mut space) =
            ([page.as_fd(), link.as_fd()], [MaybeUninit::uninit(); DESCRIPTOR_BYTES]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        // A Unix socket takes so short a message whole or not at all.
        retry_on_intr(|| {
            sendmsg(socket, &[IoSlice::new(&message)], &mut control, SendFlags::NOSIGNAL)
        })
        .map(drop)
        .map_err(|error| Error::sharing(&error))
    }
}

impl StreamPool {
    /// Receives a buffer that the process at the other end of `socket` has [exported](Buffer::export).
    ///
    /// It blocks until the message has come and the exporter's work on the buffer has finished. The
    /// buffer counts as live in this pool too. It needs the feature `ipc`, and Linux.
    ///
    /// ```no_run
    /// # fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let pool = cuslab::Pool::open(0)?;
    /// let gpu = pool.on(&pool.context().default_stream());
    /// let socket = std::os::unix::net::UnixStream::connect("/run/weights.socket")?;
    /// // SAFETY: the other process exports `f32`s, and neither process writes them again.
    /// let weights = unsafe { gpu.import::<f32>(&socket) }?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// It fails with [`Error::Sharing`] if the socket fails or closes, if the message is no export or its
    /// elements have another size than `T`, and if the exporter ends before its work is known to have
    /// finished. It fails as an allocation does if the buffer does not fit under the pool's limit. A
    /// message that has been read is used up, so the buffer must then be exported again.
    ///
    /// # Safety
    /// The other process must be trusted to keep the bytes valid for `T`, and the two processes must order
    /// all later uses between themselves.
    #[track_caller]
    pub unsafe fn import<T: DeviceRepr>(&self, socket: &UnixStream) -> Result<Buffer<T>> {
        self.0.check_outside_capture()?;
        let Message { element, len, export, page } = receive(socket)?;
        if element != size_of::<T>() as u64 {
            let own = size_of::<T>();
            return Err(Error::sharing(&format_args!(
                "the export has elements of {element} bytes, not {own}"
            )));
        }
        if len.saturating_mul(element) > export.size {
            return Err(Error::sharing(&"the export has more elements than fit its block"));
        }
        Ok(Buffer::new(
            Memory::in_place(exports::import(&self.0, export, page.as_raw_fd())?),
            len as usize,
        ))
    }
}

struct Message {
    element: u64,
    len: u64,
    export: Export,
    page: OwnedFd,
}

fn receive(socket: &UnixStream) -> Result<Message> {
    let (mut message, mut space) = ([0; MESSAGE_BYTES], [MaybeUninit::uninit(); DESCRIPTOR_BYTES]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let read = || {
        recvmsg(socket, &mut [IoSliceMut::new(&mut message)], &mut control, RecvFlags::CMSG_CLOEXEC)
    };
    let received = retry_on_intr(read).map_err(|error| Error::sharing(&error))?;
    let mut descriptors = Vec::new();
    for part in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = part {
            descriptors.extend(rights);
        }
    }
    let problem = match <[OwnedFd; 2]>::try_from(descriptors) {
        _ if received.bytes == 0 => "the socket was closed before an export came",
        _ if received.bytes < MESSAGE_BYTES || !message.starts_with(MARK) => {
            "the message is no export of cuslab's"
        }
        Err(_) => {
            "the export has come without its file descriptors, as when a process has too many files open"
        }
        Ok([page, link]) => {
            let [element, len, size] =
                [1, 2, 3].map(|at| u64::from_le_bytes(message.as_chunks().0[at]));
            let event = EventName(std::array::from_fn(|at| message[NAME_START + at]));
            let export = Export { size, event, link: link.into() };
            return Ok(Message { element, len, export, page });
        }
    };
    Err(Error::sharing(&problem))
}
